"""Which bundles of each block stay on the device, and how large the ring is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

# The size of every bundle of every block.
BlockSizes = Sequence[Sequence[int]]

# One lane is read while the other fills. With a single lane, copies and compute take turns.
OVERLAPPING_LANES = 2
_SEARCH_STEPS = 12


@dataclass(frozen=True)
class Plan:
    resident: tuple[frozenset[int], ...]
    resident_bytes: int
    streamed_bytes: int
    lane_bytes: int
    lanes: int

    @property
    def ring_bytes(self) -> int:
        return self.lanes * self.lane_bytes

    @property
    def device_bytes(self) -> int:
        return self.resident_bytes + self.ring_bytes

    @property
    def overlaps(self) -> bool:
        return self.lanes >= OVERLAPPING_LANES or not self.streamed_bytes


def plan_share(blocks: BlockSizes, share: float) -> Plan:
    """Keep at most `share` of the bytes, spread so that every block streams about the same share.

    What a block cannot use, for want of a bundle that fits, passes to the next one.
    """
    resident = []
    seen = kept = lane = 0
    for sizes in blocks:
        seen += sum(sizes)
        chosen = set()
        for bundle in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
            if kept + sizes[bundle] <= share * seen:
                chosen.add(bundle)
                kept += sizes[bundle]
        resident.append(frozenset(chosen))
        lane = max(lane, sum(sizes) - sum(sizes[bundle] for bundle in chosen))
    return Plan(tuple(resident), kept, seen - kept, lane, OVERLAPPING_LANES)


def smallest_plan(blocks: BlockSizes, share: float | None) -> Plan:
    """The least memory that can run at `share`, or at any share if that is `None`."""
    return replace(plan_share(blocks, share or 0), lanes=1)


def fit_plan(blocks: BlockSizes, share: float | None, budget: int) -> Plan:
    """The fastest plan within `budget` bytes, or the smallest plan where none fits."""
    best = plan_share(blocks, 1 if share is None else share)
    if best.device_bytes <= budget:
        return best
    best = plan_share(blocks, 0)
    if share is not None or best.device_bytes > budget:
        return smallest_plan(blocks, share)
    low, high = 0.0, 1.0
    for _ in range(_SEARCH_STEPS):
        middle = (low + high) / 2
        plan = plan_share(blocks, middle)
        if plan.device_bytes <= budget:
            best, low = plan, middle
        else:
            high = middle
    return best
