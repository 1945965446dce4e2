"""LoRA through real servers, on models with two lists of blocks or two transformers."""

import json
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import save_file
from support.adapters import adapter, weights_of
from support.servers import environment, latents_with, model_flags, running, two_requests

from sglang_chunkflow.tools.models.write import write_model

pytestmark = [pytest.mark.server, pytest.mark.thorough]

# Less than one tiny Wan takes whole, with the weights outside the blocks of both.
PAIR_CAP = 27_000_000


def write_adapter(model, folder, seed):
    path = folder / f"{seed}.safetensors"
    save_file(adapter(weights_of(model), seed, ""), path)
    return str(path)


def assert_identical_after_each(calls, model, request, logs, memory="--chunkflow-resident=0.4"):
    """Returns the streaming server's stats after each call."""
    flags, seen, reports = model_flags(model), set(), []
    ours = [*flags, "--chunkflow", memory]
    specs = {"resident": (flags, environment()), "ours": (ours, environment())}
    with running(specs, logs) as servers:
        for route, body in calls:
            for server in servers.values():
                server.client.http.post(f"/v1/{route}", json=body).raise_for_status()
            (expected, _), (latents, stats) = latents_with(list(servers.values()), request)
            assert latents == expected and latents not in seen
            seen.add(latents)
            reports.append(stats)
    return reports


def test_flux(tiny_model, tmp_path):
    model = tiny_model("flux")
    named = {"lora_nickname": "a", "lora_path": write_adapter(model, tmp_path, 1)}
    calls = [
        ("set_lora", {**named, "merge_mode": "merge"}),
        ("unmerge_lora_weights", {}),
        ("set_lora", {**named, "merge_mode": "dynamic"}),
    ]
    assert_identical_after_each(calls, model, two_requests("flux")[0], tmp_path)


def test_an_adapter_for_each_wan_2_2_transformer(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("wan"), tmp_path / "Wan2.2-T2V-A14B-Diffusers-tiny")
    write_model("wan-tiny", tmp_path / "other", seed=1)
    shutil.copytree(tmp_path / "other/transformer", model / "transformer_2")
    index = json.loads((model / "model_index.json").read_text())
    index |= {"transformer_2": index["transformer"], "boundary_ratio": 0.875}
    (model / "model_index.json").write_text(json.dumps(index))
    both = {
        "lora_nickname": ["high", "low"],
        "lora_path": [write_adapter(model, tmp_path, seed) for seed in (1, 2)],
        "target": ["transformer", "transformer_2"],
    }
    calls = [("set_lora", both), *(("unmerge_lora_weights", {"target": t}) for t in both["target"])]
    request = replace(two_requests("wan")[0], steps=6)  # Enough for both to run.
    cap = f"--chunkflow-memory={PAIR_CAP}"
    for stats in assert_identical_after_each(calls, model, request, tmp_path, cap):
        assert sorted(entry.model for entry in stats.block_lists) == both["target"]
        # The one that runs has more than half of the cap, so the two cannot each have a share.
        assert stats.weight_bytes - stats.fixed_bytes > PAIR_CAP / 2
        assert max(stats.weight_bytes, stats.idle_bytes) <= PAIR_CAP
        assert stats.streamed_bytes_per_step > 0
