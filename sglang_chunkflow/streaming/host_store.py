"""One block's weights in host memory, laid out for copying."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from sglang_chunkflow.device.host_memory import host_buffer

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

    offset: int
    nbytes: int
    weights: tuple[Weight, ...]


def _span(tensor: torch.Tensor) -> int:
    """Elements from the first to the last, gaps included."""
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _describe(name: str, tensor: torch.Tensor, offset: int) -> Weight:
    nbytes = _span(tensor) * tensor.element_size()
    return Weight(name, tensor, offset, nbytes, tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _extent(weights: list[Weight]) -> int:
    return max(weight.offset + weight.nbytes for weight in weights)


def _group(parameters: Mapping[str, torch.Tensor]) -> list[list[Weight]]:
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
    return sorted(groups, key=_extent, reverse=True)


class HostBlock:
    """A copy of the given parameters. It leaves the parameters themselves as they are."""

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self.bundles: list[Bundle] = []
        self.nbytes = 0
        for weights in _group(parameters):
            size = -(-_extent(weights) // ALIGNMENT) * ALIGNMENT
            self.bundles.append(Bundle(self.nbytes, size, tuple(weights)))
            self.nbytes += size
        self.weights = [weight for bundle in self.bundles for weight in bundle.weights]
        self.buffer = host_buffer(self.nbytes)
        self.pinned = False
        for bundle in self.bundles:
            for weight in bundle.weights:
                source = weight.parameter.detach()
                raw = source.as_strided((_span(source),), (1,)).view(torch.uint8)
                self.buffer.narrow(0, bundle.offset + weight.offset, weight.nbytes).copy_(raw)

    def tensors(self) -> dict[str, torch.Tensor]:
        return {
            weight.name: weight.view(self.buffer, bundle.offset)
            for bundle in self.bundles
            for weight in bundle.weights
        }
