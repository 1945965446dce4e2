"""The weights that a plan keeps on the device. Each block's part arrives with its first fetch."""

from collections.abc import Sequence
from itertools import accumulate

from sglang_chunkflow.streaming.binding import unbind
from sglang_chunkflow.streaming.link import Link
from sglang_chunkflow.streaming.segment import Segment


class Residents:
    def __init__(self, link: Link, segments: Sequence[Segment]) -> None:
        self._link = link
        self._segments = segments
        *self._starts, self.nbytes = accumulate((s.nbytes for s in segments), initial=0)
        self._buffer = link.allocate(self.nbytes)
        self._sent: set[int] = set()
        self._bound: set[int] = set()

    def send(self, block: int) -> None:
        if block not in self._sent:
            self._link.send(self._segments[block], self._buffer, self._starts[block])
            self._sent.add(block)

    def bind(self, block: int) -> None:
        if block not in self._bound:
            self._bound.add(block)
            self._segments[block].bind(self._buffer, self._starts[block])

    def unbind(self) -> None:
        while self._bound:
            unbind(self._segments[self._bound.pop()].weights, self._buffer.device)
