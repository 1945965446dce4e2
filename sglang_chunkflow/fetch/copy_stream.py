"""The copy stream: runs cross the host link in chunks, each behind the gate.

A sharded run's gather follows its copy on this same stream. So whatever waits for the stream waits
for the whole run, and a collective that has shut the gate never queues behind a gather.
"""

import torch

from sglang_chunkflow.device.protocol import Device, Event
from sglang_chunkflow.fetch.copies import Copy
from sglang_chunkflow.fetch.gate import Gate
from sglang_chunkflow.fetch.shard_group import ShardGroup
from sglang_chunkflow.fetch.trace import Mark, Trace


class CopyStream:
    """`gate` and `chunk_bytes` may change at any time, and apply to later copies."""

    def __init__(
        self,
        device: Device,
        gate: Gate | None,
        chunk_bytes: int | None,
        trace: Trace | None = None,
    ) -> None:
        self.device = device
        self.stream = device.new_stream()
        self.gate = gate
        self.chunk_bytes = chunk_bytes
        self.trace = trace or Trace(device)
        # While set, every one of them must send the same runs in the same order.
        self.peers: ShardGroup | None = None
        self.sent_bytes = self.gathered_bytes = 0
        self._waited_for: Event = None
        # The copies since the stream last had to wait.
        self._burst: Mark | None = None
        self._burst_bytes = 0

    def send(self, block: int, run: Copy, target: torch.Tensor, start: int) -> None:
        """Call `arrival` after the last of a block's runs."""
        if self._burst is None:
            self._burst = self.trace.begin("copy", block, self.stream)
        self._burst_bytes += run.wire_bytes
        peers = self.peers
        if peers is None or not (shard := peers.shard_bytes(run.wire_bytes)):
            return self._copy(run, target, start, 0, run.wire_bytes)
        self._copy(run, target, start, peers.rank * shard, (peers.rank + 1) * shard)
        self._copy(run, target, start, peers.size * shard, run.wire_bytes)
        peers.gather(self.stream, target, start, shard)
        self.gathered_bytes += (peers.size - 1) * shard

    def arrival(self) -> Event:
        """The moment at which everything sent so far is on the device."""
        self._end_burst()
        return self.stream.record()

    def wait(self, event: Event) -> None:
        if event is not self._waited_for:
            self._end_burst()
            self.stream.wait(event)
            self._waited_for = event

    def allocate(self, nbytes: int) -> torch.Tensor:
        """A device buffer that is safe to copy into."""
        with torch.inference_mode(False):
            buffer = torch.empty(nbytes, dtype=torch.uint8, device=self.device.torch_device)
        # The allocator may hand out memory that queued kernels still use.
        self.wait(self.device.current_stream().record())
        return buffer

    def drain(self) -> None:
        """Order the current stream after every copy, so that their buffers can be freed."""
        self.device.current_stream().wait(self.arrival())

    def _copy(self, run: Copy, target: torch.Tensor, start: int, first: int, end: int) -> None:
        chunk = self.chunk_bytes or run.wire_bytes
        for at in range(first, end, chunk):
            if self.gate:
                self.gate.hold(self.stream)
            size = min(chunk, end - at)
            self.stream.copy(target, start + at, run.source, run.source_at + at, size)
        self.sent_bytes += end - first

    def _end_burst(self) -> None:
        self.trace.end(self._burst, self._burst_bytes)
        self._burst, self._burst_bytes = None, 0
