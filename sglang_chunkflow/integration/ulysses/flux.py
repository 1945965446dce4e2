"""FLUX has a GEMM for each of Q, K and V, so only their order changes."""

import inspect
from collections.abc import Mapping
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from sglang.multimodal_gen.runtime.distributed.sp_shard_utils import join_seqs
from sglang.multimodal_gen.runtime.models.dits import common

from sglang_chunkflow.integration.plugin import Original
from sglang_chunkflow.integration.ulysses.state import say_unsplit, v_first_state

_signature = cache(inspect.signature)
# The arguments of the attention that is running, which say how its tokens are laid out.
_call: ContextVar[Mapping[str, Any]] = ContextVar("call")


def exchanged_tokens(call: Mapping[str, Any]) -> int:
    joint = call["hidden_states"].shape[1] + call["encoder_hidden_states"].shape[1]
    return joint - call.get("num_replicated_prefix", 0)


def attend(original: Original, *args: Any, **kwargs: Any) -> Any:
    token = _call.set(_signature(original).bind(*args, **kwargs).arguments)
    try:
        return original(*args, **kwargs)
    finally:
        _call.reset(token)


def project(
    original: Original, attn: Any, image: torch.Tensor, text: torch.Tensor | None = None
) -> tuple[torch.Tensor | None, ...]:
    """Single-stream blocks have no `text`: theirs is joined to the image already."""
    state = v_first_state()
    if state is None:
        return original(attn, image, text)
    call = _call.get()

    def send(value: torch.Tensor, text_value: torch.Tensor | None) -> None:
        if text_value is not None:
            padding = (call.get("attn_mask_meta") or {}).get("local_pad", 0)
            value = join_seqs(text_value, value, padding)
        state.send_early(attn.attn, value[:, call.get("num_replicated_prefix", 0) :])

    if _is_fused(attn, has_text=text is not None):
        say_unsplit("FLUX's fused quantised projections")
        projected = original(attn, image, text)
        send(projected[2], projected[5])
        return projected
    value, text_value = attn.to_v(image)[0], None if text is None else attn.add_v_proj(text)[0]
    send(value, text_value)
    of_image = attn.to_q(image)[0], attn.to_k(image)[0], value
    if text is None:
        return *of_image, None, None, None
    return *of_image, attn.add_q_proj(text)[0], attn.add_k_proj(text)[0], text_value


def _is_fused(attn: Any, *, has_text: bool) -> bool:
    if attn.use_fused_qkv or attn.use_fused_added_qkv:
        return True
    streams = [(attn.to_q, attn.to_k, attn.to_v)]
    streams += [(attn.add_q_proj, attn.add_k_proj, attn.add_v_proj)] if has_text else []
    return any(map(common.convrot_int8_shares_input, streams))
