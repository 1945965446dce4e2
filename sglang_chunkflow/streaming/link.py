"""The copy stream: segments cross the host link in chunks, each behind the gate."""

import torch

from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.streaming.arbiter import Arbiter
from sglang_chunkflow.streaming.segment import Segment
from sglang_chunkflow.units import MIB

# A pause waits for the chunk in flight: 0.2 ms on PCIe 5. Smaller chunks cost bandwidth.
GATED_CHUNK_BYTES = 8 * MIB


class Link:
    def __init__(self, device: Device, arbiter: Arbiter | None, chunk_bytes: int | None) -> None:
        self.device = device
        self.stream = device.new_stream()
        self.arbiter = arbiter
        # Without a gate, chunks gain nothing.
        self.chunk_bytes = chunk_bytes or (GATED_CHUNK_BYTES if arbiter else None)
        self.sent_bytes = 0

    def send(self, segment: Segment, target: torch.Tensor, start: int) -> None:
        for run in segment.runs:
            chunk = self.chunk_bytes or run.nbytes
            for done in range(0, run.nbytes, chunk):
                if self.arbiter:
                    self.arbiter.hold(self.stream)
                to, size = start + run.segment_at + done, min(chunk, run.nbytes - done)
                self.stream.copy(target, to, segment.source, run.host_at + done, size)
        self.sent_bytes += segment.nbytes

    def allocate(self, nbytes: int) -> torch.Tensor:
        """A device buffer that is safe to copy into."""
        with torch.inference_mode(False):
            buffer = torch.empty(nbytes, dtype=torch.uint8, device=self.device.torch_device)
        # The allocator may hand out memory that queued kernels still use.
        self.stream.wait(self.device.current_stream().record())
        return buffer

    def drain(self) -> None:
        """Order the current stream after every copy, so that their buffers can be freed."""
        self.device.current_stream().wait(self.stream.record())
