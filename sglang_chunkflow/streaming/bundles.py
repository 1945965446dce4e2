"""Groups a block's parameters into bundles, the unit of packing and residency."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

# cuBLAS picks kernels by address alignment up to 256 bytes, and another kernel means other bits.
ALIGNMENT = 256


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter, and where it lies within its bundle."""

    name: str
    parameter: torch.Tensor
    offset: int
    nbytes: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    def view(self, buffer: torch.Tensor, bundle_at: int) -> torch.Tensor:
        flat = buffer.narrow(0, bundle_at + self.offset, self.nbytes).view(self.dtype)
        return flat.as_strided(self.shape, self.stride)


@dataclass(frozen=True)
class Bundle:
    """Weights that always move together and stay adjacent."""

    weights: tuple[Weight, ...]
    nbytes: int

    def write(self, values: Mapping[str, torch.Tensor], raw: torch.Tensor) -> None:
        """Fill `raw` from tensors that have the weights' strides."""
        for weight in self.weights:
            value = values[weight.name].detach()
            flat = value.as_strided((_span(value),), (1,)).view(torch.uint8)
            raw.narrow(0, weight.offset, weight.nbytes).copy_(flat)


def _span(tensor: torch.Tensor) -> int:
    """Elements from the first to the last, gaps included."""
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _describe(name: str, tensor: torch.Tensor, offset: int) -> Weight:
    nbytes = _span(tensor) * tensor.element_size()
    return Weight(name, tensor, offset, nbytes, tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _extent(weights: list[Weight]) -> int:
    return max(weight.offset + weight.nbytes for weight in weights)


def bundle(parameters: Mapping[str, torch.Tensor]) -> list[Bundle]:
    """Parameters that fill one allocation were fused by the model, and keep their places in it."""
    by_storage: dict[int, list[Weight]] = {}
    for name, tensor in parameters.items():
        weight = _describe(name, tensor, int(tensor.storage_offset()) * tensor.element_size())
        by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(weight)
    groups = []
    for weights in by_storage.values():
        if sum(w.nbytes for w in weights) >= weights[0].parameter.untyped_storage().nbytes():
            groups.append(weights)
        else:  # Slices of something larger, such as a mapped checkpoint.
            groups += [[_describe(w.name, w.parameter, 0)] for w in weights]
    # Largest first, so that the many small tensors travel in one copy.
    groups.sort(key=_extent, reverse=True)
    return [Bundle(tuple(group), -(-_extent(group) // ALIGNMENT) * ALIGNMENT) for group in groups]
