"""The weights that a plan keeps on the device. Each block's part arrives with its next fetch."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

from sglang_chunkflow.device.packing import Unpacking
from sglang_chunkflow.fetch.copies import Copy
from sglang_chunkflow.fetch.copy_stream import CopyStream
from sglang_chunkflow.fetch.model import ModelGroup
from sglang_chunkflow.planning.residency import BundleKey, Plan
from sglang_chunkflow.store.binding import bind, unbind
from sglang_chunkflow.store.host_block import HostBlock
from sglang_chunkflow.store.stored_bundle import StoredBundle

# A group's residents lie in about this many allocations, so that a part can go and the rest stay.
# One for each bundle would lose up to a megabyte each to torch's rounding.
SLABS = 64


@dataclass(eq=False)
class ResidentBundle:
    """A resident bundle, and the device bytes that hold it."""

    key: BundleKey
    stored: StoredBundle
    copy: Copy
    place: torch.Tensor
    # It is unpacked for every fetch, rather than once.
    stays_packed: bool
    # How many requests it has stayed through.
    age: int = 0
    was_released: bool = False

    @property
    def is_staged(self) -> bool:
        return self.stored.layout is not None and not self.stays_packed


@dataclass(frozen=True, eq=False)
class _Slab:
    """One allocation, for bundles of one group."""

    keys: Sequence[BundleKey]
    nbytes: int
    is_packed: bool


class Residents:
    """All of a rank's resident bundles. Change what it holds only while no copy is under way."""

    def __init__(self, copy_stream: CopyStream) -> None:
        self.nbytes = 0
        # The host copies that had been given up, and were needed again.
        self.restored_bytes = 0
        self._copy_stream = copy_stream
        self._slabs: list[_Slab] = []
        # By the rank's block number, and then by the bundle's.
        self._held: dict[int, dict[int, ResidentBundle]] = defaultdict(dict)
        # Bundles that are allocated but not yet usable, and those of them whose copy is enqueued.
        self._missing: dict[int, list[ResidentBundle]] = defaultdict(list)
        self._sent: set[ResidentBundle] = set()

    def nbytes_of(self, group: ModelGroup) -> int:
        return sum(slab.nbytes for slab in self._slabs_of(group))

    def trim_to(self, group: ModelGroup, plan: Plan) -> None:
        wanted = dict(zip(group.numbers, plan.resident, strict=True))
        for slab in self._slabs_of(group):
            is_wanted = all(index in wanted[block] for block, index in slab.keys)
            if not is_wanted or plan.packed_residents != slab.is_packed:
                self._free(slab)

    def shrink(self, group: ModelGroup, nbytes: int) -> None:
        """Free at least `nbytes` of the group's, or all that it has."""
        goal = self.nbytes - nbytes
        for slab in reversed(self._slabs_of(group)):
            if self.nbytes > goal:
                self._free(slab)

    def move_to(self, group: ModelGroup, plan: Plan) -> None:
        """Frees before it allocates, and copies nothing."""
        self.trim_to(group, plan)
        if self.nbytes_of(group) == plan.resident_bytes:
            return
        slab_bytes = sum(block.raw_bytes for block in group.blocks) // SLABS
        bundles: dict[BundleKey, StoredBundle] = {}
        nbytes = 0
        for block, index in plan.ranked:
            if index not in self._held[number := group.numbers[block]]:
                bundles[number, index] = stored = group.blocks[block].stored[index]
                nbytes += _size(stored, plan.packed_residents)
                if nbytes >= slab_bytes:
                    self._allocate(bundles, plan.packed_residents)
                    bundles, nbytes = {}, 0
        if bundles:
            self._allocate(bundles, plan.packed_residents)

    def missing(self, group: ModelGroup) -> set[BundleKey]:
        return {bundle.key for block in group.numbers for bundle in self._missing[block]}

    def refetch(self, group: ModelGroup, keys: Collection[BundleKey]) -> None:
        """Just these arrive with their blocks' next fetches, in an order that `keys` alone sets."""
        self._missing.update({block: [] for block in group.numbers})
        for block, index in sorted(keys):
            self._missing[block].append(self._held[block][index])
        self._sent.clear()

    def lacking(self, block: int) -> Sequence[ResidentBundle]:
        return self._missing[block]

    def packed(self, block: int) -> Iterator[ResidentBundle]:
        return (bundle for bundle in self._held[block].values() if bundle.stays_packed)

    def staged(self, block: int) -> Iterator[ResidentBundle]:
        """What a fetch must unpack into its place before it calls `bind`."""
        return (bundle for bundle in self._missing[block] if bundle.is_staged)

    def send(self, block: int) -> bool:
        """Copies what needs no unpacking on the way. True if the block has any to wait for."""
        for bundle in self._missing[block]:
            if not bundle.is_staged and bundle not in self._sent:
                self._copy_stream.send(block, bundle.copy, bundle.place, 0)
                self._sent.add(bundle)
        return bool(self._missing[block])

    def bind(self, block: int) -> None:
        """Once the current stream has waited for all of the block's bundles."""
        if missing := self._missing[block]:
            self._missing[block] = []
            self._sent.difference_update(missing)
            pairs = [(w, b) for b in missing if not b.stays_packed for w in b.stored.bundle.weights]
            bind([w for w, _ in pairs], (weight.view(bundle.place, 0) for weight, bundle in pairs))

    def load(self, group: ModelGroup) -> None:
        """Fetch all that is missing now, outside a run. A reply must not wait for the disk."""
        for block in group.numbers:
            if not any(bundle.copy.source.is_on_disk for bundle in self._missing[block]):
                self.load_block(block)

    def load_block(self, block: int) -> None:
        """Outside a run."""
        stream = self._copy_stream
        if self.send(block):
            for bundle in self.staged(block):
                staging = stream.allocate(bundle.copy.wire_bytes)
                stream.send(block, bundle.copy, staging, 0)
                stream.drain()
                stream.device.unpack([Unpacking(staging, 0, bundle.copy.layout, bundle.place)])
                del staging
            stream.drain()
            self.bind(block)

    def count_request(self) -> None:
        for bundles in self._held.values():
            for bundle in bundles.values():
                bundle.age += 1
                self._count_restore(bundle)  # Some models read weights outside their block.

    def give_up_host_copies(self, number: int, block: HostBlock, age: int) -> int:
        """Of the block's residents that are this old. Returns the bytes freed. Outside a run."""
        held = self._held[number]
        old = {i: b.place for i, b in held.items() if b.age >= age and block.can_leave_on_device(i)}
        if not old or self._missing[number]:
            return 0
        self._copy_stream.stream.synchronize()
        self._copy_stream.device.current_stream().synchronize()
        before = block.nbytes
        block.leave_on_device(old)
        for index, bundle in held.items():
            bundle.stored, bundle.copy = block.stored[index], _copy_of(block.stored[index])
            bundle.was_released = bundle.stored.source.is_released
        return before - block.nbytes

    def _count_restore(self, bundle: ResidentBundle) -> None:
        if bundle.was_released and not bundle.stored.source.is_released:
            bundle.was_released, bundle.age = False, 0
            self.restored_bytes += bundle.stored.nbytes

    def _slabs_of(self, group: ModelGroup) -> list[_Slab]:
        return [
            slab
            for slab in self._slabs
            if any(slab.keys[0][0] in model.numbers for model in group.models)
        ]

    def _allocate(self, bundles: dict[BundleKey, StoredBundle], packed: bool) -> None:
        sizes = [_size(stored, packed) for stored in bundles.values()]
        *starts, nbytes = accumulate(sizes, initial=0)
        buffer = self._copy_stream.allocate(nbytes)
        for (key, stored), start, size in zip(bundles.items(), starts, sizes, strict=True):
            copy = _copy_of(stored)
            with torch.inference_mode(False):
                place = buffer.narrow(0, start, size)
            bundle = ResidentBundle(key, stored, copy, place, packed and stored.layout is not None)
            block, index = key
            self._held[block][index] = bundle
            self._missing[block].append(bundle)
        self._slabs.append(_Slab(list(bundles), nbytes, packed))
        self.nbytes += nbytes

    def _free(self, slab: _Slab) -> None:
        for block, index in slab.keys:
            self._held[block][index].stored.source.restore()
            self._count_restore(self._held[block][index])
        for block, index in slab.keys:
            bundle = self._held[block].pop(index)
            unbind(bundle.stored.bundle.weights, bundle.place.device)
            self._sent.discard(bundle)
            self._missing[block] = [other for other in self._missing[block] if other is not bundle]
        self._slabs.remove(slab)
        self.nbytes -= slab.nbytes


def _copy_of(stored: StoredBundle) -> Copy:
    return Copy(stored.source, stored.offset, stored.nbytes, stored.layout, 0)


def _size(stored: StoredBundle, packed: bool) -> int:
    return stored.nbytes if packed else stored.bundle.nbytes
