"""Moves one list of a DiT's blocks into the host store."""

from collections.abc import Callable, Collection
from functools import partial

import torch
from sglang.multimodal_gen.runtime.managers.memory_managers import host_memory_budget
from tqdm import tqdm

from sglang_chunkflow.device import host_memory
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.integration.worker import Worker
from sglang_chunkflow.store.binding import unbind
from sglang_chunkflow.store.host_block import HostBlock
from sglang_chunkflow.units import GIB

_HOST_RESERVE_BYTES = GIB


def host_blocks(
    blocks: list[dict[str, torch.Tensor]],
    rank: Worker,
    *,
    may_pin: bool,
    pack: bool,
    cacheable: Collection[str],
    is_mapped: Callable[[torch.Tensor], bool],
) -> list[HostBlock]:
    """Copy the blocks to the host and release their parameters."""
    hosted: list[HostBlock] = []
    device, pool, limit, draft = rank.device, rank.pool, rank.pin_limit, host_memory.ScratchBuffer()
    if pool and may_pin:
        limit.set_pool(pool)

    def pin(buffer: torch.Tensor) -> bool:
        return may_pin and limit.pin(device, buffer)

    limit.share_rest()  # Other ranks may still be pinning an encoder.
    host = partial(HostBlock, pack=pack, pin=pin, cacheable=cacheable, pool=pool, draft=draft)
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
