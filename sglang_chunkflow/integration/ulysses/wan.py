"""Wan projects Q, K and V in one GEMM, or in three once LoRA or quantisation has parted them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from sglang_chunkflow.integration import versions
from sglang_chunkflow.integration.plugin import Original
from sglang_chunkflow.integration.ulysses.state import v_first_state


def exchanged_tokens(call: Mapping[str, Any]) -> int:
    return call["hidden_states"].shape[-2]


def project(original: Original, block: Any, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    state = v_first_state()
    if state is None:
        return original(block, x)
    send = partial(state.send_early, block.attn1)
    fused = block._fused_qkv(x.device) if versions.current().may_fuse_qkv() else None
    if fused is None:
        send(value := block.to_v(x)[0])
        return block.to_q(x)[0], block.to_k(x)[0], value
    weight, bias = fused
    width = len(bias) // 3
    pair, value = state.splitter.project(x, weight, bias, (2 * width, width), send)
    return *pair.chunk(2, dim=-1), value
