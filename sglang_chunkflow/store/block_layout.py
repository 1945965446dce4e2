"""Where a block's bundles go in a host buffer, and how they get there."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import torch

from sglang_chunkflow.store.bundle import ALIGNMENT, Bundle
from sglang_chunkflow.store.stored_bundle import StoredBundle

# Room for an updated bundle to pack a little worse next time, without a new buffer to pin.
_SLACK = 0.01

# What to put in a bundle's place: bytes that are ready, or tensors to write there raw.
Content = StoredBundle | Mapping[str, torch.Tensor]


def size_of(entry: Bundle, content: Content) -> int:
    return content.nbytes if isinstance(content, StoredBundle) else entry.nbytes


def overwrite(old: StoredBundle, content: Content) -> StoredBundle:
    """There must be room for it."""
    if isinstance(content, StoredBundle):
        stored = replace(old, layout=content.layout)
        stored.held.copy_(content.held)
    else:
        stored = replace(old, layout=None)
        stored.bundle.write(content, stored.held)
    return stored


class BlockLayout:
    """Bundles in `mapped` stay where they are. `cacheable` names weights."""

    def __init__(
        self,
        bundles: Sequence[Bundle],
        contents: Sequence[Content],
        mapped: set[int],
        cacheable: Collection[str],
    ) -> None:
        self.contents, self.mapped = contents, mapped
        self._bundles, self._cacheable = bundles, cacheable
        self.rooms = [0 if i in mapped else size_of(bundles[i], c) for i, c in enumerate(contents)]

    @property
    def nbytes(self) -> int:
        return sum(self.rooms)

    def widen(self, indices: Collection[int]) -> None:
        for index in indices:
            slack = -(-int(_SLACK * self.rooms[index]) // ALIGNMENT) * ALIGNMENT
            self.rooms[index] = min(self.rooms[index] + slack, self._bundles[index].nbytes)

    def places(self, buffer: torch.Tensor) -> list[StoredBundle]:
        """Each bundle, in a buffer that holds the contents."""
        *offsets, _ = accumulate(self.rooms, initial=0)
        places = []
        for index, (entry, content) in enumerate(zip(self._bundles, self.contents, strict=True)):
            cacheable = all(weight.name in self._cacheable for weight in entry.weights)
            if index in self.mapped and isinstance(content, StoredBundle):
                places.append(replace(content, cacheable=cacheable))
            else:
                layout = content.layout if isinstance(content, StoredBundle) else None
                places.append(StoredBundle(entry, buffer, offsets[index], layout, cacheable))
        return places

    def fill(self, buffer: torch.Tensor, *, is_dirty: bool = False) -> None:
        for place, content in zip(self.places(buffer), self.contents, strict=True):
            if place.source is buffer:
                if is_dirty and not isinstance(content, StoredBundle):
                    place.held.zero_()  # Ranks match whole buffers, padding included.
                overwrite(place, content)
