"""One block's weights in host memory, packed where that pays, and laid out for copying."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch

from sglang_chunkflow.device import packing
from sglang_chunkflow.device.host_memory import host_buffer
from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.planning.residency import BundleSize
from sglang_chunkflow.streaming.bundles import Bundle, bundle
from sglang_chunkflow.units import MIB

logger = logging.getLogger(__name__)

# Each packed bundle costs a kernel launch, which biases and norms would not repay.
_SMALL_BYTES, _SMALL_SHARE = MIB, 0.01


@dataclass(frozen=True)
class Stored:
    """A bundle's place in its block's buffer. It is raw if it has no layout."""

    bundle: Bundle
    offset: int
    layout: packing.Layout | None
    cacheable: bool

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes if self.layout else self.bundle.nbytes


class HostBlock:
    """A copy of the given parameters. It leaves the parameters themselves as they are.

    `cacheable` names the parameters that a full cache makes idle.
    """

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        device: Device,
        *,
        pack: bool = False,
        pin: Callable[[torch.Tensor], bool] = lambda _: False,
        cacheable: Collection[str] = (),
    ) -> None:
        self._bundles = bundle(parameters)
        self.weights = [weight for entry in self._bundles for weight in entry.weights]
        self.raw_bytes = sum(entry.nbytes for entry in self._bundles)
        self._device, self._pack, self._pin, self._cacheable = device, pack, pin, cacheable
        self._store(parameters)

    @property
    def sizes(self) -> tuple[BundleSize, ...]:
        return tuple(BundleSize(s.bundle.nbytes, s.nbytes, s.cacheable) for s in self.stored)

    def tensors(self, names: Collection[str] | None = None) -> dict[str, torch.Tensor]:
        """Raw weights are views of the store, and packed ones are copies."""
        found: dict[str, torch.Tensor] = {}
        for stored in self.stored:
            weights = [w for w in stored.bundle.weights if names is None or w.name in names]
            if weights:
                raw = self._raw(stored)
                found |= {weight.name: weight.view(raw, 0) for weight in weights}
        return found

    def update(self, values: Mapping[str, torch.Tensor]) -> None:
        """No copy may be reading the block. Its sizes change with how well the values pack."""
        with torch.inference_mode():
            tensors = self.tensors()
            for name, value in values.items():
                tensors[name].copy_(value)
        was_pinned = self.pinned
        self._store(tensors)
        if was_pinned and not self.pinned:
            logger.warning("ChunkFlow could not pin an updated block, so its copies are slow.")

    def unpack(self) -> None:
        """Hold the block raw from now on."""
        self._pack = False
        self._store(self.tensors())

    def _raw(self, stored: Stored) -> torch.Tensor:
        held = self.buffer.narrow(0, stored.offset, stored.nbytes)
        if stored.layout is None:
            return held
        raw = torch.empty(stored.bundle.nbytes, dtype=torch.uint8, device=held.device)
        packing.unpack(held, stored.layout, raw)
        return raw

    def _encode(
        self, entry: Bundle, values: Mapping[str, torch.Tensor]
    ) -> tuple[torch.Tensor, packing.Layout] | None:
        dtype = entry.weights[0].dtype
        is_small = entry.nbytes < min(_SMALL_BYTES, _SMALL_SHARE * self.raw_bytes)
        if not self._pack or is_small or dtype not in packing.FORMATS:
            return None
        raw = torch.zeros(entry.nbytes, dtype=torch.uint8, device=self._device.torch_device)
        entry.write(values, raw)
        return packing.pack(raw, dtype)

    def _store(self, values: Mapping[str, torch.Tensor]) -> None:
        with torch.inference_mode(False):
            encoded = [self._encode(entry, values) for entry in self._bundles]
            pairs = list(zip(self._bundles, encoded, strict=True))
            sizes = (len(packed[0]) if packed else entry.nbytes for entry, packed in pairs)
            *offsets, nbytes = accumulate(sizes, initial=0)
            buffer, stored = host_buffer(nbytes), []
            pinned = self._pin(buffer)  # First, so that packed bytes come back at the link's speed.
            for (entry, packed), offset in zip(pairs, offsets, strict=True):
                cacheable = all(weight.name in self._cacheable for weight in entry.weights)
                stored.append(Stored(entry, offset, packed[1] if packed else None, cacheable))
                place = buffer.narrow(0, offset, stored[-1].nbytes)
                if packed:
                    place.copy_(packed[0])
                else:
                    entry.write(values, place)
        self.buffer, self.stored, self.nbytes, self.pinned = buffer, stored, nbytes, pinned
