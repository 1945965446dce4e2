"""Blocks skipped, repeated and reordered: the same bytes, at no more cost than under stock."""

import random

import pytest
import torch
from support import toy
from support.workers import WIDTH, Block, each_setting
from torch import nn

from sglang_chunkflow.fetch.copy_stream import CopyStream
from sglang_chunkflow.fetch.fetcher import Fetcher
from sglang_chunkflow.planning.residency import plan_share

ALL = [*range(8)]
# Each is a run of passes. cache-dit always runs its first Fn and last Bn blocks.
RUNS = {
    "serial guidance": [ALL] * 4,
    "TeaCache": [ALL, [], [], ALL, [], ALL],
    "cache-dit Fn=1": [ALL, ALL, [0], [0], [0], ALL, [0]],
    "cache-dit Fn=3": [ALL, ALL[:3], ALL[:3], ALL, ALL[:3]],
    "cache-dit Fn=1 Bn=2": [ALL, [0, 6, 7], ALL, [0, 6, 7], [0, 6, 7]],
    "cache-dit Fn=2 Bn=1": [ALL, ALL, [0, 1, 7], ALL, ALL, ALL, [0, 1, 7]],
    "reversed": [ALL[::-1]] * 3,
    "one block twice": [[0, 1, 2, 3, 3, 4, 5, 6, 7]] * 3,
    "every block twice": [sorted(ALL * 2)] * 3,
}


def build(rank, **lists):
    torch.manual_seed(0)
    lists = {name: nn.ModuleList(Block() for _ in range(n)) for name, n in lists.items()}
    return rank.model(lists, head=nn.Linear(WIDTH, WIDTH)).bfloat16()


@each_setting
def test_any_order_gives_the_bytes_of_no_offload(worker, settings):
    rank = worker(**settings)
    model, reference = rank.offload(build(rank, a=3, b=5)), build(rank, a=3, b=5).to(rank.device)
    rank.streamer.prepare()
    for run in RUNS.values():
        rank.assert_serves(model, reference, [block for order in run for block in order])


def cost_of_stock(model, block_bytes):
    """Counts the bytes that it fetches, and the blocks that it has not fetched by their call."""
    totals = [0, 0]
    for manager in model.layerwise_offload_managers:

        def prefetch(index, non_blocking=True, manager=manager, fetch=manager.prefetch_layer):
            totals[0] += block_bytes * (index not in manager._gpu_layers)
            fetch(index, non_blocking)

        manager.prefetch_layer = prefetch
        for index, block in enumerate(model.get_submodule(manager.layers_attr_str)):

            def note(*_, index=index, manager=manager):
                totals[1] += index not in manager._gpu_layers

            block.register_forward_pre_hook(note, prepend=True)
    return lambda: tuple(totals)


def cost_of_ours(rank):
    return lambda: (rank.streamer.copy_stream.sent_bytes, rank.streamer.fetcher.on_demand_loads)


def costs(rank, model, count, run):
    """Bytes and stalls of the run's second and third time."""
    x = torch.ones(1, 3, WIDTH, dtype=torch.bfloat16, device=rank.device)
    for orders in ([ALL, *run], run * 2):
        before = count()
        for order in orders:
            model(x, order)
    return [now - then for now, then in zip(count(), before, strict=True)]


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("resident", [0.0, 0.4])
@pytest.mark.parametrize("pack", [False, True])
def test_it_costs_no_more_than_under_stock(worker, name, resident, pack):
    rank, run = worker(resident=resident, pack=pack), RUNS[name]
    stock, ours = rank.stock_offload(build(rank, a=8)), rank.offload(build(rank, a=8))
    block_bytes = rank.streamer.models[0].blocks[0].raw_bytes  # With our padding, for both.
    stock_bytes, stock_stalls = costs(rank, stock, cost_of_stock(stock, block_bytes), run)
    nbytes, stalls = costs(rank, ours, cost_of_ours(rank), run)
    assert 0 < nbytes <= stock_bytes and stalls <= stock_stalls


def test_a_pass_that_skips_after_its_first_block_fetches_nothing(worker):
    rank = worker(resident=0.0, pack=False)
    model, run = rank.offload(build(rank, a=8)), RUNS["cache-dit Fn=1"]
    nbytes, stalls = costs(rank, model, cost_of_ours(rank), run)
    assert (nbytes, stalls) == (2 * run.count(ALL) * rank.stats().raw_host_bytes, 0)


def test_a_list_that_runs_alone_after_a_whole_pass_is_followed(worker):
    """Stock wraps each list round to its own head."""
    rank = worker(resident=0.0, pack=False)
    model = rank.offload(build(rank, a=3, b=5))
    _, stalls = costs(rank, model, cost_of_ours(rank), [ALL[:3]] * 3)
    assert stalls == 0


@pytest.mark.parametrize("pack", [False, True])
def test_a_repeated_block_outlasts_its_readers_on_any_stream(make_device, pack):
    for seed in range(15):
        rng, device = random.Random(seed), make_device(seed)
        weights = [toy.parameter(torch.randn(80, 90).bfloat16()) for _ in range(3)]
        truth = [toy.raw(weight).clone() for weight in weights]
        blocks = [toy.host({"w": weight}, device, pack=pack) for weight in weights]
        fetcher = Fetcher(CopyStream(device, None, None))
        group = fetcher.add(blocks).group
        fetcher.open(group, plan_share(group.sizes, 0))
        streams, order, seen = [device.new_stream() for _ in range(2)], [0, 0, 1, 1, 2] * 4, []
        for block in order:
            seen.append([])
            with device.on_stream(rng.choice(streams)):
                fetcher.enter(block)
                toy.read_late(device, [weights[block]], seen[-1])
                fetcher.leave(block)
        toy.synchronize(device)
        assert all(torch.equal(r[0][0].cpu(), truth[b]) for r, b in zip(seen, order, strict=True))
