"""The benchmark's stand-ins for SGLang's CuTe DSL kernels, run by Triton's interpreter."""

import os
import sys

import pytest
import torch
import torch.nn.functional as F
from ranks import on_ranks
from servers import BENCH

BATCH, TOKENS, WIDTH, HEAD = 2, 6, 768, 128
SHAPES = [
    (1,),
    (WIDTH,),
    (BATCH, WIDTH),
    (BATCH, 1, WIDTH),
    (1, TOKENS, WIDTH),
    (BATCH, 3, 1, WIDTH),
]


def for_each_token(tensor):
    if tensor.ndim == 4:
        return tensor.expand(-1, -1, TOKENS // 3, -1).flatten(1, 2)
    return tensor[:, None] if tensor.ndim == 2 else tensor


def norms():
    from norm import scale_residual_norm_cutedsl as ours

    (x, residual), (weight, bias) = torch.randn(2, BATCH, TOKENS, WIDTH), torch.randn(2, WIDTH)
    for shape in SHAPES:
        given = torch.randn(3, *shape)
        gate, scale, shift = map(for_each_token, given)
        normed, total = ours.fused_scale_residual_norm_scale_shift(
            residual, x, given[0], weight, bias, *given[1:], "layer"
        )
        yield total, residual + x * gate
        yield normed, F.layer_norm(total, (WIDTH,), weight, bias) * (1 + scale) + shift
        normed = ours.fused_norm_scale_shift(x, None, None, *given[1:], "rms")
        yield normed, F.rms_norm(x, (WIDTH,), None, 1e-5) * (1 + scale) + shift


def rotation():
    from rope import rmsnorm_interleaved_rope_cutedsl as ours

    keys = torch.randn(BATCH * TOKENS, 3 * WIDTH)[:, WIDTH : 2 * WIDTH]
    weight, table = torch.randn(WIDTH), torch.randn(TOKENS, HEAD)
    pairs = F.rms_norm(keys, (WIDTH,), weight, 1e-6).view(BATCH, TOKENS, -1, HEAD // 2, 2)
    turned = torch.view_as_complex(pairs) * torch.complex(*table[:, None].chunk(2, dim=-1))
    ours.fused_rmsnorm_interleaved_rope_(keys, weight, table, 1e-6, HEAD)
    yield keys, torch.view_as_real(turned).view(keys.shape)


def interpret(rank, size, pairs):
    """In a process of its own: the operators take SGLang's names, and Triton reads this once."""
    os.environ["TRITON_INTERPRET"] = "1"
    sys.path.append(str(BENCH / "stand_ins"))
    torch.manual_seed(0)
    return list(pairs())


@pytest.mark.parametrize("pairs", [norms, rotation])
def test_results_are_plain_torchs(pairs):
    (found,) = on_ranks(1, interpret, pairs)
    assert found
    for ours, expected in found:
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
