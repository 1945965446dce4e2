import random
import re

import pytest
from support.block_sizes import BLOCK, PACKED, WAN

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.planning.budget import block_budget, check_room
from sglang_chunkflow.planning.residency import BundleSize, fit_plan, plan_share, smallest_plan
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.units import GIB, MIB, TIB, parse_size

CACHE_BYTES = 800 * MIB


def random_blocks(rng):
    ratios = rng.choice([[1], [0.7], [0.7, 0.9, 1]])

    def bundle():
        raw = rng.randint(1, 100) * MIB
        return BundleSize(raw, int(raw * rng.choice(ratios)), rng.random() < 0.2)

    return tuple(
        tuple(bundle() for _ in range(rng.randint(1, 9))) for _ in range(rng.randint(1, 30))
    )


@pytest.mark.parametrize("share", [0, 0.1, 0.4, 0.75, 1])
def test_every_block_streams_about_the_same(share):
    plan = plan_share(WAN, share)
    kept = [sum(BLOCK[bundle] for bundle in chosen) for chosen in plan.resident]
    for first in range(0, 40, 5):  # The link runs a few blocks ahead.
        assert sum(kept[first : first + 5]) == pytest.approx(sum(kept) / 8, abs=200 * MIB)
    assert max(kept) - min(kept) <= 200 * MIB
    assert 0 <= share * 40 * sum(BLOCK) - plan.resident_bytes <= 50 * MIB
    assert plan.resident_bytes == sum(kept)


def test_larger_blocks_give_up_their_extra_bytes_first():
    double = tuple(BundleSize(2 * size, 2 * size) for size in BLOCK)
    plan = plan_share((double,) * 10 + WAN[:20], 0.6)
    doubles, singles = plan.block_wire_bytes[:10], plan.block_wire_bytes[10:]
    assert sum(doubles) / 10 == pytest.approx(sum(singles) / 20, rel=0.2)


def test_a_larger_share_keeps_what_a_smaller_one_kept():
    for percent in range(100):
        small, large = (plan_share(WAN, share / 100) for share in (percent, percent + 1))
        given_up = set(small.ranked) - set(large.ranked)
        assert sum(BLOCK[index] for _, index in given_up) < 150 * MIB


def test_nothing_resident_takes_two_blocks_as_stock_does():
    assert plan_share(WAN, 0).device_bytes == 2 * sum(BLOCK)


def test_auto_uses_the_budget():
    for budget in (3 * GIB, 10 * GIB, 20 * GIB):
        assert 0.95 * budget <= fit_plan(WAN, None, budget).device_bytes <= budget


def test_plan_never_exceeds_a_cap_that_was_accepted():
    for seed in range(200):
        rng = random.Random(seed)
        blocks, fixed = random_blocks(rng), rng.randint(0, 50) * MIB
        share = rng.choice([None, None, 0, 1, rng.random()])
        cap = rng.randint(fixed + smallest_plan(blocks, share).device_bytes, 12 * GIB)
        settings = Settings(resident=share, memory=cap)
        check_room(settings, fixed, TIB, [blocks])
        budget = block_budget(settings, blocks, fixed, rng.choice([TIB, GIB]), rng.randint(0, GIB))
        plan = fit_plan(blocks, share, budget, cache_bytes=rng.randint(0, GIB), prefer_cache=True)
        assert fixed + plan.device_bytes <= cap


@pytest.mark.parametrize("share", [None, 0.4])
def test_small_cap_is_refused_with_the_smallest_that_works(share):
    def check(cap):
        check_room(Settings(resident=share, memory=cap), 100 * MIB, TIB, [WAN])

    with pytest.raises(ChunkFlowError) as error:
        check(MIB)
    smallest = parse_size(re.search(r"smallest value that works is (\S+);", str(error.value))[1])
    check(smallest)
    with pytest.raises(ChunkFlowError):
        check(int(smallest * 0.99))
    if share is None:
        assert smallest == 771 * MIB


def test_packing_takes_no_more_buffers_than_stock():
    plan = plan_share(PACKED, 0)
    assert plan.buffer_bytes == 2 * sum(BLOCK)
    assert plan.wire_bytes == pytest.approx(0.7 * 40 * sum(BLOCK))


def test_residents_stay_packed_only_where_that_saves_traffic():
    half = 20 * sum(BLOCK)
    packed, raw = (fit_plan(PACKED, None, half, prefer_raw=raw) for raw in (False, True))
    assert (packed.packed_residents, raw.packed_residents) == (True, False)
    assert packed.wire_bytes < 0.65 * raw.wire_bytes
    assert not fit_plan(PACKED, None, TIB).packed_residents
    assert not fit_plan(PACKED, 0.5, TIB).packed_residents
    assert fit_plan(PACKED, 0.5, half).packed_residents


def test_weights_that_the_cache_makes_idle_are_neither_kept_nor_sent():
    plan = fit_plan(PACKED, 0.4, TIB, cache_bytes=CACHE_BYTES)
    assert plan.cache_bytes == CACHE_BYTES
    assert not any(chosen & {3, 4} for chosen in plan.resident)
    idle = 40 * 100 * MIB
    assert plan.wire_bytes == pytest.approx(0.7 * (40 * sum(BLOCK) - idle - plan.resident_bytes))


def test_cache_goes_when_the_cap_requires():
    buffers = 2 * sum(BLOCK)
    for budget, expected in ((buffers + CACHE_BYTES, CACHE_BYTES), (buffers + CACHE_BYTES - 1, 0)):
        plan = fit_plan(PACKED, 0, budget, cache_bytes=CACHE_BYTES)
        assert (plan.cache_bytes, plan.overlaps) == (expected, True)


def test_cache_larger_than_the_weights_it_replaces_is_kept_only_on_request():
    plans = [fit_plan(PACKED, None, 10 * GIB, cache_bytes=6 * GIB, prefer_cache=p) for p in (0, 1)]
    assert [plan.cache_bytes for plan in plans] == [0, 6 * GIB]
