"""Pointing parameters at device bytes, or at placeholders while the bytes are elsewhere."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch

from sglang_chunkflow.store.bundle import Weight

_WIDEST_ELEMENT_BYTES = 16


@cache
def _poison(device: torch.device) -> torch.Tensor:
    """All bits set is NaN in the floating types, so a stray read of a placeholder shows."""
    with torch.inference_mode(False):
        return torch.full((_WIDEST_ELEMENT_BYTES,), 0xFF, dtype=torch.uint8, device=device)


@cache
def _placeholder(device: torch.device, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    # The true shape matters: a model that checks it before fusing kernels would otherwise take
    # its unfused path, which rounds differently.
    return _poison(device).view(dtype).as_strided(shape, [0] * len(shape))


def is_placeholder(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 1 and not any(tensor.stride())


def bind(weights: Sequence[Weight], tensors: Iterable[torch.Tensor]) -> None:
    """Pass `tensors` lazily: views made in inference mode could not become parameters."""
    with torch.inference_mode(False), torch.no_grad():
        for weight, tensor in zip(weights, tensors, strict=True):
            weight.parameter.data = tensor


def unbind(weights: Sequence[Weight], device: torch.device) -> None:
    bind(weights, (_placeholder(device, weight.dtype, weight.shape) for weight in weights))


@contextmanager
def without_shapes(weights: Sequence[Weight]) -> Iterator[None]:
    """Meanwhile they have one element each, like stock offload's placeholders."""
    with torch.inference_mode(False):
        held = [weight.parameter.data for weight in weights]
    bind(weights, (_placeholder(tensor.device, tensor.dtype, (1,)) for tensor in held))
    try:
        yield
    finally:
        bind(weights, held)
