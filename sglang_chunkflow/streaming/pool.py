"""Host buffers that the ranks of one machine hold only once, found by their content.

A buffer never changes while any rank has a lease on it, so ranks need not load or update their
weights at the same time, or hold the same. Afterwards it takes another block's new bytes, since
new shared pages cost far more than the update that fills them.
"""

import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash

from sglang_chunkflow.streaming.pool_file import Lease, PoolFile
from sglang_chunkflow.streaming.roster import Member, Roster, Uses
from sglang_chunkflow.units import MIB

_HASHED_AT_ONCE = 8 * MIB
# Enough for one rank to be a block ahead of the others.
SPARES = 2
# How much larger than its bytes a file may be.
_MOST_WASTE = 0.1


def digest_of(buffer: torch.Tensor) -> str:
    """One thread would take longer over a block than merging and packing it does."""
    pieces = [piece.numpy().data for piece in buffer.split(_HASHED_AT_ONCE)]
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return xxhash.xxh3_128_hexdigest(b"".join(threads.map(xxhash.xxh3_128_digest, pieces)))


class HostPool:
    """Every rank makes one at the same time. Only ranks with the same `home` share a buffer."""

    def __init__(self, home: str, gather: Callable[[Member], Sequence[Member]]) -> None:
        # Whether the machine may pin this many bytes of the pool in all.
        self.may_pin: Callable[[int], bool] = lambda _: True
        self._roster = Roster(home, gather)
        self._files: weakref.WeakValueDictionary[str, PoolFile] = weakref.WeakValueDictionary()
        self._spares: list[PoolFile] = []
        self._may_pin_all = True

    @property
    def ranks(self) -> int:
        return max(1, len(self._roster.members))

    def held_bytes(self, *, only_pinned: bool = False) -> int:
        """By all of the machine's ranks together."""
        labels = {label for member in self._roster.members for label, _ in member.files()}
        return sum(label.capacity for label in labels if label.may_pin or not only_pinned)

    def share(self, private: torch.Tensor, replaced: Lease | None = None, slack: int = 0) -> Lease:
        """The same bytes, in a sibling's buffer if one has them. Never write to it.

        It takes over from the lease that is `replaced`, and inherits its right to be pinned.
        A new file gets `slack` bytes more, so that later values fit it too.
        """
        digest, was_pinned = digest_of(private), bool(replaced and replaced.file.label.may_pin)
        with self._roster.lock_home():
            uses = {member: member.uses() for member in self._roster.neighbours}
            if (file := self._find(digest, uses)) is None:
                file = self._spare(private.nbytes, was_pinned, list(uses.values()))
                file = file or self._create(private.nbytes + slack, was_pinned)
                file.pages[: private.nbytes].copy_(private)
            lease = self._lease(file, private.nbytes, digest, replaced)
        self._retire(replaced)
        return lease

    def share_again(self, held: Lease, replaced: Lease | None) -> Lease:
        """Like `share`, for bytes that this rank has a lease on."""
        with self._roster.lock_home():
            lease = self._lease(held.file, held.buffer.nbytes, held.digest, replaced)
        self._retire(replaced)
        return lease

    def _lease(self, file: PoolFile, nbytes: int, digest: str, replaced: Lease | None) -> Lease:
        lease = Lease(file, nbytes, digest, streams=True)
        leases = (each for held in self._files.values() for each in held.leases)
        self._roster.post({x.file.label.token: x.digest for x in leases if x is not replaced})
        return lease

    def _find(self, digest: str, uses: dict[Member, Uses | None]) -> PoolFile | None:
        """A rank lists a file only once it has filled it."""
        for member, listed in uses.items():
            for token in (token for token, held in (listed or {}).items() if held == digest):
                if file := self._files.get(token):
                    return file
                for label, link in member.files():
                    if label.token == token and (file := PoolFile.adopt(label, link)):
                        self._may_pin_all = self.may_pin(self.held_bytes(only_pinned=True))
                        self._files[token] = file
                        return file
        return None

    def _spare(self, nbytes: int, may_pin: bool, uses: list[Uses | None]) -> PoolFile | None:
        if not self._roster.is_complete or None in uses:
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
            self._may_pin_all = self.may_pin(self.held_bytes(only_pinned=True) + capacity)
            file = PoolFile.create(capacity, was_pinned or self._may_pin_all)
        self._files[file.label.token] = file
        return file

    def _retire(self, lease: Lease | None) -> None:
        if lease is None:
            return
        lease.end()
        files = list(self._files.values())
        # An unmerged block shares a file with its base, and the next merge will need its own again.
        most = SPARES + sum(len(file.leases) - 1 for file in files if file.leases)
        self._spares = [file for file in (*self._spares, lease.file) if not file.leases][-most:]
        if not self._may_pin_all:
            for file in files:
                if not any(each.streams for each in file.leases):
                    file.unpin()
