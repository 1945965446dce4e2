"""Which bundles of each block stay on the device, and how large the buffers are."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple


class BundleSize(NamedTuple):
    raw: int
    # On the host and on the link. Less than `raw` where the bundle is packed.
    wire: int
    # Needed only until the cache holds what it computes.
    cacheable: bool = False


BlockSizes = tuple[tuple[BundleSize, ...], ...]

# One lane is read while the other fills. With a single lane, copies and compute take turns.
OVERLAPPING_LANES = 2
_SEARCH_STEPS = 12


@dataclass(frozen=True)
class Plan:
    """Raw weights are read in the lane that they arrive in. Where any are packed, all arrive in
    the staging ring instead, and are unpacked into a single lane.
    """

    resident: tuple[frozenset[int], ...]
    packed_residents: bool
    resident_bytes: int
    cache_bytes: int
    # What one pass fetches once the cache is full.
    wire_bytes: int
    lane_bytes: int
    lanes: int
    staging_bytes: int
    overlaps: bool = True

    @property
    def buffer_bytes(self) -> int:
        return self.lanes * self.lane_bytes + self.staging_bytes

    @property
    def device_bytes(self) -> int:
        return self.resident_bytes + self.buffer_bytes + self.cache_bytes


def is_packed(blocks: BlockSizes) -> bool:
    return any(bundle.wire < bundle.raw for block in blocks for bundle in block)


def _spread(blocks: BlockSizes, eligible: Sequence[Sequence[int]], share: float) -> list[set[int]]:
    """What a block cannot use, for want of a bundle that fits, passes to the next one."""
    chosen: list[set[int]] = []
    seen = kept = 0
    for block, indices in zip(blocks, eligible, strict=True):
        seen += sum(block[index].raw for index in indices)
        chosen.append(set())
        for index in sorted(indices, key=lambda index: -block[index].raw):
            if kept + block[index].raw <= share * seen:
                chosen[-1].add(index)
                kept += block[index].raw
    return chosen


def _choose_residents(blocks: BlockSizes, share: float, caching: bool) -> list[set[int]]:
    """Bundles that a cache makes idle stay only once all the others do."""
    resident: list[set[int]] = [set() for _ in blocks]
    allowance = share * sum(bundle.raw for block in blocks for bundle in block)
    for idle in (False, True):
        eligible = [
            [i for i, bundle in enumerate(block) if (caching and bundle.cacheable) == idle]
            for block in blocks
        ]
        total = sum(block[i].raw for block, ids in zip(blocks, eligible, strict=True) for i in ids)
        if total and allowance > 0:
            for kept, more in zip(
                resident, _spread(blocks, eligible, allowance / total), strict=True
            ):
                kept |= more
        allowance -= total
    return resident


# A request's first block waits for its plan, and the search tries the same shares each time.
@lru_cache(maxsize=512)
def plan_share(
    blocks: BlockSizes, share: float, packed_residents: bool = False, cache_bytes: int = 0
) -> Plan:
    """Keep at most `share` of the raw bytes, so that every block streams about the same share."""
    resident = _choose_residents(blocks, share, caching=cache_bytes > 0)
    staged = is_packed(blocks)
    packed_residents = packed_residents and staged and any(resident)
    resident_bytes = wire_bytes = lane = staging = 0
    for block, chosen in zip(blocks, resident, strict=True):
        kept = [bundle for index, bundle in enumerate(block) if index in chosen]
        streamed = [bundle for index, bundle in enumerate(block) if index not in chosen]
        streamed_raw = sum(bundle.raw for bundle in streamed)
        wire_bytes += sum(b.wire for b in streamed if not (cache_bytes and b.cacheable))
        if packed_residents:
            resident_bytes += sum(bundle.wire for bundle in kept)
            lane = max(lane, sum(bundle.raw for bundle in block))
        else:
            resident_bytes += sum(bundle.raw for bundle in kept)
            lane = max(lane, streamed_raw)
            # Raw residents pass through the staging ring once, to be unpacked.
            staging = max(staging, sum(bundle.wire for bundle in block))
        # More than the packed bytes, so that the link has work while a block is unpacked.
        staging = max(staging, streamed_raw)
    return Plan(
        resident=tuple(map(frozenset, resident)),
        packed_residents=packed_residents,
        resident_bytes=resident_bytes,
        cache_bytes=cache_bytes,
        wire_bytes=wire_bytes,
        lane_bytes=lane,
        lanes=1 if staged else OVERLAPPING_LANES,
        staging_bytes=staging if staged else 0,
    )


def _shrunk(blocks: BlockSizes, plan: Plan) -> Plan:
    """The same residents with the smallest buffers."""
    largest_bundle = max((bundle.wire for block in blocks for bundle in block), default=0)
    staging = min(plan.staging_bytes, largest_bundle)
    return replace(plan, lanes=1, staging_bytes=staging, overlaps=not plan.wire_bytes)


def _least_memory(plans: Iterable[Plan]) -> Plan:
    return min(plans, key=lambda plan: plan.device_bytes)


def smallest_overlapping_plan(blocks: BlockSizes, share: float | None) -> Plan:
    return _least_memory(plan_share(blocks, share or 0, packed) for packed in (False, True))


def smallest_plan(blocks: BlockSizes, share: float | None) -> Plan:
    """The least memory that can run at `share`, or at any share if that is `None`."""
    plans = (plan_share(blocks, share or 0, packed) for packed in (False, True))
    return _least_memory(_shrunk(blocks, plan) for plan in plans)


def _fullest(blocks: BlockSizes, budget: int, packed_residents: bool, cache_bytes: int) -> Plan:
    best = plan_share(blocks, 1, packed_residents, cache_bytes)
    if best.device_bytes <= budget:
        return best
    best = plan_share(blocks, 0, packed_residents, cache_bytes)
    low, high = 0.0, 1.0
    for _ in range(_SEARCH_STEPS):
        middle = (low + high) / 2
        plan = plan_share(blocks, middle, packed_residents, cache_bytes)
        if plan.device_bytes <= budget:
            best, low = plan, middle
        else:
            high = middle
    return best


def fit_plan(
    blocks: BlockSizes,
    share: float | None,
    budget: int,
    *,
    cache_bytes: int = 0,
    prefer_cache: bool = False,
    prefer_raw: bool = False,
) -> Plan:
    """The plan within `budget` that sends the fewest bytes, or the smallest where none fits.

    A preference for the cache or for raw residents outranks the bytes sent.
    """
    plans = [
        _fullest(blocks, budget, packed, cache)
        if share is None
        else plan_share(blocks, share, packed, cache)
        for packed in {False, is_packed(blocks)}
        for cache in {0, cache_bytes}
    ]
    return min(
        (plan for plan in plans if plan.device_bytes <= budget),
        key=lambda plan: (
            prefer_cache and not plan.cache_bytes,
            prefer_raw and plan.packed_residents,
            plan.wire_bytes,
            plan.packed_residents,
            not plan.cache_bytes,
        ),
        default=None,
    ) or smallest_plan(blocks, share)
