"""What SGLang's standard wheel needs in order to serve on a host without a GPU."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from sglang.multimodal_gen.runtime.platforms import current_platform

from sglang_chunkflow.integration import plugin, targets, versions


def adjust_arguments(arguments: dict[str, Any]) -> None:
    # The default warm-up is a full-size request, which takes a CPU hours.
    explicit = arguments.get("_explicit_arg_names", arguments)
    if current_platform.is_cpu() and "warmup_mode" not in explicit:
        arguments["warmup_mode"] = "off"


def prepare(server_args: Any) -> None:
    plugin.install({**targets.CPU, **versions.current().CPU})
    # Layerwise offload calls these. The device must have no index: `.to("cpu:0")` copies, which
    # would turn every placeholder into a full-size tensor.
    vars(torch.cpu).update(
        current_device=lambda: None,
        empty_cache=lambda: None,
        memory_allocated=lambda: 0,
        memory_reserved=lambda: 0,
    )
    # SGLang compiles a few helpers on first use, which takes a minute and a C++ compiler.
    if not server_args.enable_torch_compile:
        torch.compiler.set_stance("force_eager")
    server_args.pin_cpu_memory = False  # Stock offload would ask CUDA to pin.


def device_module(original: Callable[..., ModuleType], device: Any = None) -> ModuleType:
    """A CUDA build of torch answers `torch.cuda` even with no GPU, which turns offload off."""
    return torch.cpu if device is None else original(device)


def move_modules(original: Callable[..., None], sleeper: Any, names: list[str], to: str) -> None:
    """Sleep finds nothing to move here, and would still wait for CUDA."""
    if names:
        original(sleeper, names, to)
