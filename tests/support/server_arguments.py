"""SGLang's real `ServerArgs`, parsed in this process."""

import argparse
import sys

import pytest
from sglang.multimodal_gen.runtime.platforms import current_platform
from sglang.multimodal_gen.runtime.platforms.plugins import apply_plugin_hooks

from sglang_chunkflow.units import GIB


@pytest.fixture
def ServerArgs():
    apply_plugin_hooks()
    from sglang.multimodal_gen.runtime.server_args import ServerArgs

    return ServerArgs


@pytest.fixture
def parse(ServerArgs, tiny_model, monkeypatch):
    """What `sglang serve` does with its command line."""
    from sglang.multimodal_gen.runtime.entrypoints.cli.serve import add_multimodal_gen_serve_args

    def parse(*flags, family="wan"):
        argv = ["--model-path", str(tiny_model(family)), *map(str, flags)]
        monkeypatch.setattr(sys, "argv", ["sglang", "serve", *argv])
        parser = add_multimodal_gen_serve_args(argparse.ArgumentParser())
        return ServerArgs.from_cli_args(*parser.parse_known_args(argv))

    return parse


@pytest.fixture
def small_gpu(monkeypatch):
    """SGLang's placement policy only runs on a GPU."""
    answers = {
        "is_cpu": False,
        "is_cuda": True,
        "get_available_gpu_memory": 0.001,
        "get_device_total_memory": 24 * GIB,
        "device_shares_host_memory": False,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(current_platform, name, lambda *_, a=answer, **__: a)


def placements(server_args):
    return [server_args.residency_mode(name) for name in ("transformer", "text_encoder", "vae")]
