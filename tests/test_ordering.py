"""No block reads bytes that have not arrived or were overwritten, however streams interleave."""

import random
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import toy

from sglang_chunkflow.device.cpu import CpuDevice, CpuStream
from sglang_chunkflow.planning.residency import plan_share
from sglang_chunkflow.streaming.arbiter import Arbiter
from sglang_chunkflow.streaming.link import Link
from sglang_chunkflow.streaming.model import StreamedModel

SEEDS = range(60)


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


def wrong_reads(device, seed, gated=False):
    rng = random.Random(seed)
    parameters = [toy.random_parameters(rng) for _ in range(rng.randint(1, 7))]
    truth = [[toy.raw(p).clone() for p in block.values()] for block in parameters]
    arbiter = Arbiter(device) if gated else None
    link = Link(device, arbiter, chunk_bytes=rng.choice([None, 1000, 4096]))
    model = StreamedModel(link, [toy.host(block, device) for block in parameters])
    expected, seen, plan = [], [], None
    with toy.queued_compute(device), torch.inference_mode():
        for _ in range(4):
            if plan is None or rng.random() < 0.5:
                plan = plan_share(model.sizes, rng.choice([0, 0, 1, rng.random()]))
                plan = replace(plan, lanes=rng.choice([1, 2, 2, 3]))
            model.open(plan)
            for block in block_order(rng, len(parameters)):
                toy.dawdle(device, link.stream, rng.choice([0, 0, 0.5]))
                model.enter(block)
                toy.dawdle(device, device.current_stream(), rng.choice([0, 0, 0.5]))
                with arbiter.pause() if arbiter else nullcontext():
                    toy.read_late(device, parameters[block].values(), seen)
                expected.append(truth[block])
                model.leave(block)
            model.close(keep_residents=rng.random() < 0.5)
    toy.synchronize(device)
    return sum(
        not torch.equal(ours.cpu(), right)
        for read, block in zip(seen, expected, strict=True)
        for ours, right in zip(read, block, strict=True)
    )


def test_every_read_is_right(make_device):
    assert [seed for seed in SEEDS if wrong_reads(make_device(seed), seed)] == []


def test_every_read_is_right_behind_the_gate(make_device):
    assert [seed for seed in SEEDS[:20] if wrong_reads(make_device(seed), seed, gated=True)] == []


@pytest.mark.parametrize("careless", ["copy", "compute"])
def test_a_missing_wait_would_be_noticed(monkeypatch, careless):
    real_wait = CpuStream.wait

    def wait(stream, event):
        is_compute = stream is stream._device.current_stream()
        if is_compute != (careless == "compute"):
            real_wait(stream, event)

    monkeypatch.setattr(CpuStream, "wait", wait)
    assert sum(bool(wrong_reads(CpuDevice(seed), seed)) for seed in SEEDS[:20]) >= 3
