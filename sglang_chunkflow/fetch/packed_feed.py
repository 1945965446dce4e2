"""Packed weights: bundles arrive in a staging ring, and are unpacked into one lane to be read.

A block's room in the ring is free as soon as it is unpacked, so the link keeps working while the
block runs.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sglang_chunkflow.device.protocol import Event, Stream
from sglang_chunkflow.fetch.copies import BlockCopies, Copy
from sglang_chunkflow.fetch.copy_stream import CopyStream
from sglang_chunkflow.fetch.residents import Residents
from sglang_chunkflow.fetch.ring import Ring, Slot
from sglang_chunkflow.planning.residency import Plan
from sglang_chunkflow.store.binding import bind, unbind
from sglang_chunkflow.store.bundle import Weight

# A run, and where its raw bytes go.
_Move = tuple[Copy, torch.Tensor]
# The same, after the device bytes that it is unpacked from.
_Unpacking = tuple[torch.Tensor, Copy, torch.Tensor]


@dataclass(frozen=True)
class _Recipe:
    """How to fill the lane for a block. Its addresses never change, so it is worked out once."""

    streamed: list[_Move]
    kept: list[_Unpacking]
    weights: list[Weight]
    views: list[torch.Tensor]


class PackedFeed:
    def __init__(
        self, link: CopyStream, plan: Plan, parts: Sequence[BlockCopies], kept: Residents
    ) -> None:
        self.link, self.parts, self.residents = link, parts, kept
        self.lane = link.allocate(plan.lane_bytes)
        self.staging = link.allocate(plan.staging_bytes)
        self.ring = Ring(plan.staging_bytes, lanes=1)
        self._lane_reader = link.device.current_stream()
        self._recipes: dict[tuple[int, bool], _Recipe] = {}

    def fetch(self, block: int, skip_cached: bool) -> "_PackedFetch":
        if (block, skip_cached) not in self._recipes:
            with torch.inference_mode(False):
                self._recipes[block, skip_cached] = self._recipe(block, skip_cached)
        return _PackedFetch(self, block, skip_cached, self._recipes[block, skip_cached])

    def claim_lane(self) -> Stream:
        """The current stream, ordered after the previous block if that ran on another."""
        stream = self.link.device.current_stream()
        if stream.key != self._lane_reader.key:
            stream.wait(self._lane_reader.record())
            self._lane_reader = stream
        return stream

    def _recipe(self, block: int, skip_cached: bool) -> _Recipe:
        segment, lane = self.parts[block].streamed(skip_cached), self.lane
        streamed = [(run, lane.narrow(0, run.segment_at, run.raw_bytes)) for run in segment.runs]
        recipe = _Recipe(streamed, [], list(segment.weights), list(segment.views(lane, 0)))
        at = segment.nbytes
        for piece in self.residents.packed(block):
            bundle = piece.stored.bundle
            recipe.kept.append((piece.place, piece.run, lane.narrow(0, at, bundle.nbytes)))
            recipe.weights.extend(bundle.weights)
            recipe.views.extend(weight.view(lane, at) for weight in bundle.weights)
            at += bundle.nbytes
        return recipe


class _PackedFetch:
    def __init__(self, feed: PackedFeed, block: int, skip_cached: bool, recipe: _Recipe) -> None:
        self.block, self.skip_cached = block, skip_cached
        self._feed, self._recipe = feed, recipe
        self._unsent = deque(recipe.streamed)
        self._unsent += ((piece.run, piece.place) for piece in feed.residents.staged(block))
        self._sent: list[tuple[_Move, Slot]] = []
        # One event for all that has been sent, since the host's time for each one counts.
        self._arrived: Event = feed.link.arrival() if feed.residents.send(block) else None
        self._is_bound = False

    def send(self) -> bool:
        feed, link, before = self._feed, self._feed.link, len(self._sent)
        while self._unsent:
            run, _ = self._unsent[0]
            slot = feed.ring.reserve(run.wire_bytes, link.wait)
            if slot is None:
                break
            link.send(self.block, run, feed.staging, slot.start)
            self._sent.append((self._unsent.popleft(), slot))
        if len(self._sent) > before:
            self._arrived = link.arrival()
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

    def _unpack(self, compute: Stream, kept: Sequence[_Unpacking]) -> None:
        link, staging = self._feed.link, self._feed.staging
        waiting = link.trace.begin("wait", self.block, compute)
        if self._arrived is not None:
            compute.wait(self._arrived)
        link.trace.end(waiting)
        unpacking = link.trace.begin("unpack", self.block, compute, waiting and waiting.end)
        arrived = [
            (staging.narrow(0, slot.start, run.wire_bytes), run, target)
            for (run, target), slot in self._sent
        ]
        for source, run, target in arrived:
            link.device.unpack(source, run.layout, target)
        read_until = compute.record() if arrived else None
        for _, slot in self._sent:
            slot.read_until, slot.in_use = read_until, False
        self._sent = []
        for source, run, target in kept:
            link.device.unpack(source, run.layout, target)
        if unpacking:
            link.trace.end(unpacking, sum(run.raw_bytes for _, run, _ in (*arrived, *kept)))
