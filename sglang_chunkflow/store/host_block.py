"""One block's weights in host memory, packed where that pays, and laid out for copying."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch

from sglang_chunkflow.device import packing
from sglang_chunkflow.device.host_memory import ScratchBuffer, host_buffer
from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.planning.residency import BundleSize
from sglang_chunkflow.store.allocators import Pin, allocator_for
from sglang_chunkflow.store.backing import MappedBacking, PrivateBacking
from sglang_chunkflow.store.block_layout import BlockLayout, Content, overwrite, size_of
from sglang_chunkflow.store.bundle import Bundle, bundle
from sglang_chunkflow.store.shared_pool import HostPool
from sglang_chunkflow.store.stored_bundle import StoredBundle, assemble, encode, standalone
from sglang_chunkflow.units import MIB

# Each packed bundle costs a kernel launch, which biases and norms would not repay.
_SMALL_BYTES, _SMALL_SHARE = MIB, 0.01
# Beside a packed bundle, raw ones cost a copy on the device, as in a block that is mostly FP8.
_LEAST_SAVING = 0.05

# A weight's new value, or an earlier one that `snapshot` set aside.
Value = torch.Tensor | StoredBundle


class HostBlock:
    """One block's weights on the host: a copy of the given parameters, which it leaves alone.

    `cacheable` names the parameters that a full cache makes idle. Those in `mapped` lie in a
    file's mapping, and are read from there until they are updated. With a `pool`, other ranks may
    hold the same buffer, so an update moves to another, by way of the `scratch` buffer.
    """

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        device: Device,
        *,
        pack: bool = False,
        pin: Pin = lambda _: False,
        cacheable: Collection[str] = (),
        mapped: Collection[str] = (),
        pool: HostPool | None = None,
        scratch: ScratchBuffer | None = None,
    ) -> None:
        self._allocator = allocator_for(pool, pin)
        self._digest = ""
        self._bundles = bundle(parameters)
        self.weights = [weight for entry in self._bundles for weight in entry.weights]
        self.raw_bytes = sum(entry.nbytes for entry in self._bundles)
        self._device, self._pack, self._cacheable = device, pack, cacheable
        self._index = {w.name: i for i, entry in enumerate(self._bundles) for w in entry.weights}
        with torch.inference_mode(False):
            contents: list[Content] = [
                StoredBundle(entry, MappedBacking(entry.own_bytes()))
                if entry.lies_in(mapped)
                else self._encode(entry, parameters)
                for entry in self._bundles
            ]
            packed = [c for c in contents if isinstance(c, StoredBundle) and c.layout]
            if sum(s.bundle.nbytes - s.nbytes for s in packed) < _LEAST_SAVING * self.raw_bytes:
                contents = [parameters if c in packed else c for c in contents]
                self._pack = False
            self._move(contents, scratch=scratch)

    @property
    def sizes(self) -> tuple[BundleSize, ...]:
        return tuple(BundleSize(s.bundle.nbytes, s.nbytes, s.cacheable) for s in self.stored)

    @property
    def mapped_bytes(self) -> int:
        return sum(stored.nbytes for stored in self.stored if stored.source.is_mapped)

    @property
    def buffer(self) -> torch.Tensor:
        """It holds all that is not mapped, in its first `nbytes`."""
        return self._backing.buffer

    @property
    def pinned(self) -> bool:
        return self._backing.is_pinned

    @property
    def is_shared(self) -> bool:
        return self._backing.is_shared

    @property
    def digest(self) -> str:
        """Equal on two ranks only if any range of the buffer is the same on both."""
        self._digest = self._digest or self._backing.digest()
        return self._digest

    def tensors(self, names: Collection[str] | None = None) -> dict[str, torch.Tensor]:
        """Raw weights are views of the store, and packed or shared ones are copies."""
        found: dict[str, torch.Tensor] = {}
        for stored in self.stored:
            weights = [w for w in stored.bundle.weights if names is None or w.name in names]
            if weights:
                raw = stored.raw_on_host()
                found |= {weight.name: weight.view(raw, 0) for weight in weights}
        return found

    def holder(self, name: str) -> StoredBundle:
        return self.stored[self._index[name]]

    def snapshot(self, name: str) -> StoredBundle:
        """One weight as it is now, in no more memory than it takes here."""
        stored = self.holder(name)
        if kept := stored.source.keep():
            return replace(stored, source=kept)
        if len(stored.bundle.weights) > 1:
            alone = stored.bundle.only(name)
            raw = assemble(alone, {name: stored.read(name, self._device)}, self._device)
            stored = (stored.layout and encode(alone, raw)) or standalone(alone, raw)
        # On the heap, it would keep the merge's temporaries around it from being given back.
        copy = host_buffer(stored.nbytes).copy_(stored.held)
        return replace(stored, source=PrivateBacking(copy), offset=0)

    def update(self, values: Mapping[str, Value], scratch: ScratchBuffer | None = None) -> None:
        """No copy may be reading the block. Its sizes change with how well the values pack."""
        with torch.inference_mode(False):
            touched = sorted({self._index[name] for name in values})
            # All that can run out of device memory comes before the first write.
            new = {index: self._updated(index, values) for index in touched}
            if all(self._fits_in_place(index, content) for index, content in new.items()):
                self._digest = ""
                for index, content in new.items():
                    self.stored[index] = overwrite(self.stored[index], content)
            else:
                contents = [new.get(index, stored) for index, stored in enumerate(self.stored)]
                self._move(contents, new.keys(), scratch)

    def unpack(self) -> None:
        """Hold the block raw from now on."""
        self._pack = False
        with torch.inference_mode(False):
            self._move([stored.unpacked() for stored in self.stored])

    def _may_pack(self, entry: Bundle) -> bool:
        is_small = entry.nbytes < min(_SMALL_BYTES, _SMALL_SHARE * self.raw_bytes)
        return self._pack and not is_small and entry.weights[0].dtype in packing.FORMATS

    def _encode(self, entry: Bundle, values: Mapping[str, torch.Tensor]) -> Content:
        if not self._may_pack(entry):
            return values
        return encode(entry, assemble(entry, values, self._device)) or values

    def _updated(self, index: int, values: Mapping[str, Value]) -> Content:
        entry, device, old = self._bundles[index], self._device, self.stored[index]
        own = {w.name: values[w.name] for w in entry.weights if w.name in values}
        first = next(iter(own.values()))
        if (
            isinstance(first, StoredBundle)
            and first.bundle is entry
            and (self._pack or not first.layout)
        ):
            same = [v for v in own.values() if isinstance(v, StoredBundle) and v.is_at(first)]
            if len(same) == len(entry.weights):
                return first
        new = {n: v.read(n, device) if isinstance(v, StoredBundle) else v for n, v in own.items()}
        if len(new) == len(entry.weights):
            return self._encode(entry, new)
        raw = old.raw_on(device)
        entry.write(new, raw)
        return (self._may_pack(entry) and encode(entry, raw)) or standalone(entry, raw)

    def _fits_in_place(self, index: int, content: Content) -> bool:
        old = self.stored[index]
        return old.source.is_writable and size_of(old.bundle, content) <= self._rooms[index]

    def _move(
        self,
        contents: list[Content],
        updated: Collection[int] = (),
        scratch: ScratchBuffer | None = None,
    ) -> None:
        """To another buffer, with all that does not stay in its mapping."""
        layout = BlockLayout(self._bundles, contents, self._cacheable, updated)
        with self._allocator.move(layout, scratch) as backing:
            self.stored, self._backing, self._digest = layout.stored_in(backing), backing, ""
            self.nbytes, self._rooms = layout.nbytes, layout.rooms
