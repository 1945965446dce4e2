"""Stands in for SGLang's module of this name, with one Triton launch for each CuTe DSL norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _modulation(
    pointer, row, rows_each, count, column, inside, D: tl.constexpr, SCALAR: tl.constexpr
):
    if SCALAR:
        return tl.load(pointer + 0 * column).to(tl.float32)
    else:
        return tl.load(pointer + row // rows_each % count * D + column, inside, 0).to(tl.float32)


@triton.jit(do_not_specialize=["g_each", "g_count", "s_each", "s_count", "h_each", "h_count"])
def fused_norm(
    y,
    total,
    residual,
    x,
    gate,
    weight,
    bias,
    scale,
    shift,
    g_each,
    g_count,
    s_each,
    s_count,
    h_each,
    h_count,
    eps,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    LAYER: tl.constexpr,
    G1: tl.constexpr,
    S1: tl.constexpr,
    H1: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < D
    at = row * D + column
    v = tl.load(x + at, inside, 0).to(tl.float32)
    if gate is not None:
        v *= _modulation(gate, row, g_each, g_count, column, inside, D, G1)
    if residual is not None:
        rounded = (v + tl.load(residual + at, inside, 0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + at, rounded, inside)
        v = rounded.to(tl.float32)
    if LAYER:
        v = tl.where(inside, v - tl.sum(v, 0) / D, 0.0)
    v *= tl.rsqrt(tl.sum(v * v, 0) / D + eps)
    if weight is not None:
        v *= tl.load(weight + column, inside, 0).to(tl.float32)
    if bias is not None:
        v += tl.load(bias + column, inside, 0).to(tl.float32)
    v *= 1 + _modulation(scale, row, s_each, s_count, column, inside, D, S1)
    v += _modulation(shift, row, h_each, h_count, column, inside, D, H1)
    tl.store(y + at, v.to(y.dtype.element_ty), inside)


def _sharing(t: Tensor | None, B: int, S: int, D: int) -> tuple[int, int]:
    """How many tokens share one row of a gate, scale or shift, and how many rows it has."""
    if t is None or t.numel() in (1, D):
        return 1, 1
    assert t.shape[-1] == D and t.is_contiguous() and t.shape[0] in (1, B), t.shape
    return S // (t.shape[1] if t.ndim > 2 else 1), t.numel() // D


def _launch(
    total: Tensor | None,
    residual: Tensor | None,
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    norm_type: str,
    eps: float,
) -> Tensor:
    B, S, D = x.shape
    assert all(t is None or t.shape == (D,) for t in (weight, bias))
    y, modulations = torch.empty_like(x), (gate, scale, shift)
    rows = [n for t in modulations for n in _sharing(t, B, S, D)]
    scalars = [t is not None and t.numel() == 1 for t in modulations]
    fused_norm[(B * S,)](
        y,
        total,
        residual,
        x,
        gate,
        weight,
        bias,
        scale,
        shift,
        *rows,
        eps,
        D,
        triton.next_power_of_2(D),
        norm_type == "layer",
        *scalars,
        num_warps=8,
    )
    return y


@torch.library.custom_op("sglang::fused_norm_scale_shift", mutates_args=())
def fused_norm_scale_shift(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    norm_type: str,
    eps: float = 1e-5,
) -> Tensor:
    return _launch(None, None, x, None, weight, bias, scale, shift, norm_type, eps)


@torch.library.custom_op("sglang::fused_scale_residual_norm_scale_shift", mutates_args=())
def fused_scale_residual_norm_scale_shift(
    residual: Tensor,
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    norm_type: str,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    assert residual.shape == x.shape
    total = torch.empty_like(x)
    return _launch(total, residual, x, gate, weight, bias, scale, shift, norm_type, eps), total


fused_norm_scale_shift.register_fake(lambda x, *_: x.new_empty(x.shape))
fused_scale_residual_norm_scale_shift.register_fake(
    lambda r, x, *_: (x.new_empty(x.shape), x.new_empty(x.shape))
)
