"""The copy stream: runs cross the host link in chunks, each behind the gate."""

import torch

from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.streaming.arbiter import Arbiter
from sglang_chunkflow.streaming.segment import Run


class Link:
    """`arbiter` and `chunk_bytes` may change at any time, and apply to later copies."""

    def __init__(self, device: Device, arbiter: Arbiter | None, chunk_bytes: int | None) -> None:
        self.device = device
        self.stream = device.new_stream()
        self.arbiter = arbiter
        self.chunk_bytes = chunk_bytes
        self.sent_bytes = 0

    def send(self, run: Run, target: torch.Tensor, start: int) -> None:
        chunk = self.chunk_bytes or run.wire_bytes
        for done in range(0, run.wire_bytes, chunk):
            if self.arbiter:
                self.arbiter.hold(self.stream)
            size = min(chunk, run.wire_bytes - done)
            self.stream.copy(target, start + done, run.source, run.source_at + done, size)
        self.sent_bytes += run.wire_bytes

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
