"""The simulated copy stream: it runs as far ahead as the ring allows, and meets collectives."""

import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from sglang_chunkflow.planning.residency import MAX_BLOCKS_AHEAD, Plan
from sglang_chunkflow.simulator.hardware import Hardware

# Measured on an H100. Copies beside compute reach this share of a probe's reading.
SUSTAINED_SHARE = 0.95
GATE_S = 5e-6
# What a collective and the stream each keep of their speed while both run. Those beside a copy
# suit timings on an H100. That a gather takes half of the peer links is assumed.
_BESIDE_COPY = {"kernel": (0.7, 0.45), "copy engine": (0.0, 1.0)}
_BESIDE_GATHER, _APART = (0.5, 0.5), (1.0, 1.0)


class Copy(NamedTuple):
    """One transfer within a block's fetch, and the time that it takes."""

    # Counts fetches since the first step.
    fetch: int
    nbytes: int
    # On the host link, and then among the peers.
    copy_s: float
    gather_s: float


def copy_s_per_byte(hardware: Hardware, chunk_bytes: int | None) -> float:
    gate_s = GATE_S / chunk_bytes if chunk_bytes else 0
    return 1 / (hardware.link_bytes_per_s * SUSTAINED_SHARE) + gate_s


class SimulatedCopyStream:
    """The copies on the host link over time.

    The compute stream owns the clock, and tells this one what happens as time passes.
    """

    def __init__(
        self, copies: Iterator[Copy], plan: Plan, hardware: Hardware, chunk_bytes: int | None
    ) -> None:
        self._copies, self._next = copies, next(copies, None)
        self._beside_copy = _BESIDE_COPY[hardware.transport]
        # On average, a gate shuts halfway through a chunk.
        self._in_flight_s = (chunk_bytes or math.inf) / 2 * copy_s_per_byte(hardware, chunk_bytes)
        self._lane = plan.staging_bytes or plan.lane_bytes
        self._capacity = plan.staging_bytes or plan.lane_bytes * plan.lanes
        self._head = self._fetch = 0
        # Each slot's start in the ring, and `_queued_s` once its copy was enqueued.
        self._slots: deque[tuple[int, float]] = deque()
        # Where each gather starts and ends in the stream's work.
        self._gathers: deque[tuple[float, float]] = deque()
        # Seconds of the stream's work since the start: enqueued, and done.
        self._queued_s = self._sent_s = 0.0

    def begin(self, fetch: int) -> None:
        self._fetch = fetch
        self._enqueue()

    def wait(self) -> float:
        """Seconds until the oldest slot is full."""
        seconds = self._slots[0][1] - self._sent_s
        if seconds <= 0:
            return 0
        self._sent_s += seconds
        return seconds

    def release(self) -> None:
        self._slots.popleft()
        self._enqueue()

    def compute(self, seconds: float) -> float:
        sent_s = self._sent_s + seconds
        self._sent_s = sent_s if sent_s < self._queued_s else self._queued_s
        return seconds

    def collective(self, alone_s: float, on_host_link: bool, gated: bool) -> float:
        """How long a collective takes beside the stream."""
        left_s, spent_s = alone_s, 0.0
        # A shut gate lets the chunk in flight end, and any gather. Without it, chunks are no help.
        open_until_s = self._sent_s + self._in_flight_s if gated else math.inf
        while True:
            end_s, is_gather = self._stretch()
            if is_gather:
                ours, theirs = _BESIDE_GATHER
                open_until_s = 0 if gated else math.inf
            else:
                ours, theirs = self._beside_copy if on_host_link else _APART
                end_s = min(end_s, open_until_s)
            stretch_s = (end_s - self._sent_s) / theirs
            if stretch_s <= 0:
                return spent_s + left_s
            if left_s < stretch_s * ours:
                self._sent_s += left_s / ours * theirs
                return spent_s + left_s / ours
            self._sent_s, left_s, spent_s = end_s, left_s - stretch_s * ours, spent_s + stretch_s

    def _stretch(self) -> tuple[float, bool]:
        """Where the stream's present kind of work ends, and whether that is a gather."""
        gathers = self._gathers
        while gathers and gathers[0][1] <= self._sent_s:
            gathers.popleft()
        if not gathers:
            return self._queued_s, False
        start_s, end_s = gathers[0]
        return (end_s, True) if start_s <= self._sent_s else (start_s, False)

    def _enqueue(self) -> None:
        slots, lane = self._slots, self._lane
        while self._next is not None:
            fetch, nbytes, copy_s, gather_s = self._next
            # Positions never wrap, so a slot is in the way while it is within one turn.
            left = lane - self._head % lane
            start = self._head + left if nbytes > left else self._head
            if fetch > self._fetch + MAX_BLOCKS_AHEAD or (
                slots and start + nbytes > slots[0][0] + self._capacity
            ):
                return
            self._head = start + nbytes
            copied_s = self._queued_s + copy_s
            self._queued_s = copied_s + gather_s
            if gather_s:
                self._gathers.append((copied_s, self._queued_s))
            slots.append((start, self._queued_s))
            self._next = next(self._copies, None)
