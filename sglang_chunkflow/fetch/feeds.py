"""The two ways into the device's buffers: for raw weights, and for packed ones."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from sglang_chunkflow.device.packing import Unpacking
from sglang_chunkflow.device.protocol import Event, Stream
from sglang_chunkflow.fetch.copies import BlockCopies, Copy
from sglang_chunkflow.fetch.copy_stream import CopyStream
from sglang_chunkflow.fetch.residents import Residents
from sglang_chunkflow.fetch.ring import Ring, Slot
from sglang_chunkflow.planning.residency import Plan
from sglang_chunkflow.store.binding import bind, unbind
from sglang_chunkflow.store.bundle import Weight


class RawFeed:
    """Buffers for raw weights: a block arrives in a lane of the ring, and is read there."""

    def __init__(
        self,
        copy_stream: CopyStream,
        plan: Plan,
        copies: Mapping[int, BlockCopies],
        residents: Residents,
    ) -> None:
        self.copy_stream, self.copies, self.residents = copy_stream, copies, residents
        self.buffer = copy_stream.allocate(plan.buffer_bytes)
        self.ring = Ring(plan.lane_bytes, plan.lanes)

    def fetch(self, block: int, skip_cached: bool) -> "_RawFetch":
        return _RawFetch(self, block, skip_cached)


class _RawFetch:
    """One raw block's way through its slot."""

    def __init__(self, feed: RawFeed, block: int, skip_cached: bool) -> None:
        self.block, self.skip_cached = block, skip_cached
        self._feed = feed
        self._segment = feed.copies[block].streamed(skip_cached)
        self._slot: Slot | None = None
        self._arrived: Event = None
        self._is_bound = False

    def send(self) -> bool:
        feed, copy_stream = self._feed, self._feed.copy_stream
        if self._slot is None:
            self._slot = feed.ring.reserve(self._segment.nbytes, copy_stream.wait)
            if self._slot is None:
                return False
            has_residents = feed.residents.send(self.block)
            for copy in self._segment.copies:
                copy_stream.send(self.block, copy, feed.buffer, self._slot.start + copy.segment_at)
            self._arrived = copy_stream.arrival() if has_residents or self._segment.copies else None
        return True

    def bind(self) -> None:
        feed, segment = self._feed, self._segment
        self.send()
        assert self._slot is not None, "no slot is in use, so there is room"
        if self._arrived is None:
            return
        compute, self._is_bound = feed.copy_stream.device.current_stream(), True
        waiting = feed.copy_stream.trace.begin("wait", self.block, compute)
        compute.wait(self._arrived)
        feed.copy_stream.trace.end(waiting)
        feed.residents.bind(self.block)
        bind(segment.weights, segment.views(feed.buffer, self._slot.start))

    def finish(self) -> None:
        if self._slot is None:
            return
        if self._is_bound:
            unbind(self._segment.weights, self._feed.buffer.device)
            self._slot.read_until = self._feed.copy_stream.device.current_stream().record()
        self._slot.in_use = False


# A copy, and where its raw bytes go.
_Move = tuple[Copy, torch.Tensor]


@dataclass(frozen=True)
class _Recipe:
    """How to fill the lane for a block. Its addresses never change, so it is worked out once."""

    streamed: list[_Move]
    kept: list[Unpacking]
    weights: list[Weight]
    views: list[torch.Tensor]


