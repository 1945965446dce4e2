"""Hands the input exchange of SGLang's `USPAttention` to our exchanger, on each of its paths."""

from typing import Any

import torch
from sglang.multimodal_gen.runtime.platforms import AttentionBackendEnum

from sglang_chunkflow.integration import versions
from sglang_chunkflow.integration.plugin import Original
from sglang_chunkflow.integration.ulysses.state import exchange_state

# Others may write to Q, K or V, as SageAttention3 does when it subtracts K's mean.
_ONLY_READ = {
    AttentionBackendEnum.FA,
    AttentionBackendEnum.FA2,
    AttentionBackendEnum.TORCH_SDPA,
    AttentionBackendEnum.TORCH_CUDNN_SDPA,
    AttentionBackendEnum.DYNAMIC_CUDNN_SDPA,
}


def attend(original: Original, layer: Any, *args: Any, **kwargs: Any) -> Any:
    state = exchange_state()
    if state is None:
        return original(layer, *args, **kwargs)
    with state.attending(layer):
        if state.layer is not None:
            versions.current().check_exchange()
        return original(layer, *args, **kwargs)


def pipeline(original: Original, *args: Any, **kwargs: Any) -> Any:
    """SGLang's head-group pipeline has its own transport. `None` declines it."""
    state = exchange_state()
    if state is not None and (state.replaces_inputs or state.transport.groups):
        return None
    return original(*args, **kwargs)


def exchange_inputs(original: Original, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Any:
    state = exchange_state()
    if state is None or state.layer is None:
        return original(q, k, v)
    tensors = state.exchange(q, k, v, state.even(q))
    # These are V-Major's caches. A request may choose its own backend, so ask at each call.
    if state.settings.is_lossy and state.layer.backend not in _ONLY_READ:
        return tuple(tensor.clone() for tensor in tensors)
    return tuple(tensors)


def exchange_stacked_inputs(
    original: Original, x: torch.Tensor, seq_lens: list[int], head_dim: int = 1
) -> torch.Tensor:
    """Where ranks hold different numbers of tokens, Q, K and V come stacked along the batch."""
    state = exchange_state()
    if state is None or state.layer is None:
        return original(x, seq_lens, head_dim)
    query, key, value = x.chunk(3)
    # Stacking copies them, which keeps V-Major's caches from any backend.
    return torch.cat(state.exchange(query, key, value, seq_lens))
