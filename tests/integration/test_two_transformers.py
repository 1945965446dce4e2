"""Two DiTs on one rank, as Wan2.2 has. `test_serving_lora.py` serves the real pair."""

import logging
from itertools import product

import pytest
import torch
from sglang.multimodal_gen.runtime.managers.forward_context import set_forward_context
from sglang.multimodal_gen.runtime.utils.perf_logger import StageProfiler
from support.workers import WIDTH, each_setting

from sglang_chunkflow.integration import steps
from sglang_chunkflow.integration.worker import current_worker
from sglang_chunkflow.runtime.request import RequestSize
from sglang_chunkflow.store.binding import is_placeholder


def device_bytes(models):
    """Of the storages behind every parameter that now holds its value."""
    held = (p for model in models for p in model.parameters() if not is_placeholder(p))
    return sum({p.data_ptr(): p.nbytes for p in held}.values())


@each_setting
def test_they_take_turns_under_one_cap(worker, settings):
    whole = device_bytes([worker().dit()])
    cap = int(0.9 * whole)
    rank, seen = worker(**settings, memory=cap), []
    models = [rank.offload(rank.dit(0)), rank.offload(rank.dit(1), "transformer_2")]
    rank.streamer.prepare()
    for model in models:
        model.b[2].down.register_forward_hook(lambda *_: seen.append(device_bytes(models)))
    outputs = []
    for seed in (0, 1, 0, 1):
        outputs.append(rank.assert_serves(models[seed], rank.dit(seed).to(rank.device)))
        stats = rank.stats()
        assert max(stats.weight_bytes, stats.idle_bytes, *seen) <= cap
        assert stats.resident_bytes >= 0.9 * settings["resident"] * stats.raw_host_bytes / 2
    assert not torch.equal(*outputs[:2])


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("is_named", [True, False])
def test_dits_that_alternate_at_every_block_are_sent_once_a_pass(worker, pack, is_named):
    """As MOVA's do, with SGLang releasing each as the other takes over."""
    rank = worker(resident=0.0, pack=pack)
    models = [rank.offload(rank.dit(0)), rank.offload(rank.dit(1), "transformer_2")]
    rank.streamer.prepare()
    steps.watch_blocks(current_worker(), models)
    first = torch.randn(1, 3, WIDTH).to(rank.device, torch.bfloat16)

    def denoise(models, x):
        for step in range(3):
            profiler = StageProfiler("step", logging.getLogger(), None, record_as_step=is_named)
            with profiler, set_forward_context(step, None):
                for block, turn in product(range(5), (0, 1)):
                    for manager in models[1 - turn].layerwise_offload_managers:
                        manager.release_after_use()
                    x = models[turn](x, [block]).tanh()
        for manager in models[1].layerwise_offload_managers:
            manager.release_after_use()
        return x

    expected = denoise([rank.dit(seed).to(rank.device) for seed in (0, 1)], first)
    for _ in range(2):
        rank.streamer.begin_request(RequestSize(1))
        assert torch.equal(steps.run_stage(denoise, models, first), expected)
        assert rank.streamer.request.run is None
        assert rank.streamer.end_request().steps == 3
    stats = rank.stats()
    assert 0 < stats.wire_bytes_per_step <= 1.05 * stats.host_bytes
    assert len(rank.streamer.request.runs) == 1
