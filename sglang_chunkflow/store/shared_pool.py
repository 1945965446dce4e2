"""Host buffers that the ranks of one machine hold only once, found by their content.

A buffer never changes while any rank has a lease on it, so ranks need not load or update their
weights at the same time, or hold the same. Afterwards it takes another block's new bytes, since
new shared pages cost far more than the update that fills them.
"""

import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
import xxhash

from sglang_chunkflow.store.memfd import PoolFile, lease_of
from sglang_chunkflow.store.pool_ranks import PoolRank, PoolRanks, Uses
from sglang_chunkflow.units import MIB

_HASHED_AT_ONCE = 8 * MIB
# Enough for one rank to be a block ahead of the others.
SPARES = 2
# How much larger than its bytes a file may be.
_MOST_WASTE = 0.1
# The unit of `st_blocks`.
_BLOCK_BYTES = 512


def digest_of(buffer: torch.Tensor) -> str:
    """One thread would take longer over a block than merging and packing it does."""
    pieces = [piece.numpy().data for piece in buffer.split(_HASHED_AT_ONCE)]
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return xxhash.xxh3_128_hexdigest(b"".join(threads.map(xxhash.xxh3_128_digest, pieces)))


class HostPool:
    """Every rank makes one at the same time. Only ranks with the same `home` share a buffer."""

    def __init__(self, home: str, gather: Callable[[PoolRank], Sequence[PoolRank]]) -> None:
        # Whether the machine may pin this many bytes of the pool in all.
        self.may_pin: Callable[[int], bool] = lambda _: True
        # Hears that sum whenever this rank maps another file.
        self.on_growth: Callable[[int], None] = lambda _: None
        self._roster = PoolRanks(home, gather)
        self._files: weakref.WeakValueDictionary[str, PoolFile] = weakref.WeakValueDictionary()
        self._spares: list[PoolFile] = []
        self._is_over_budget = self._was_refused = False

    @property
    def ranks(self) -> int:
        return max(1, len(self._roster.members))

    def held_bytes(self, *, only_pinned: bool = False) -> int:
        """By all of the machine's ranks together."""
        labels = {label for member in self._roster.members for label, _ in member.files()}
        return sum(label.capacity for label in labels if label.may_pin or not only_pinned)

    def filled_bytes(self) -> int:
        """The memory that the files which may be pinned have taken. A new one has taken none."""
        filled: dict[str, int] = {}
        for member in self._roster.members:
            for label, link in member.files():
                if label.may_pin and label.token not in filled:
                    with suppress(OSError):  # Its holder may have let go of it.
                        filled[label.token] = Path(link).stat().st_blocks * _BLOCK_BYTES
        return sum(filled.values())

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._roster.barrier()

    def share(
        self, private: torch.Tensor, replaces: torch.Tensor | None = None, slack: int = 0
    ) -> torch.Tensor:
        """The same bytes, in a sibling's buffer if one has them. Never write to it.

        It may be pinned if the buffer that it `replaces` may. A new file gets `slack` bytes more,
        so that later values fit it too.
        """
        digest = digest_of(private)
        was_pinned = replaces is not None and lease_of(replaces).file.label.may_pin
        with self._roster.lock_home():
            uses = {member: member.uses() for member in self._roster.neighbours}
            if (file := self._find(digest, uses)) is None:
                file = self._spare(private.nbytes, was_pinned, list(uses.values()))
                file = file or self._create(private.nbytes + slack, was_pinned)
                file.pages[: private.nbytes].copy_(private)
            buffer = file.lease(private.nbytes, digest, streams=True)
            self._post_uses()
        return buffer

    def pin(self, buffer: torch.Tensor, pin: Callable[[torch.Tensor], bool]) -> bool:
        """A buffer that streams comes before bases and spares."""
        file = lease_of(buffer).file
        if file.label.may_pin and not file.pin(pin) and not self._was_refused:
            self._was_refused = True
            self._unpin_idle()
            file.pin(pin)
        return file.is_pinned

    def has_room_for_drafts(self, nbytes: int) -> bool:
        """Whether each rank may pin this much more."""
        return self.may_pin(self.held_bytes(only_pinned=True) + self.ranks * nbytes)

    def release(self, buffer: torch.Tensor) -> None:
        """Never read it again."""
        lease = lease_of(buffer)
        lease.file.leases.discard(lease)
        with self._roster.lock_home():
            self._post_uses()
        if self._roster.is_complete:
            # An unmerged block shares its base's file, and the next merge will need its own again.
            most = SPARES + sum(len(f.leases) - 1 for f in self._files.values() if f.leases)
            self._spares = [f for f in (*self._spares, lease.file) if not f.leases][-most:]
        if self._is_over_budget or self._was_refused:
            self._unpin_idle()

    def _post_uses(self) -> None:
        files = self._files.items()
        self._roster.post({token: lease.digest for token, f in files for lease in f.leases})

    def _find(self, digest: str, uses: dict[PoolRank, Uses | None]) -> PoolFile | None:
        """A rank lists a file only once it has filled it."""
        for member, listed in uses.items():
            for token in (token for token, held in (listed or {}).items() if held == digest):
                if file := self._files.get(token):
                    return file
                for label, link in member.files():
                    if label.token == token and (file := PoolFile.adopt(label, link)):
                        return self._add(file, self.held_bytes(only_pinned=True))
        return None

    def _spare(self, nbytes: int, may_pin: bool, uses: list[Uses | None]) -> PoolFile | None:
        if None in uses:
            return None
        in_use = {token for listed in uses for token in listed or ()}
        for file in self._spares:
            label = file.label
            fits = nbytes <= label.capacity <= (1 + _MOST_WASTE) * nbytes
            if fits and label.may_pin == may_pin and label.token not in in_use:
                return file
        return None

    def _create(self, capacity: int, was_pinned: bool) -> PoolFile:
        with self._roster.lock_machine():
            others = self.held_bytes(only_pinned=True)
            file = PoolFile.create(capacity, was_pinned or self.may_pin(others + capacity))
        return self._add(file, others + capacity * file.label.may_pin)

    def _add(self, file: PoolFile, pinned_bytes: int) -> PoolFile:
        self._files[file.label.token] = file
        self._is_over_budget = not self.may_pin(pinned_bytes)
        self.on_growth(pinned_bytes)
        return file

    def _unpin_idle(self) -> None:
        for file in self._files.values():
            if not any(lease.streams for lease in file.leases):
                file.unpin()
