"""Raw weights: a block arrives in a lane of the ring, and is read there."""

from collections.abc import Sequence

from sglang_chunkflow.device.protocol import Event
from sglang_chunkflow.fetch.copies import BlockCopies
from sglang_chunkflow.fetch.copy_stream import CopyStream
from sglang_chunkflow.fetch.residents import Residents
from sglang_chunkflow.fetch.ring import Ring, Slot
from sglang_chunkflow.planning.residency import Plan
from sglang_chunkflow.store.binding import bind, unbind


class RawFeed:
    def __init__(
        self, link: CopyStream, plan: Plan, parts: Sequence[BlockCopies], kept: Residents
    ) -> None:
        self.link, self.parts, self.residents = link, parts, kept
        self.buffer = link.allocate(plan.buffer_bytes)
        self.ring = Ring(plan.lane_bytes, plan.lanes)

    def fetch(self, block: int, skip_cached: bool) -> "_RawFetch":
        return _RawFetch(self, block, skip_cached)


class _RawFetch:
    def __init__(self, feed: RawFeed, block: int, skip_cached: bool) -> None:
        self.block, self.skip_cached = block, skip_cached
        self._feed = feed
        self._segment = feed.parts[block].streamed(skip_cached)
        self._slot: Slot | None = None
        self._arrived: Event = None
        self._is_bound = False

    def send(self) -> bool:
        feed, link = self._feed, self._feed.link
        if self._slot is None:
            self._slot = feed.ring.reserve(self._segment.nbytes, link.wait)
            if self._slot is None:
                return False
            has_residents = feed.residents.send(self.block)
            for run in self._segment.runs:
                link.send(self.block, run, feed.buffer, self._slot.start + run.segment_at)
            self._arrived = link.arrival() if has_residents or self._segment.runs else None
        return True

    def bind(self) -> None:
        feed, segment = self._feed, self._segment
        self.send()
        assert self._slot is not None, "no slot is in use, so there is room"
        if self._arrived is None:
            return
        compute, self._is_bound = feed.link.device.current_stream(), True
        waiting = feed.link.trace.begin("wait", self.block, compute)
        compute.wait(self._arrived)
        feed.link.trace.end(waiting)
        feed.residents.bind(self.block)
        bind(segment.weights, segment.views(feed.buffer, self._slot.start))

    def finish(self) -> None:
        if self._slot is None:
            return
        if self._is_bound:
            unbind(self._segment.weights, self._feed.buffer.device)
            self._slot.read_until = self._feed.link.device.current_stream().record()
        self._slot.in_use = False
