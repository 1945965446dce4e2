import random
import re

import pytest

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.planning.budget import block_budget, check_room
from sglang_chunkflow.planning.residency import fit_plan, plan_share, smallest_plan
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.units import GIB, MIB, TIB, parse_size

# A Wan 14B block in MiB: fused QKV, two FFN matrices, five square ones, and small change.
WAN = [[size * MIB for size in (150, 135, 135, 50, 50, 50, 50, 50, 1)]] * 40


def random_blocks(rng):
    return [
        [rng.randint(1, 100) * MIB for _ in range(rng.randint(1, 9))]
        for _ in range(rng.randint(1, 30))
    ]


@pytest.mark.parametrize("share", [0, 0.1, 0.4, 0.75, 1])
def test_every_block_streams_about_the_same(share):
    plan = plan_share(WAN, share)
    kept = [sum(WAN[0][bundle] for bundle in chosen) for chosen in plan.resident]
    assert max(abs(nbytes - share * sum(WAN[0])) for nbytes in kept) <= 50 * MIB
    assert 0 <= share * 40 * sum(WAN[0]) - plan.resident_bytes <= 50 * MIB
    assert plan.resident_bytes == sum(kept)


def test_nothing_resident_takes_two_blocks_as_stock_does():
    assert plan_share(WAN, 0).device_bytes == 2 * sum(WAN[0])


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
        assert fixed + fit_plan(blocks, share, budget).device_bytes <= cap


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
