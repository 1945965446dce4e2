"""An SGLang plugin that makes a one-GPU Wan server behave as one Ulysses rank of two.

Self-attention runs SGLang's own exchange code for two ranks, so it attends over twice the tokens
with half the heads. Only the transport is replaced: the peer's half of each tensor goes to pinned
host memory while as many bytes come back, all over the real link. The request's prompt names the
transport. What comes back is fixed noise, so outputs mean nothing but still repeat exactly.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from sglang.multimodal_gen.runtime.platforms.plugins import HookType, plugin_hook

RUNTIME = "sglang.multimodal_gen.runtime."


@cache
def _ulysses() -> Any:
    import torch
    from sglang.multimodal_gen.runtime.layers import usp
    from sglang.multimodal_gen.runtime.managers.forward_context import get_forward_context
    from wire import Wire

    wire = Wire()
    usp.get_ulysses_parallel_world_size = lambda: 2
    usp._ipc_ready_group = lambda: None
    torch.distributed.all_to_all_single = lambda output, tensor, group: wire.exchange(
        output, tensor, get_forward_context().forward_batch.prompt
    )
    return usp


def _attend(original: Callable[..., Any], layer: Any, q: Any, k: Any, v: Any, **named: Any) -> Any:
    if layer.skip_sequence_parallel:  # Cross-attention stays local.
        return original(layer, q, k, v, **named)
    usp = _ulysses()
    attended = layer.attn_impl.forward(*usp._usp_input_all_to_all_qkv(q, k, v), None)
    return usp._usp_output_all_to_all(attended, head_dim=2)


def register() -> None:
    plugin_hook(RUNTIME + "layers.attention.layer.USPAttention.forward", HookType.AROUND)(_attend)
