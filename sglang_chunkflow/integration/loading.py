"""Which of a DiT's parameters stream, and their move into the host store."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from sglang.multimodal_gen.runtime.layers.layernorm import FP32LayerNorm
from sglang.multimodal_gen.runtime.managers.memory_managers import host_memory_budget
from torch.distributed.fsdp import FSDPModule
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from tqdm import tqdm

from sglang_chunkflow.device import host_memory
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.integration import lora, model_quirks
from sglang_chunkflow.integration.refusals import refuse
from sglang_chunkflow.integration.weight_sizes import local_part
from sglang_chunkflow.integration.worker import Worker
from sglang_chunkflow.store.binding import unbind
from sglang_chunkflow.store.host_block import HostBlock
from sglang_chunkflow.units import GIB

_HOST_RESERVE_BYTES = GIB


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


def host_blocks(
    blocks: list[dict[str, torch.Tensor]],
    worker: Worker,
    *,
    may_pin: bool,
    pack: bool,
    cacheable: Collection[str],
    is_mapped: Callable[[torch.Tensor], bool],
) -> list[HostBlock]:
    """Copy the blocks to the host and release their parameters."""
    hosted: list[HostBlock] = []
    device, pool, limit = worker.device, worker.pool, worker.pin_limit
    if pool and may_pin:
        limit.set_pool(pool)

    def pin(buffer: torch.Tensor) -> bool:
        return may_pin and limit.pin(device, buffer)

    limit.share_rest()  # Other ranks may still be pinning an encoder.
    scratch = host_memory.ScratchBuffer()
    host = partial(HostBlock, pack=pack, pin=pin, cacheable=cacheable, pool=pool, scratch=scratch)
    doing = "ChunkFlow is packing" if pack else "ChunkFlow is copying"
    for parameters in tqdm(blocks, desc=doing, unit="block", mininterval=1):
        block = host(parameters, device, mapped=_left_in_files(parameters, is_mapped))
        for parameter in parameters.values():
            # Tells SGLang's kernel caches not to hold on to this weight's memory.
            vars(parameter)["_sglang_layerwise_offloaded"] = True
        unbind(block.weights, device.torch_device)
        host_memory.trim_heap()
        hosted.append(block)
    return hosted


def _left_in_files(
    parameters: dict[str, torch.Tensor], is_mapped: Callable[[torch.Tensor], bool]
) -> set[str]:
    """Nothing while a copy fits. After that, all that still lies in the checkpoint's mapping."""
    available = host_memory.available_bytes()
    nbytes = sum(parameter.nbytes for parameter in parameters.values())
    if nbytes + host_memory_budget.HOST_COPY_RESERVE_BYTES <= available:
        return set()
    mapped = {name for name, parameter in parameters.items() if is_mapped(parameter)}
    if nbytes - sum(parameters[name].nbytes for name in mapped) + _HOST_RESERVE_BYTES > available:
        raise ChunkFlowError(
            "Host memory ran short while ChunkFlow copied the weights that SGLang has fused or "
            "converted, which cannot be read from the checkpoint's files. Free some, or raise "
            "the container's limit."
        )
    return mapped
