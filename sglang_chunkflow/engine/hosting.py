"""Moves one list of a DiT's blocks into the host store."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from sglang.multimodal_gen.runtime.managers.memory_managers import host_memory_budget
from tqdm import tqdm

from sglang_chunkflow.device.host_memory import Draft
from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.engine import pinning, versions
from sglang_chunkflow.engine.rank import current_rank
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.streaming.binding import unbind
from sglang_chunkflow.streaming.host_store import HostBlock
from sglang_chunkflow.streaming.pool import HostPool
from sglang_chunkflow.units import GIB

_HOST_RESERVE_BYTES = GIB


def host_blocks(
    blocks: list[dict[str, torch.Tensor]],
    device: Device,
    pin_budget: Any | None,
    *,
    pack: bool,
    cacheable: Collection[str],
    is_mapped: Callable[[torch.Tensor], bool],
) -> list[HostBlock]:
    """Copy the blocks to the host and release their parameters. No budget means no pinning."""
    hosted: list[HostBlock] = []
    rank = current_rank()
    pool = rank.pool if rank else None
    pin = partial(pinning.pin, device, pin_budget, pool)
    pinning.share_budget(pool, pin_budget)
    host = partial(HostBlock, pack=pack, pin=pin, cacheable=cacheable, pool=pool, draft=Draft())
    doing = "ChunkFlow is packing" if pack else "ChunkFlow is copying"
    for parameters in tqdm(blocks, desc=doing, unit="block", mininterval=1):
        block = host(parameters, device, mapped=_left_in_files(parameters, is_mapped, pool))
        for parameter in parameters.values():
            # Tells SGLang's kernel caches not to hold on to this weight's memory.
            vars(parameter)["_sglang_layerwise_offloaded"] = True
        unbind(block.weights, device.torch_device)
        hosted.append(block)
    pinning.share_budget(pool, pin_budget)
    return hosted


def _left_in_files(
    parameters: dict[str, torch.Tensor],
    is_mapped: Callable[[torch.Tensor], bool],
    pool: HostPool | None,
) -> set[str]:
    """Nothing while a copy fits. After that, all that still lies in the checkpoint's mapping."""
    available = versions.current().available_host_bytes(pool.held_bytes() if pool else 0)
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
