"""No block reads bytes that have not arrived or were overwritten, however streams interleave."""

import random
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from support import toy

from sglang_chunkflow.device.cpu import CpuDevice, CpuStream
from sglang_chunkflow.fetch.copy_stream import CopyStream
from sglang_chunkflow.fetch.fetcher import Fetcher
from sglang_chunkflow.fetch.gate import Gate
from sglang_chunkflow.planning.residency import plan_share, smallest_plan

SEEDS = range(60)
packed_or_not = pytest.mark.parametrize("pack", [False, True], ids=["raw", "packed"])


def block_order(rng, count):
    order = list(range(count))
    return rng.choice(
        [
            order * 3,
            order * 3,
            order[::-1] * 2,
            [block for block in order * 3 if rng.random() < 0.7],
            rng.choices(order, k=2 * count),
        ]
    )


def random_plan(rng, sizes):
    share = rng.choice([0, 0, 1, rng.random()])
    if rng.random() < 0.2:
        return smallest_plan(sizes, share)
    plan = plan_share(sizes, share, rng.random() < 0.5, cache_bytes=rng.choice([0, 1]))
    return plan if plan.staging_bytes else replace(plan, lanes=rng.choice([1, 2, 2, 3]))


def wrong_reads(device, seed, gated=False, pack=False):
    rng = random.Random(seed)
    make = toy.packable_parameters if pack else toy.random_parameters
    parameters = [make(rng) for _ in range(rng.randint(1, 7))]
    truth = [{name: toy.raw(p).clone() for name, p in block.items()} for block in parameters]
    gate = Gate(device) if gated else None
    link = CopyStream(device, gate, chunk_bytes=rng.choice([None, 1000, 4096]))
    blocks = [toy.host(block, device, pack=pack, cacheable=["w0"]) for block in parameters]
    fetcher, cut = Fetcher(link), rng.randrange(len(blocks))
    model = fetcher.add(blocks[: cut or None])
    if cut:
        model.group.join(fetcher.add(blocks[cut:]).group)
    group, residents = model.group, fetcher.residents
    model.cache.is_full = lambda _: rng.random() < 0.5  # Often a wrong guess.
    expected, seen, plan = [], [], None
    with toy.queued_compute(device), torch.inference_mode():
        for _ in range(4):
            if plan is None or rng.random() < 0.5:
                plan = random_plan(rng, group.sizes)
            fetcher.open(group, plan)
            for block in block_order(rng, len(parameters)):
                for branch in range(rng.choice([1, 1, 2])):
                    skip_cached = rng.random() < 0.5
                    names = [
                        name for name in parameters[block] if not (skip_cached and name == "w0")
                    ]
                    toy.dawdle(device, link.stream, rng.choice([0, 0, 0.5]))
                    fetcher.enter(block, skip_cached=skip_cached, shared=branch > 0)
                    toy.dawdle(device, device.current_stream(), rng.choice([0, 0, 0.5]))
                    with gate.pause() if gate else nullcontext():
                        toy.read_late(device, [parameters[block][name] for name in names], seen)
                    expected.append([truth[block][name] for name in names])
                fetcher.leave(block)
                if rng.random() < 0.05:
                    fetcher.switch(random_plan(rng, group.sizes))
            fetcher.close()
            residents.shrink(group, rng.choice([0, 2**40, rng.randint(0, residents.nbytes)]))
            if rng.random() < 0.3:
                plan = random_plan(rng, group.sizes)
                (fetcher.preload if rng.random() < 0.7 else residents.trim_to)(group, plan)
    toy.synchronize(device)
    return sum(
        not torch.equal(ours.cpu(), right)
        for read, block in zip(seen, expected, strict=True)
        for ours, right in zip(read, block, strict=True)
    )


@packed_or_not
def test_every_read_is_right(make_device, pack):
    assert [seed for seed in SEEDS if wrong_reads(make_device(seed), seed, pack=pack)] == []


@packed_or_not
def test_every_read_is_right_behind_the_gate(make_device, pack):
    assert [s for s in SEEDS[:20] if wrong_reads(make_device(s), s, gated=True, pack=pack)] == []


@packed_or_not
@pytest.mark.parametrize("careless", ["copy", "compute"])
def test_a_missing_wait_would_be_noticed(monkeypatch, careless, pack):
    real_wait = CpuStream.wait

    def wait(stream, event):
        is_compute = stream is stream._device.current_stream()
        if is_compute != (careless == "compute"):
            real_wait(stream, event)

    def is_noticed(seed):
        try:
            return bool(wrong_reads(CpuDevice(seed), seed, pack=pack))
        except RuntimeError:  # The codec was given bytes that it never packed.
            return pack

    monkeypatch.setattr(CpuStream, "wait", wait)
    assert sum(map(is_noticed, SEEDS[:20])) >= 3
