"""Updates offloaded weights as SGLang updates resident ones: cast, split among ranks and fused.

SGLang's own loaders write into a copy of each weight, which then goes back to its manager. That
holds for stock's managers too, since an update of the whole pipeline includes the encoders.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from sglang.multimodal_gen.runtime.post_training import weights_updater
from torch.distributed.tensor import DTensor

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.integration import lora
from sglang_chunkflow.integration.plugin import Original
from sglang_chunkflow.integration.weight_sizes import local_part
from sglang_chunkflow.runtime.weight_editor import handle_of


class _Update(NamedTuple):
    """A new value for a parameter, or for one `part` of a fused one."""

    name: str
    value: torch.Tensor
    part: Any


def load_weights(original: Original, module: Any, weights: Iterable[tuple[str, Any]]) -> None:
    managers = getattr(module, "layerwise_offload_managers", None) or ()
    if not managers and not lora.is_wrapped(module):
        return original(module, weights)
    with lora.editing([module]):
        original(module, ())  # It puts back whatever else SGLang has moved aside.
        updates = _resolve(module, weights)
        holders = {u.name: m for m in managers for u in updates if m.has_cpu_weight(u.name)}
        _check(updates, dict(module.named_parameters()), holders)
        with lora.changing_bases(module, {update.name for update in updates}):
            _apply(updates, dict(module.named_parameters()), holders)


def _resolve(module: Any, weights: Iterable[tuple[str, Any]]) -> list[_Update]:
    """A checkpoint knows nothing of LoRA's wrappers, and SGLang would skip the weights in them."""
    names = {
        alias: name
        for name, _ in module.named_parameters()
        for alias in (name, name.replace(".base_layer.", "."))
    }
    found = weights_updater._iter_module_weight_updates(module, weights, names)
    return [_Update(names[name], value, part) for name, value, part in found]


def _check(
    updates: Sequence[_Update], parameters: Mapping[str, Any], holders: Mapping[str, Any]
) -> None:
    """A trial without data, so that one bad value changes nothing."""
    for name, value, part in updates:
        held = parameter = parameters[name]
        if value.dtype != held.dtype and not (held.is_floating_point() and held.itemsize > 1):
            raise ChunkFlowError(
                f"{name} is quantised to {held.dtype}, and a cast from {value.dtype} would not "
                "quantise its new value. Restart the server with the new checkpoint."
            )
        if name in holders and handle_of(local_part(parameter)) is None:
            held = holders[name].get_cpu_weight(name)  # Stock's placeholders have no shape.
        if isinstance(parameter, DTensor) or value.numel() <= 1:
            continue  # Their loaders need the data.
        try:
            _load(_Update(name, value.to("meta"), part), parameter, held.detach().to("meta"))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise ChunkFlowError(
                f"A value of shape {tuple(value.shape)} does not fit {name}, whose shape on this "
                f"rank is {tuple(held.shape)}. Send the weights of a model of the same size."
            ) from error


def _apply(
    updates: Sequence[_Update], parameters: Mapping[str, Any], holders: Mapping[str, Any]
) -> None:
    handles = {name: handle_of(local_part(parameters[name])) for name in holders}
    # Block by block, so that each is packed once.
    blocks = {name: handle.block for name, handle in handles.items() if handle}
    for update in sorted(updates, key=lambda update: blocks.get(update.name, -1)):
        name, parameter = update.name, parameters[update.name]
        if name not in holders:
            _load(update, parameter)
        elif handle := handles[name]:
            _load(update, parameter, weight := handle.read())
            handle.write(weight)
        else:
            _load(update, parameter, weight := holders[name].get_cpu_weight(name).clone())
            holders[name].update_cpu_weights({name: weight})


def _load(update: _Update, parameter: Any, instead: torch.Tensor | None = None) -> None:
    """Into the parameter, or into `instead`, which stands for what this rank holds of it."""
    target = parameter
    if instead is not None and isinstance(parameter, DTensor):
        target = DTensor.from_local(instead, parameter.device_mesh, parameter.placements)
    elif instead is not None:
        target = instead.as_subclass(type(parameter))
        vars(target).update(vars(parameter))  # Its loader, and how ranks split it.
    with torch.inference_mode():
        weights_updater.load_weights_into_model([update], {update.name: target})
