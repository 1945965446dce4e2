"""The weights that a plan keeps on the device. Each block's part arrives with its next fetch."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

from sglang_chunkflow.fetch.copies import Copy
from sglang_chunkflow.fetch.copy_stream import CopyStream
from sglang_chunkflow.planning.residency import BundleKey, Plan
from sglang_chunkflow.store.binding import bind, unbind
from sglang_chunkflow.store.host_block import HostBlock
from sglang_chunkflow.store.stored_bundle import StoredBundle

# Residents lie in about this many allocations, so that a part can go and the rest stay. One for
# each bundle would lose up to a megabyte each to torch's rounding.
SLABS = 64


@dataclass(eq=False)
class ResidentBundle:
    """A resident bundle, and the device bytes that hold it."""

    stored: StoredBundle
    run: Copy
    place: torch.Tensor
    # It is unpacked for every fetch, rather than once.
    stays_packed: bool

    @property
    def is_staged(self) -> bool:
        return self.stored.layout is not None and not self.stays_packed


@dataclass(frozen=True)
class _Slab:
    keys: Sequence[BundleKey]
    nbytes: int


class Residents:
    """Change what they hold only while no copy is under way."""

    def __init__(self, link: CopyStream, blocks: Sequence[HostBlock]) -> None:
        self.nbytes = 0
        self._link, self._blocks = link, blocks
        self._packed = False
        self._slabs: list[_Slab] = []
        self._pieces: list[dict[int, ResidentBundle]] = [{} for _ in blocks]
        # Pieces that are allocated but not yet usable, and those of them whose copy is enqueued.
        self._missing: list[list[ResidentBundle]] = [[] for _ in blocks]
        self._sent: set[ResidentBundle] = set()

    def trim_to(self, plan: Plan) -> None:
        for slab in list(self._slabs):
            is_wanted = all(index in plan.resident[block] for block, index in slab.keys)
            if not is_wanted or plan.packed_residents != self._packed:
                self._free(slab)

    def shrink_to(self, nbytes: int) -> None:
        while self._slabs and self.nbytes > nbytes:
            self._free(self._slabs[-1])

    def move_to(self, plan: Plan) -> None:
        """Frees before it allocates, and copies nothing."""
        self.trim_to(plan)
        self._packed = plan.packed_residents
        if self.nbytes == plan.resident_bytes:
            return
        slab_bytes = sum(block.raw_bytes for block in self._blocks) // SLABS
        keys: list[BundleKey] = []
        nbytes = 0
        for block, index in plan.ranked:
            if index not in self._pieces[block]:
                keys.append((block, index))
                nbytes += self._size(block, index)
                if nbytes >= slab_bytes:
                    self._allocate(keys)
                    keys, nbytes = [], 0
        if keys:
            self._allocate(keys)

    def missing(self) -> set[BundleKey]:
        pieces = {piece for block in self._missing for piece in block}
        return {
            (block, index)
            for block, held in enumerate(self._pieces)
            for index, piece in held.items()
            if piece in pieces
        }

    def refetch(self, keys: Collection[BundleKey]) -> None:
        """Just these arrive with their blocks' next fetches, in an order that `keys` alone sets."""
        self._missing = [[] for _ in self._blocks]
        for block, index in sorted(keys):
            self._missing[block].append(self._pieces[block][index])
        self._sent.clear()

    def packed(self, block: int) -> Iterator[ResidentBundle]:
        return (piece for piece in self._pieces[block].values() if piece.stays_packed)

    def staged(self, block: int) -> Iterator[ResidentBundle]:
        """What a fetch must unpack into its place before it calls `bind`."""
        return (piece for piece in self._missing[block] if piece.is_staged)

    def send(self, block: int) -> bool:
        """Copies what needs no unpacking on the way. True if the block has any to wait for."""
        for piece in self._missing[block]:
            if not piece.is_staged and piece not in self._sent:
                self._link.send(block, piece.run, piece.place, 0)
                self._sent.add(piece)
        return bool(self._missing[block])

    def bind(self, block: int) -> None:
        """Once the current stream has waited for all of the block's pieces."""
        if missing := self._missing[block]:
            self._missing[block] = []
            self._sent.difference_update(missing)
            pairs = [(w, p) for p in missing if not p.stays_packed for w in p.stored.bundle.weights]
            bind([w for w, _ in pairs], (weight.view(piece.place, 0) for weight, piece in pairs))

    def load(self) -> None:
        """Fetch all that is missing now, outside a run."""
        link = self._link
        for block in range(len(self._blocks)):
            if self.send(block):
                for piece in self.staged(block):
                    staging = link.allocate(piece.run.wire_bytes)
                    link.send(block, piece.run, staging, 0)
                    link.drain()
                    link.device.unpack(staging, piece.run.layout, piece.place)
                    del staging
                link.drain()
                self.bind(block)

    def _size(self, block: int, index: int) -> int:
        stored = self._blocks[block].stored[index]
        return stored.nbytes if self._packed else stored.bundle.nbytes

    def _allocate(self, keys: Sequence[BundleKey]) -> None:
        sizes = [self._size(*key) for key in keys]
        *starts, nbytes = accumulate(sizes, initial=0)
        buffer = self._link.allocate(nbytes)
        for (block, index), start, size in zip(keys, starts, sizes, strict=True):
            stored = self._blocks[block].stored[index]
            run = Copy(stored.source, stored.offset, stored.nbytes, stored.layout, 0)
            with torch.inference_mode(False):
                place = buffer.narrow(0, start, size)
            piece = ResidentBundle(stored, run, place, self._packed and stored.layout is not None)
            self._pieces[block][index] = piece
            self._missing[block].append(piece)
        self._slabs.append(_Slab(keys, nbytes))
        self.nbytes += nbytes

    def _free(self, slab: _Slab) -> None:
        for block, index in slab.keys:
            piece = self._pieces[block].pop(index)
            unbind(piece.stored.bundle.weights, piece.place.device)
            self._sent.discard(piece)
            self._missing[block] = [other for other in self._missing[block] if other is not piece]
        self._slabs.remove(slab)
        self.nbytes -= slab.nbytes
