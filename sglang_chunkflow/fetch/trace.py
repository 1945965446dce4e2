"""Marks the parts of a step in stream order. It never waits for the device."""

from dataclasses import dataclass

from sglang_chunkflow.device.protocol import Device, Stream, Timestamp
from sglang_chunkflow.stats import SpanKind


@dataclass(eq=False)
class Mark:
    """A span of one stream's time, and what it went on."""

    kind: SpanKind
    block: int
    stream: Stream
    start: Timestamp
    profiler_range: int | None
    end: Timestamp = None
    nbytes: int = 0
    # A collective that shut the gate.
    pauses: bool = False


class Trace:
    """The marker of copies, waits, unpacking and collectives. `nvtx` shows them to a profiler."""

    def __init__(self, device: Device, *, nvtx: bool = False) -> None:
        # The running step's list, or `None` while nothing is to be marked.
        self.marks: list[Mark] | None = None
        self.nvtx = nvtx
        self._device = device

    def begin(
        self, kind: SpanKind, block: int, stream: Stream, at: Timestamp = None
    ) -> Mark | None:
        if self.marks is None:
            return None
        handle = None
        if self.nvtx:
            handle = self._device.start_range(f"ChunkFlow {kind}, block {block}")
        return Mark(kind, block, stream, stream.timestamp() if at is None else at, handle)

    def end(self, mark: Mark | None, nbytes: int = 0) -> None:
        if mark is None:
            return
        mark.end, mark.nbytes = mark.stream.timestamp(), nbytes
        if mark.profiler_range is not None:
            self._device.end_range(mark.profiler_range)
        if self.marks is not None:
            self.marks.append(mark)
