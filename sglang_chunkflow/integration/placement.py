"""Adds the DiT to what SGLang offloads, leaving every other component's placement alone."""

from typing import Any

from sglang.multimodal_gen.runtime.managers.memory_managers import (
    component_residency as residency,
)
from sglang.multimodal_gen.runtime.managers.memory_managers import (
    layerwise_offload_components as components,
)
from sglang.multimodal_gen.runtime.platforms import current_platform

from sglang_chunkflow.errors import ChunkFlowError

_DITS = ("transformer", "transformer_2")


def _conflict(arguments: dict[str, Any], modes: dict[str, str]) -> str | None:
    """An explicit placement that leaves no DiT to stream."""
    stated = [residency.resolve_component_residency_mode(name, modes) for name in _DITS]
    if all(mode not in (None, residency.LAYERWISE_OFFLOAD) for mode in stated):
        return "--component-residency"
    if residency.LAYERWISE_OFFLOAD in stated:
        return None
    if arguments.get("dit_layerwise_offload") is False:
        return "--dit-layerwise-offload false"
    if arguments.get("dit_cpu_offload") and not arguments.get("dit_layerwise_offload"):
        return "--dit-cpu-offload true"
    whole = components.normalize_cpu_offload_components(arguments.get("cpu_offload_components"))
    if components.cpu_offload_component_matches(_DITS[0], whole):
        return "--cpu-offload-components"
    return None


def offload_dit(arguments: dict[str, Any]) -> None:
    modes = residency.normalize_component_residency(arguments.get("component_residency")) or {}
    if flag := _conflict(arguments, modes):
        raise ChunkFlowError(
            f"{flag} places the DiT elsewhere, so --chunkflow has nothing to stream. "
            "Leave out one of the two."
        )
    # To compile it, SGLang would hand the DiT to a stock manager first, which would then stay.
    arguments["offload_during_compile"] = False
    if current_platform.is_cpu():
        # There SGLang has no default placements to cancel. It ignores residency modes, and
        # offloads nothing if any is given.
        added: dict[str, Any] = {"dit_layerwise_offload": True, "component_residency": None}
    elif modes.keys() & {"dit", "all"}:
        return
    else:
        # `dit_layerwise_offload` would cancel the default streaming of the encoders and VAE.
        added = {"component_residency": {**modes, "dit": residency.LAYERWISE_OFFLOAD}}
    arguments.update(added)
    if "_explicit_arg_names" in arguments:
        arguments["_explicit_arg_names"] |= added.keys()
