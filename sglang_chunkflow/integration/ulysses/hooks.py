"""Hands the input exchange of SGLang's `USPAttention` to the session, on each of its paths."""

from typing import Any

import torch
from sglang.multimodal_gen.runtime.platforms import AttentionBackendEnum

from sglang_chunkflow.integration import versions
from sglang_chunkflow.integration.plugin import Original
from sglang_chunkflow.integration.ulysses.state import current_session

# Others may write to Q, K or V, as SageAttention3 does when it subtracts K's mean.
_ONLY_READ = {
    AttentionBackendEnum.FA,
    AttentionBackendEnum.FA2,
    AttentionBackendEnum.TORCH_SDPA,
    AttentionBackendEnum.TORCH_CUDNN_SDPA,
    AttentionBackendEnum.DYNAMIC_CUDNN_SDPA,
}


def attend(original: Original, layer: Any, *args: Any, **kwargs: Any) -> Any:
    session = current_session()
    if session is None:
        return original(layer, *args, **kwargs)
    with session.attending(layer):
        if session.layer is not None:
            versions.current().check_exchange()
        return original(layer, *args, **kwargs)


def pipeline(original: Original, *args: Any, **kwargs: Any) -> Any:
    """SGLang's head-group pipeline has its own transport. `None` declines it."""
    session = current_session()
    if session is not None and (session.replaces_inputs or session.transport.groups):
        return None
    return original(*args, **kwargs)


def exchange_inputs(original: Original, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Any:
    session = current_session()
    if session is None or session.layer is None:
        return original(q, k, v)
    tensors = session.exchange(q, k, v, session.even(q))
    # These are V-Major's caches. A request may choose its own backend, so ask at each call.
    if session.settings.is_lossy and session.layer.backend not in _ONLY_READ:
        return tuple(tensor.clone() for tensor in tensors)
    return tuple(tensors)


def exchange_stacked_inputs(
    original: Original, x: torch.Tensor, seq_lens: list[int], head_dim: int = 1
) -> torch.Tensor:
    """Where ranks hold different numbers of tokens, Q, K and V come stacked along the batch."""
    session = current_session()
    if session is None or session.layer is None:
        return original(x, seq_lens, head_dim)
    query, key, value = x.chunk(3)
    # Stacking copies them, which keeps V-Major's caches from any backend.
    return torch.cat(session.exchange(query, key, value, seq_lens))
