"""Stands in for SGLang's module of this name: Q's or K's norm and RoPE in one Triton launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["positions"])
def norm_rope(
    x,
    weight,
    table,
    stride,
    positions,
    eps,
    H: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < H
    v = tl.load(x + row * stride + column, inside, 0).to(tl.float32)
    v *= tl.rsqrt(tl.sum(v * v, 0) / H + eps) * tl.load(weight + column, inside, 0).to(tl.float32)
    even, odd = tl.split(tl.reshape(v.to(x.dtype.element_ty).to(tl.float32), (BLOCK // 2, 2)))
    angles = table + row % positions * HEAD + tl.arange(0, BLOCK // 2) % (HEAD // 2)
    cos, sin = tl.load(angles), tl.load(angles + HEAD // 2)
    turned = tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), (BLOCK,))
    tl.store(x + row * stride + column, turned.to(x.dtype.element_ty), inside)


def can_use_fused_rmsnorm_interleaved_rope(
    x: Tensor, weight: Tensor, table: Tensor, head_dim: int
) -> bool:
    is_dense = x.stride(-1) == 1 and weight.is_contiguous() and table.is_contiguous()
    fits = weight.shape == x.shape[1:] and table.shape[1:] == (head_dim,)
    return x.is_cuda and table.dtype == torch.float32 and is_dense and fits


def fused_rmsnorm_interleaved_rope_(
    x: Tensor, weight: Tensor, table: Tensor, eps: float, head_dim: int
) -> Tensor:
    M, H = x.shape
    norm_rope[(M,)](
        x,
        weight,
        table,
        x.stride(0),
        len(table),
        eps,
        H,
        head_dim,
        triton.next_power_of_2(H),
        num_warps=8,
    )
    return x


def rmsnorm_interleaved_rope_block_cols(H: int) -> int:
    return 1  # No block is this narrow, so SGLang takes the in-place form.


fused_rmsnorm_interleaved_rope_into_blocks = None
