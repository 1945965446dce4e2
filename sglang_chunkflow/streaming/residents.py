"""The weights that a plan keeps on the device. Each block's part arrives with its first fetch."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from sglang_chunkflow.streaming.binding import bind, unbind
from sglang_chunkflow.streaming.link import Link
from sglang_chunkflow.streaming.segment import Run, Segment


class Residents:
    def __init__(self, link: Link, segments: Sequence[Segment], *, packed: bool) -> None:
        self.packed = packed
        self._link = link
        self._segments = segments
        sizes = (segment.wire_bytes if packed else segment.nbytes for segment in segments)
        *self.starts, self.nbytes = accumulate(sizes, initial=0)
        self.buffer = link.allocate(self.nbytes)
        self._sent: set[int] = set()
        self.bound: set[int] = set()

    def places(self, block: int) -> Iterator[tuple[Run, int]]:
        """Where each run lies, for residents that stay in the form that the host holds them in."""
        at = self.starts[block]
        for run in self._segments[block].runs:
            yield run, at
            at += run.wire_bytes

    def send(self, block: int) -> None:
        if block not in self._sent:
            for run, at in self.places(block):
                self._link.send(run, self.buffer, at)
            self._sent.add(block)

    def bind(self, block: int) -> None:
        """For raw residents, once they are in place."""
        if block not in self.bound:
            self.bound.add(block)
            segment = self._segments[block]
            bind(segment.weights, segment.views(self.buffer, self.starts[block]))

    def unbind(self) -> None:
        while self.bound:
            unbind(self._segments[self.bound.pop()].weights, self.buffer.device)
