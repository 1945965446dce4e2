"""Moves one list of a DiT's blocks into the host store."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from sglang.multimodal_gen.runtime.layers.layernorm import FP32LayerNorm
from sglang.multimodal_gen.runtime.managers.memory_managers import host_memory_budget
from torch.distributed.tensor import DTensor
from tqdm import tqdm

from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.engine.refusals import refuse
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.streaming.binding import unbind
from sglang_chunkflow.streaming.host_store import HostBlock
from sglang_chunkflow.units import GIB, format_size

logger = logging.getLogger(__name__)

_HOST_RESERVE_BYTES = GIB


def block_parameters(model: Any, list_name: str, count: int) -> list[dict[str, torch.Tensor]]:
    """What streams of each block. A parameter tied to anything outside it stays on the device."""
    pattern = re.compile(rf"{re.escape(list_name)}\.(\d+)\.")
    if any(map(pattern.match, model.layer_names)):
        refuse("a model whose block lists are nested")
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
    blocks: list[dict[str, torch.Tensor]] = [{} for _ in range(count)]
    for name, parameter in model.named_parameters():
        block, *others = owners[id(parameter)]
        if block is not None and not others and parameter.numel():
            if isinstance(parameter, DTensor):
                refuse("FSDP-sharded weights")
            blocks[block][name] = parameter
    return blocks


def host_blocks(
    blocks: list[dict[str, torch.Tensor]],
    device: Device,
    pin_budget: Any | None,
    *,
    pack: bool,
    cacheable: Collection[str],
) -> list[HostBlock]:
    """Copy the blocks to the host and release their parameters. No budget means no pinning."""
    hosted: list[HostBlock] = []
    pin = partial(_pin, device, pin_budget)
    doing = "ChunkFlow is packing" if pack else "ChunkFlow is copying"
    for parameters in tqdm(blocks, desc=doing, unit="block", mininterval=1):
        _check_host_room(sum(parameter.nbytes for parameter in parameters.values()))
        block = HostBlock(parameters, device, pack=pack, pin=pin, cacheable=cacheable)
        for parameter in parameters.values():
            # Tells SGLang's kernel caches not to hold on to this weight's memory.
            vars(parameter)["_sglang_layerwise_offloaded"] = True
        unbind(block.weights, device.torch_device)
        hosted.append(block)
    pageable = sum(block.nbytes for block in hosted if not block.pinned)
    if pageable and device.torch_device.type != "cpu":
        logger.warning(
            "ChunkFlow: %s of weights are not pinned, so their copies are slow and cannot overlap "
            "compute. Check --pin-cpu-memory, `ulimit -l` and the host's free memory.",
            format_size(pageable),
        )
    return hosted


def _pin(device: Device, budget: Any | None, buffer: torch.Tensor) -> bool:
    if budget is None or buffer.nbytes > budget.spendable_bytes or not device.pin(buffer):
        return False
    budget.request(component_name="ChunkFlow", weight_bytes=buffer.nbytes)
    budget.track_storage(buffer.untyped_storage())
    return True


def _check_host_room(nbytes: int) -> None:
    # SGLang's own test counts a container's cached files as used, and the checkpoint is among them.
    if nbytes + _HOST_RESERVE_BYTES > host_memory_budget.shared_pool_available_bytes():
        raise ChunkFlowError(
            "Host memory ran short while ChunkFlow copied the DiT into it. Free some, or use "
            "--dit-layerwise-offload true, which can stream from the checkpoint files."
        )
