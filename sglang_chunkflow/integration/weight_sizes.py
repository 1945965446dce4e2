"""How large a DiT's weights are, whoever manages them."""

from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from sglang.multimodal_gen.runtime.managers.memory_managers.layerwise_offload_components import (
    is_dit_component_name,
)
from torch.distributed.tensor import DTensor

from sglang_chunkflow.stats import BlockList

# Measured before offload replaces the parameters: DiT -> list name -> bytes of each block.
_block_bytes: WeakKeyDictionary[torch.nn.Module, dict[str, list[int]]] = WeakKeyDictionary()


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """What this rank holds. For a DTensor it is the very object that its operators read."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _total(tensors: Iterable[torch.Tensor]) -> int:
    return sum(local_part(tensor).nbytes for tensor in tensors)


def remember_dit(model: Any) -> None:
    modules = dict(model.named_modules())
    _block_bytes[model] = {
        name: [_total(block.parameters()) for block in modules[name]]
        for name in model.layer_names
        if isinstance(modules.get(name), torch.nn.ModuleList | torch.nn.Sequential)
        and len(modules[name])
    }


def is_dit(model: torch.nn.Module) -> bool:
    return model in _block_bytes


def dits(modules: Mapping[str, Any]) -> dict[str, torch.nn.Module]:
    return {
        name: module
        for name, module in modules.items()
        if is_dit_component_name(name) and isinstance(module, torch.nn.Module)
    }


def block_lists(name: str, model: torch.nn.Module) -> list[BlockList]:
    sizes = _block_bytes.get(model, {}).values()
    return [BlockList(name, len(blocks), sum(blocks)) for blocks in sizes]


def bytes_outside(model: torch.nn.Module, managed: Collection[str]) -> int:
    """Buffers, and the parameters that `managed` does not name."""
    parameters = (tensor for name, tensor in model.named_parameters() if name not in managed)
    return _total(chain(parameters, model.buffers()))


def stock_fixed_bytes(model: Any) -> int:
    """What stays on the device outside the blocks, which is everything without offload."""
    managers = getattr(model, "layerwise_offload_managers", ())
    names = [name for name, _ in model.named_parameters()]
    managed = {n for n in names if any(m._match_layer_idx(n) is not None for m in managers)}
    return bytes_outside(model, managed)


def stock_loaded_bytes(model: Any) -> int:
    return sum(
        _block_bytes[model][manager.layers_attr_str][block]
        for manager in getattr(model, "layerwise_offload_managers", ())
        for block in manager._gpu_layers
    )
