"""What ChunkFlow cannot promise identical bits for, refused before anything is changed."""

import os
from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Any, NoReturn

from sglang.multimodal_gen.runtime.managers.memory_managers.layerwise_offload_components import (
    is_dit_component_name,
)
from sglang.multimodal_gen.runtime.platforms import current_platform

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.settings import Settings, flag_of

# Each with the values that change nothing, and what ChunkFlow has in its place.
_STOCK_TUNING = {
    "dit_offload_prefetch_size": (
        ("0", "1"),
        "ChunkFlow fetches as far ahead as its buffers allow; use --chunkflow-resident to fetch "
        "less.",
    ),
    "dit_layerwise_resident_layers": (
        ("0",),
        "For a share of the weights use --chunkflow-resident, and for a size --chunkflow-memory.",
    ),
    "dit_layerwise_residency_policy": (
        ("leading",),
        "--chunkflow-resident spreads its share over every block.",
    ),
    "dit_layerwise_residency_lifetime": (
        ("forward", "stage"),
        "What --chunkflow-resident keeps stays between requests whenever there is room.",
    ),
}


def refuse(feature: str) -> NoReturn:
    raise ChunkFlowError(f"ChunkFlow does not support {feature} yet. Use one or the other.")


def check_arguments(arguments: Mapping[str, Any]) -> None:
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        refuse(f"{current_platform.device_name} devices")
    if current_platform.device_shares_host_memory():
        raise ChunkFlowError(
            "ChunkFlow does not support a GPU with unified memory, such as the GB10 of a DGX "
            "Spark: its host copy would hold the weights twice. Leave out --chunkflow."
        )
    if arguments.get("enable_breakable_cuda_graph"):
        refuse("--enable-breakable-cuda-graph")
    for key, (untuned, instead) in _STOCK_TUNING.items():
        if arguments.get(key) and not _is_among(arguments[key], untuned):
            raise ChunkFlowError(f"{flag_of(key)} tunes stock offload. Leave it out. {instead}")


def check_resolved(server_args: Any, settings: Settings) -> None:
    """The same for what SGLang has parsed, and for what its defaults turned on."""
    if server_args.backend == "diffusers":
        refuse("--backend diffusers")
    if server_args.disagg_role != "monolithic":
        refuse("--disagg-role")
    _check_component_tuning(server_args)
    if server_args.enable_torch_compile:
        if settings.text_cache:
            refuse("--chunkflow-text-cache on under torch.compile")
        _check_compiler(server_args.pipeline_config.dit_config)


def _check_component_tuning(server_args: Any) -> None:
    for key, (untuned, instead) in _STOCK_TUNING.items():
        key = "layerwise_" + key.split("_", 2)[2]
        values = server_args._parse_component_value_map(
            getattr(server_args, key), option=flag_of(key)
        )
        for name, value in values.items():
            if (name == "dit" or is_dit_component_name(name)) and not _is_among(value, untuned):
                raise ChunkFlowError(
                    f"{flag_of(key)} {name}={value} tunes stock offload. Leave the DiT out of "
                    f"it. {instead}"
                )


def _is_among(value: object, untuned: Collection[str]) -> bool:
    return str(value).strip().removesuffix(".0") in untuned


def _check_compiler(config: Any) -> None:
    """Streamed weights move, so the compiler must neither keep their addresses nor their values."""
    import torch._inductor.config

    mode = os.environ.get("SGLANG_TORCH_COMPILE_MODE") or config.torch_compile_mode
    options = {**config.torch_compile_inductor_config, **torch._inductor.list_mode_options(mode)}
    for name, what in (("triton.cudagraphs", "CUDA graphs"), ("freezing", "frozen weights")):
        if options.get(name, attrgetter(name)(torch._inductor.config)):
            raise ChunkFlowError(
                f"torch.compile would use {what} (mode {mode}, Inductor's {name}), which "
                "streamed weights rule out. Use the mode max-autotune-no-cudagraphs or default, "
                "with that option off."
            )
