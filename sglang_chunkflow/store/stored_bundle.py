"""A bundle's bytes in host memory or on disk, and the ways from there to tensors and back."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from sglang_chunkflow.device import packing
from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.store.backing import Backing, PrivateBacking
from sglang_chunkflow.store.bundle import Bundle


@dataclass(frozen=True, eq=False)
class StoredBundle:
    """One bundle's bytes, at `offset` in `source`. It is raw if it has no layout."""

    bundle: Bundle
    source: Backing
    offset: int = 0
    layout: packing.Layout | None = None
    cacheable: bool = False

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes if self.layout else self.bundle.nbytes

    @property
    def held(self) -> torch.Tensor:
        return self.source.view(self.offset, self.nbytes)

    def is_at(self, other: "StoredBundle") -> bool:
        if self.source.is_on_disk or other.source.is_on_disk:
            return self.source is other.source
        return self.held.data_ptr() == other.held.data_ptr()

    def raw_on_host(self) -> torch.Tensor:
        """A copy if it is packed, shared or on disk, and otherwise a view."""
        if self.layout is None:
            return self.source.read(self.offset, self.nbytes)
        raw = torch.empty(self.bundle.nbytes, dtype=torch.uint8)
        packing.unpack(self.held, self.layout, raw)
        return raw

    def unpacked(self) -> "StoredBundle":
        return standalone(self.bundle, self.raw_on_host()) if self.layout else self

    def raw_on(self, device: Device) -> torch.Tensor:
        """Always a copy."""
        if self.layout is None:
            return device.upload(self.held)
        raw = torch.empty(self.bundle.nbytes, dtype=torch.uint8, device=device.torch_device)
        device.unpack([packing.Unpacking(device.upload(self.held), 0, self.layout, raw)])
        device.current_stream().synchronize()
        return raw

    def read(self, name: str, device: Device) -> torch.Tensor:
        """A copy of one weight, on the device."""
        weight = self.bundle.weight(name)
        if self.layout is None:
            own = self.held.narrow(0, weight.offset, weight.nbytes)
            return weight.view(device.upload(own), -weight.offset)
        return weight.view(self.raw_on(device), 0)


def standalone(
    entry: Bundle, held: torch.Tensor, layout: packing.Layout | None = None
) -> StoredBundle:
    """A bundle in a buffer of its own, on the host or the device."""
    return StoredBundle(entry, PrivateBacking(held), layout=layout)


def assemble(entry: Bundle, values: Mapping[str, torch.Tensor], device: Device) -> torch.Tensor:
    """The bundle's raw bytes, on the device."""
    raw = torch.zeros(entry.nbytes, dtype=torch.uint8, device=device.torch_device)
    entry.write(values, raw)
    return raw


def encode(entry: Bundle, raw: torch.Tensor) -> StoredBundle | None:
    """Packed where `raw` lies, or `None` if that does not pay."""
    packed = packing.pack(raw, entry.weights[0].dtype)
    return standalone(entry, *packed) if packed else None
