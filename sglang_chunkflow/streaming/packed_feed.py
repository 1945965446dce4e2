"""Packed weights: bundles arrive in a staging ring, and are unpacked into one lane to be read.

A bundle's room in the ring is free as soon as it is unpacked, so the link keeps working while the
block runs.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sglang_chunkflow.device.protocol import Event
from sglang_chunkflow.planning.residency import Plan
from sglang_chunkflow.streaming.binding import bind, unbind
from sglang_chunkflow.streaming.bundles import Weight
from sglang_chunkflow.streaming.link import Link
from sglang_chunkflow.streaming.residents import Residents
from sglang_chunkflow.streaming.ring import Ring, Slot
from sglang_chunkflow.streaming.segment import Parts, Run, Segment

# A run, and where its raw bytes go.
_Move = tuple[Run, torch.Tensor]


def _moves(segment: Segment, buffer: torch.Tensor, start: int) -> list[_Move]:
    return [(run, buffer.narrow(0, start + run.segment_at, run.raw_bytes)) for run in segment.runs]


@dataclass(frozen=True)
class _Recipe:
    """How to fill the lane for a block. Its addresses never change, so it is worked out once."""

    streamed: list[_Move]
    # Packed residents, each with its bytes on the device.
    kept: list[tuple[torch.Tensor, _Move]]
    weights: list[Weight]
    views: list[torch.Tensor]


class PackedFeed:
    def __init__(self, link: Link, plan: Plan, parts: Sequence[Parts], kept: Residents) -> None:
        self.link, self.parts, self.residents = link, parts, kept
        self.lane = link.allocate(plan.lane_bytes)
        self.lane_read_until: Event = link.device.current_stream().record()
        self.staging = link.allocate(plan.staging_bytes)
        self.ring = Ring(plan.staging_bytes, lanes=1)
        self._recipes: dict[tuple[int, bool], _Recipe] = {}

    def fetch(self, block: int, lean: bool) -> "_PackedFetch":
        if (block, lean) not in self._recipes:
            with torch.inference_mode(False):
                self._recipes[block, lean] = self._recipe(block, lean)
        return _PackedFetch(self, block, lean, self._recipes[block, lean])

    def _recipe(self, block: int, lean: bool) -> _Recipe:
        streamed, kept = self.parts[block].streamed(lean), self.parts[block].kept
        weights, views = list(streamed.weights), list(streamed.views(self.lane, 0))
        unpacked = []
        if self.residents.packed:
            weights += kept.weights
            views += kept.views(self.lane, streamed.nbytes)
            buffer, places = self.residents.buffer, self.residents.places(block)
            sources = (buffer.narrow(0, at, run.wire_bytes) for run, at in places)
            unpacked = list(zip(sources, _moves(kept, self.lane, streamed.nbytes), strict=True))
        return _Recipe(_moves(streamed, self.lane, 0), unpacked, weights, views)


class _PackedFetch:
    def __init__(self, feed: PackedFeed, block: int, lean: bool, recipe: _Recipe) -> None:
        self.block, self.lean = block, lean
        self._feed, self._recipe = feed, recipe
        self._unsent = deque(recipe.streamed)
        self._sent: deque[tuple[_Move, Slot, Event]] = deque()
        self._residents_arrived: Event = None
        self._is_bound = False
        residents = feed.residents
        if residents.packed:
            residents.send(block)
            self._residents_arrived = feed.link.stream.record()
        elif block not in residents.bound:
            kept = feed.parts[block].kept
            self._unsent += _moves(kept, residents.buffer, residents.starts[block])

    def send(self) -> bool:
        feed, link = self._feed, self._feed.link
        while self._unsent:
            run, _ = self._unsent[0]
            slot = feed.ring.reserve(run.wire_bytes, link.stream)
            if slot is None:
                return False
            link.send(run, feed.staging, slot.start)
            self._sent.append((self._unsent.popleft(), slot, link.stream.record()))
        return True

    def bind(self) -> None:
        feed, device = self._feed, self._feed.link.device
        compute = device.current_stream()
        compute.wait(feed.lane_read_until)  # The previous block may have run on another stream.
        self._is_bound = True
        if self._residents_arrived is not None:
            compute.wait(self._residents_arrived)
        for source, (run, target) in self._recipe.kept:
            device.unpack(source, run.layout, target)
        while self._unsent or self._sent:
            self.send()
            (run, target), slot, arrived = self._sent[0]
            compute.wait(arrived)
            device.unpack(feed.staging.narrow(0, slot.start, run.wire_bytes), run.layout, target)
            slot.read_until, slot.in_use = compute.record(), False
            self._sent.popleft()
        if not feed.residents.packed:
            feed.residents.bind(self.block)
        bind(self._recipe.weights, self._recipe.views)

    def finish(self) -> None:
        for _, slot, _ in self._sent:
            slot.in_use = False
        if self._is_bound:
            unbind(self._recipe.weights, self._feed.lane.device)
            self._feed.lane_read_until = self._feed.link.device.current_stream().record()
