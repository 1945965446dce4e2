"""Two DiTs on one rank, as Wan2.2 has. `test_serving_lora.py` serves the real pair."""

import torch
from support.workers import each_setting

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