class PackedFeed:
    """Buffers for packed weights: bundles arrive in a staging ring, and are unpacked into one lane.

    A block's room in the ring is free as soon as it is unpacked, so the link keeps working while
    the block runs.
    """

    def __init__(
        self,
        copy_stream: CopyStream,
        plan: Plan,
        copies: Mapping[int, BlockCopies],
        residents: Residents,
    ) -> None:
        self.copy_stream, self.copies, self.residents = copy_stream, copies, residents
        self.lane = copy_stream.allocate(plan.lane_bytes)
        self.staging = copy_stream.allocate(plan.staging_bytes)
        self.ring = Ring(plan.staging_bytes, lanes=1)
        self._lane_reader = copy_stream.device.current_stream()
        self._recipes: dict[tuple[int, bool], _Recipe] = {}

    def fetch(self, block: int, skip_cached: bool) -> "_PackedFetch":
        if (block, skip_cached) not in self._recipes:
            with torch.inference_mode(False):
                self._recipes[block, skip_cached] = self._recipe(block, skip_cached)
        return _PackedFetch(self, block, skip_cached, self._recipes[block, skip_cached])

    def claim_lane(self) -> Stream:
        """The current stream, ordered after the previous block if that ran on another."""
        stream = self.copy_stream.device.current_stream()
        if stream.key != self._lane_reader.key:
            stream.wait(self._lane_reader.record())
            self._lane_reader = stream
        return stream

    def _recipe(self, block: int, skip_cached: bool) -> _Recipe:
        segment, lane = self.copies[block].streamed(skip_cached), self.lane
        streamed = [
            (copy, lane.narrow(0, copy.segment_at, copy.raw_bytes)) for copy in segment.copies
        ]
        recipe = _Recipe(streamed, [], list(segment.weights), list(segment.views(lane, 0)))
        at = segment.nbytes
        for resident in self.residents.packed(block):
            bundle = resident.stored.bundle
            out = lane.narrow(0, at, bundle.nbytes)
            recipe.kept.append(Unpacking(resident.place, 0, resident.copy.layout, out))
            recipe.weights.extend(bundle.weights)
            recipe.views.extend(weight.view(lane, at) for weight in bundle.weights)
            at += bundle.nbytes
        return recipe


class _PackedFetch:
    """One packed block's way through the staging ring into the lane."""

    def __init__(self, feed: PackedFeed, block: int, skip_cached: bool, recipe: _Recipe) -> None:
        self.block, self.skip_cached = block, skip_cached
        self._feed, self._recipe = feed, recipe
        self._unsent = deque(recipe.streamed)
        self._unsent += (
            (resident.copy, resident.place) for resident in feed.residents.staged(block)
        )
        self._sent: list[tuple[_Move, Slot]] = []
        # One event for all that has been sent, since the host's time for each one counts.
        self._arrived: Event = feed.copy_stream.arrival() if feed.residents.send(block) else None
        self._is_bound = False

    def send(self) -> bool:
        feed, copy_stream, before = self._feed, self._feed.copy_stream, len(self._sent)
        while self._unsent:
            copy, _ = self._unsent[0]
            slot = feed.ring.reserve(copy.wire_bytes, copy_stream.wait)
            if slot is None:
                break
            copy_stream.send(self.block, copy, feed.staging, slot.start)
            self._sent.append((self._unsent.popleft(), slot))
        if len(self._sent) > before:
            self._arrived = copy_stream.arrival()
        return not self._unsent

    def bind(self) -> None:
        recipe = self._recipe
        if not (self._arrived or self._unsent or recipe.kept):
            return
        compute, self._is_bound = self._feed.claim_lane(), True
        kept = recipe.kept
        # More than one turn only where the ring is smaller than the block.
        while not self.send():
            self._unpack(compute, kept)
            kept = []
        self._unpack(compute, kept)
        self._feed.residents.bind(self.block)
        bind(recipe.weights, recipe.views)

    def finish(self) -> None:
        for _, slot in self._sent:
            slot.in_use = False
        if self._is_bound:
            unbind(self._recipe.weights, self._feed.lane.device)

    def _unpack(self, compute: Stream, kept: Sequence[Unpacking]) -> None:
        copy_stream, staging = self._feed.copy_stream, self._feed.staging
        waiting = copy_stream.trace.begin("wait", self.block, compute)
        if self._arrived is not None:
            compute.wait(self._arrived)
        copy_stream.trace.end(waiting)
        unpacking = copy_stream.trace.begin("unpack", self.block, compute, waiting and waiting.end)
        tensors = [Unpacking(staging, s.start, copy.layout, out) for (copy, out), s in self._sent]
        tensors += kept
        copy_stream.device.unpack(tensors)
        read_until = compute.record() if self._sent else None
        for _, slot in self._sent:
            slot.read_until, slot.in_use = read_until, False
        self._sent = []
        if unpacking:
            copy_stream.trace.end(unpacking, sum(tensor.out.numel() for tensor in tensors))
