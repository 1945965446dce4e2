"""Which of a DiT's parameters stream, and with which block."""

import re
from collections import defaultdict
from typing import Any

import torch
from sglang.multimodal_gen.runtime.layers.layernorm import FP32LayerNorm
from torch.distributed.fsdp import FSDPModule
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from sglang_chunkflow.integration import lora, model_quirks
from sglang_chunkflow.integration.refusals import refuse
from sglang_chunkflow.integration.weight_sizes import local_part


def block_parameters(model: Any, list_name: str, count: int) -> list[dict[str, torch.Tensor]]:
    """What streams of each block. A parameter tied to anything outside it stays on the device."""
    model_quirks.check(model)
    pattern = re.compile(rf"{re.escape(list_name)}\.(\d+)\.")
    if any(map(pattern.match, getattr(model, "layer_names", ()))):
        refuse("a model whose block lists are nested")
    # FSDP gathers from buffers of its own, and swaps a block's parameters while it runs.
    if any(isinstance(layer, FSDPModule) for layer in model.modules()):
        refuse("a DiT that --use-fsdp-inference has sharded")
    owners: dict[int, set[int | None]] = defaultdict(set)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        match = pattern.match(name)
        owners[id(parameter)].add(int(match[1]) if match else None)
    # FP32LayerNorm caches its few kilobytes by address. A moving address would keep the ring
    # alive through the cache, and split SGLang's compiled norms into graphs that round differently.
    for layer in model.modules():
        if isinstance(layer, FP32LayerNorm):
            for parameter in layer.parameters():
                owners[id(parameter)].add(None)
    for parameter in (*lora.adapter_parameters(model), *model_quirks.kept_parameters(model)):
        owners[id(parameter)].add(None)
    blocks: list[dict[str, torch.Tensor]] = [{} for _ in range(count)]
    for name, parameter in model.named_parameters():
        block, *others = owners[id(parameter)]
        held = local_part(parameter)
        if block is not None and not others and held.numel():
            if is_traceable_wrapper_subclass(held):  # Its bytes lie in other tensors.
                refuse(f"weights of class {type(held).__name__}, such as {name},")
            blocks[block][name] = held
    return blocks
