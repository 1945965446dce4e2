"""Pauses copies around SGLang's collectives. `targets.COLLECTIVES` lists them."""

from typing import Any

from sglang.multimodal_gen.runtime.distributed.device_communicators.ipc_a2a import IPC_A2A

from sglang_chunkflow.engine.plugin import Original
from sglang_chunkflow.engine.rank import current_rank


def exchange(original: Original, *args: Any, **kwargs: Any) -> Any:
    rank = current_rank()
    if rank is None:
        return original(*args, **kwargs)
    with rank.collective():
        return original(*args, **kwargs)


def ipc_exchange(original: Original, *args: Any, **kwargs: Any) -> Any:
    # SGLang tries these first and most hosts decline, which must not count as a pause. The one
    # call that sets the transport up synchronises the device, so it is best left outside too.
    if not IPC_A2A.inited:
        return original(*args, **kwargs)
    return exchange(original, *args, **kwargs)


def group_collective(original: Original, group: Any, *args: Any, **kwargs: Any) -> Any:
    if group.world_size == 1:
        return original(group, *args, **kwargs)
    return exchange(original, group, *args, **kwargs)
