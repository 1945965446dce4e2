"""The weights that a plan keeps on the device. Each block's part arrives with its first fetch."""

from collections.abc import Sequence
from itertools import accumulate

from sglang_chunkflow.streaming.binding import bind, unbind
from sglang_chunkflow.streaming.link import Link
from sglang_chunkflow.streaming.segment import Segment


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

    def send(self, block: int) -> None:
        """For residents that stay in the form that the host holds them in."""
        if block not in self._sent:
            at = self.starts[block]
            for run in self._segments[block].runs:
                self._link.send(run, self.buffer, at)
                at += run.wire_bytes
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
