"""The ranks of one machine that share the host pool, their locks, and what each of them uses."""

import fcntl
import logging
import os
import secrets
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from sglang_chunkflow.store.memfd import name_of, new_descriptor
from sglang_chunkflow.store.pool_uses import UsesReader, UsesWriter

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PoolRank:
    """Where a rank runs, and links to the two memory files through which others deal with it."""

    machine: str
    numa_nodes: str
    # The log of the pool's files that it uses.
    uses_file: Path
    # An empty file, in which ranks lock bytes.
    locks_file: Path
    # Of both files.
    name: str


class PoolRanks:
    """The ranks that this one can reach on its machine. Every rank makes one at the same time."""

    def __init__(self, numa_nodes: str, gather: Callable[[PoolRank], Sequence[PoolRank]]) -> None:
        name = f"chunkflow-rank {secrets.token_hex(8)}"
        uses, locks = self._owned(new_descriptor(name)), self._owned(new_descriptor(name))
        self.own_uses = UsesWriter(uses)
        machine = Path("/proc/sys/kernel/random/boot_id").read_text()
        own = PoolRank(machine, numa_nodes, _link(uses), _link(locks), name)
        self._gather, self._own = gather, own
        local = [rank for rank in gather(own) if rank.machine == machine]
        reachable = [rank for rank in local if name_of(rank.uses_file) == rank.name]
        # Both include this rank. Only neighbours, which have its NUMA nodes, share files with it.
        self.uses = {rank: UsesReader(rank.uses_file, rank.name) for rank in reachable}
        self.neighbours = [self.uses[rank] for rank in reachable if rank.numa_nodes == numa_nodes]
        self.is_complete = len(reachable) == len(local)
        if not self.is_complete:
            logger.warning(
                "ChunkFlow cannot share its host copy with %d of this machine's ranks, as it "
                "cannot read their /proc/PID/fd. Run all ranks as one user in one container.",
                len(local) - len(reachable),
            )
        self._locks = self._owned(os.open((reachable or [own])[0].locks_file, os.O_RDWR))
        self._neighbours_byte = 1 + [rank.numa_nodes for rank in local].index(numa_nodes)

    def barrier(self) -> None:
        self._gather(self._own)

    def lock_neighbours(self) -> AbstractContextManager[None]:
        """Around posting uses, and around reading and acting on them."""
        return self._locked(self._neighbours_byte)

    def lock_machine(self) -> AbstractContextManager[None]:
        """Take no other lock inside it."""
        return self._locked(0)

    @contextmanager
    def _locked(self, byte: int) -> Iterator[None]:
        fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, byte)  # The kernel lets go if its holder dies.
        try:
            yield
        finally:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, byte)

    def _owned(self, descriptor: int) -> int:
        weakref.finalize(self, os.close, descriptor)
        return descriptor


def _link(descriptor: int) -> Path:
    return Path(f"/proc/{os.getpid()}/fd/{descriptor}")
