"""One block's weights in host memory, packed where that pays, and laid out for copying."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import torch

from sglang_chunkflow.device import packing
from sglang_chunkflow.device.host_memory import ScratchBuffer, host_buffer, touched_buffer
from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.fetch.relay import mark_pinned
from sglang_chunkflow.planning.residency import BundleSize
from sglang_chunkflow.store.backing import SharedBacking
from sglang_chunkflow.store.block_layout import BlockLayout, Content, overwrite, size_of
from sglang_chunkflow.store.bundle import Bundle, bundle
from sglang_chunkflow.store.memfd import lease_of
from sglang_chunkflow.store.shared_pool import HostPool, digest_of
from sglang_chunkflow.store.stored_bundle import StoredBundle, assemble, encode
from sglang_chunkflow.units import MIB

# Each packed bundle costs a kernel launch, which biases and norms would not repay.
_SMALL_BYTES, _SMALL_SHARE = MIB, 0.01
# Beside a packed bundle, raw ones cost a copy on the device, as in a block that is mostly FP8.
_LEAST_SAVING = 0.05
# A shared buffer goes on to hold other blocks, which may pack a little worse.
_SHARED_SLACK = 0.03

# A weight's new value, or an earlier one that `snapshot` set aside.
Value = torch.Tensor | StoredBundle


class HostBlock:
    """A copy of the given parameters. It leaves the parameters themselves as they are.

    `cacheable` names the parameters that a full cache makes idle. Those in `mapped` lie in a
    file's mapping, and are read from there until they are updated. With a `pool`, other ranks may
    hold the same buffer, so an update moves to another, by way of a `draft`.
    """

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        device: Device,
        *,
        pack: bool = False,
        pin: Callable[[torch.Tensor], bool] = lambda _: False,
        cacheable: Collection[str] = (),
        mapped: Collection[str] = (),
        pool: HostPool | None = None,
        draft: ScratchBuffer | None = None,
    ) -> None:
        self._tenancy, self._digest = SharedBacking(pool) if pool else None, ""
        self.nbytes = 0
        self._bundles = bundle(parameters)
        self.weights = [weight for entry in self._bundles for weight in entry.weights]
        self.raw_bytes = sum(entry.nbytes for entry in self._bundles)
        self._device, self._pack, self._pin, self._cacheable = device, pack, pin, cacheable
        self._index = {w.name: i for i, entry in enumerate(self._bundles) for w in entry.weights}
        self._mapped = {i for i, entry in enumerate(self._bundles) if entry.lies_in(mapped)}
        with torch.inference_mode(False):
            contents: list[Content] = [
                StoredBundle(entry, entry.own_bytes())
                if index in self._mapped
                else self._encode(entry, parameters)
                for index, entry in enumerate(self._bundles)
            ]
            packed = [c for c in contents if isinstance(c, StoredBundle) and c.layout]
            if sum(s.bundle.nbytes - s.nbytes for s in packed) < _LEAST_SAVING * self.raw_bytes:
                contents = [parameters if c in packed else c for c in contents]
                self._pack = False
            self._lay_out(contents, self._mapped, draft=draft)

    @property
    def sizes(self) -> tuple[BundleSize, ...]:
        return tuple(BundleSize(s.bundle.nbytes, s.nbytes, s.cacheable) for s in self.stored)

    @property
    def mapped_bytes(self) -> int:
        return sum(self.stored[index].nbytes for index in self._mapped)

    @property
    def is_shared(self) -> bool:
        return self._tenancy is not None and self.nbytes > 0

    @property
    def digest(self) -> str:
        """Equal on two ranks only if any range of the buffer is the same on both."""
        self._digest = self._digest or digest_of(self.buffer)
        return self._digest

    def tensors(self, names: Collection[str] | None = None) -> dict[str, torch.Tensor]:
        """Raw weights are views of the store, and packed or shared ones are copies."""
        found: dict[str, torch.Tensor] = {}
        for stored in self.stored:
            weights = [w for w in stored.bundle.weights if names is None or w.name in names]
            if weights:
                raw = stored.raw_on_host()
                raw = raw.clone() if self.is_shared and not stored.layout else raw
                found |= {weight.name: weight.view(raw, 0) for weight in weights}
        return found

    def holder(self, name: str) -> StoredBundle:
        return self.stored[self._index[name]]

    def snapshot(self, name: str) -> StoredBundle:
        """One weight as it is now, in no more memory than it takes here."""
        stored = self.holder(name)
        if self._index[name] in self._mapped:
            return stored
        if self._tenancy and self.nbytes and (kept := self._tenancy.keep(self.buffer)) is not None:
            return replace(stored, source=kept)
        if len(stored.bundle.weights) > 1:
            alone = stored.bundle.only(name)
            raw = assemble(alone, {name: stored.read(name, self._device)}, self._device)
            stored = (stored.layout and encode(alone, raw)) or StoredBundle(alone, raw)
        # On the heap, it would keep the merge's temporaries around it from being given back.
        return replace(stored, source=host_buffer(stored.nbytes).copy_(stored.held), offset=0)

    def update(self, values: Mapping[str, Value], draft: ScratchBuffer | None = None) -> None:
        """No copy may be reading the block. Its sizes change with how well the values pack."""
        with torch.inference_mode(False):
            touched = sorted({self._index[name] for name in values})
            # All that can run out of device memory comes before the first write.
            new = {index: self._updated(index, values) for index in touched}
            fits = all(size_of(self._bundles[i], c) <= self._rooms[i] for i, c in new.items())
            if fits and not self._tenancy:
                self._digest = ""
                for index, content in new.items():
                    self.stored[index] = overwrite(self.stored[index], content)
            else:
                contents = [new.get(index, stored) for index, stored in enumerate(self.stored)]
                self._lay_out(contents, self._mapped - new.keys(), new, draft)

    def unpack(self) -> None:
        """Hold the block raw from now on."""
        self._pack = False
        with torch.inference_mode(False):
            raw = [StoredBundle(s.bundle, s.raw_on_host()) for s in self.stored]
            self._lay_out([*raw], self._mapped)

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
        return (self._may_pack(entry) and encode(entry, raw)) or StoredBundle(entry, raw)

    def _lay_out(
        self,
        contents: list[Content],
        mapped: set[int],
        updated: Collection[int] = (),
        draft: ScratchBuffer | None = None,
    ) -> None:
        """Move to another buffer, with all that does not stay in its mapping."""
        new = BlockLayout(self._bundles, contents, mapped, self._cacheable)
        if self._tenancy and new.nbytes:
            return self._move_in_pool(self._tenancy, new, updated, draft or ScratchBuffer())
        new.widen(updated)
        buffer = (touched_buffer if updated else host_buffer)(new.nbytes)
        pinned = self._pin(buffer)  # First, so that packed bytes come back at the link's speed.
        new.fill(buffer)
        self._use(buffer, new, pinned, digest="")

    def _move_in_pool(
        self,
        tenancy: SharedBacking,
        new: BlockLayout,
        updated: Collection[int],
        draft: ScratchBuffer,
    ) -> None:
        pool, old, nbytes = tenancy.pool, self.buffer if self.is_shared else None, new.nbytes
        changed = updated or range(len(new.contents))
        sources = {index: getattr(new.contents[index], "source", None) for index in changed}
        if (buffer := tenancy.begin_move(sources)) is None:
            slack = min(int(_SHARED_SLACK * nbytes), self.raw_bytes - nbytes) if updated else 0
            private = draft.take(
                nbytes, slack, lambda own: pool.has_room_for_drafts(own.nbytes) and self._pin(own)
            )
            new.fill(private, is_dirty=True)
            buffer = pool.share(private, old, slack)
        self._use(buffer, new, pool.pin(buffer, self._pin), lease_of(buffer).digest)
        tenancy.end_move(sources, old)

    def _use(self, buffer: torch.Tensor, new: BlockLayout, pinned: bool, digest: str) -> None:
        if pinned:
            mark_pinned(buffer)
        self.stored, self.buffer, self.nbytes = new.places(buffer), buffer, new.nbytes
        self.pinned, self._rooms, self._mapped, self._digest = pinned, new.rooms, new.mapped, digest
