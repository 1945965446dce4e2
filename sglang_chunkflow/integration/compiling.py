"""Has `torch.compile` trace the graphs of stock offload, and lets the gate act inside them.

A pause in the traced code would split a graph, and other graphs fuse and round differently. So
tracing passes through our hooks, and the pause wraps the operator that the finished graph calls.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from sglang.multimodal_gen.runtime.distributed import parallel_state

from sglang_chunkflow.integration import collectives
from sglang_chunkflow.integration.block_hooks import hooks_of
from sglang_chunkflow.integration.plugin import Original
from sglang_chunkflow.store.binding import without_shapes

# What tracing makes of `torch.distributed`'s calls. Each takes its group last.
_OPERATORS = (
    "all_to_all_single",
    "all_gather_into_tensor",
    "all_reduce",
    "all_reduce_",
    "broadcast",
    "broadcast_",
)


def is_on(server_args: Any) -> bool:
    return bool(getattr(server_args, "enable_torch_compile", False))


def mount_fusions(original: Original, models: list[Any], *args: Any, **kwargs: Any) -> None:
    """SGLang leaves out the fused kernels whose weights have no shape, as stock's have none.

    They round differently, and its fused GELU also splits a block's graph in three.
    """
    streamed = (h.model for h in map(hooks_of, models) if h and not h.editor.is_loaded)
    with without_shapes([w for model in streamed for b in model.blocks for w in b.weights]):
        original(models, *args, **kwargs)


@cache
def gate_graphs(device_type: str) -> torch.library.Library:
    """It lasts as long as the result, which the cache holds."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    for name in _OPERATORS:
        gated = torch.compiler.disable(partial(_gated, _own_kernel(name)))
        library.impl(name, gated, device_type.upper())
    # Dynamo would otherwise trace the gate itself wherever it has given up on a hook's frame.
    collectives.paused = torch.compiler.disable(collectives.paused)
    return library


def _own_kernel(name: str) -> Callable[..., torch.Tensor]:
    """torch's kernel serves every device, so a dispatch that names none passes ours by.

    `torch.library.get_kernel` would call it with the GIL held. That deadlocks with gloo's
    threads, which take the GIL to free a tensor while they hold the lock of their queue.
    """
    operator = getattr(torch.ops._c10d_functional, name).default
    return partial(operator.redispatch, torch.DispatchKeySet(torch.DispatchKey.Undefined))


def _gated(kernel: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
    if _is_ring(args[-1]):  # It overlaps its transfers with attention, as in eager mode.
        return kernel(*args)
    return collectives.paused(_run_and_wait, kernel, *args)


def _run_and_wait(kernel: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
    """The gate opens in stream order, so the stream must wait for the transfer first."""
    return torch.ops._c10d_functional.wait_tensor(kernel(*args))


def _is_ring(group: Any) -> bool:
    ring = getattr(parallel_state._SP, "ring_group", None)
    return ring is not None and getattr(group, "group_name", group) == ring.group_name
