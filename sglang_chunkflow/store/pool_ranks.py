"""The ranks of one machine, and what each of them says that it uses of the host pool."""

import fcntl
import logging
import os
import secrets
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from sglang_chunkflow.store.memfd import (
    Label,
    files_in,
    name_of,
    new_descriptor,
    open_named,
)

logger = logging.getLogger(__name__)

# A digest for the token of each file.
Uses = dict[str, str]


@dataclass(frozen=True)
class PoolRank:
    machine: str
    home: str
    # A memory file that lists the rank's uses.
    board: Path
    # An empty one, in which ranks lock bytes. Both have this name.
    locks: Path
    name: str

    def files(self) -> Iterator[tuple[Label, str]]:
        return files_in(self.board.parent)

    def uses(self) -> Uses | None:
        """`None` if there is no telling, as when the rank has ended."""
        if (board := open_named(self.board, self.name)) is None:
            return None
        with board:
            return msgspec.msgpack.decode(board.read(), type=Uses)


class PoolRanks:
    """Every rank makes one at the same time."""

    def __init__(self, home: str, gather: Callable[[PoolRank], Sequence[PoolRank]]) -> None:
        name = f"chunkflow-roster {secrets.token_hex(8)}"
        self._board = self._owned(new_descriptor(name))
        self.post({})
        machine = Path("/proc/sys/kernel/random/boot_id").read_text()
        own = PoolRank(
            machine, home, _link(self._board), _link(self._owned(new_descriptor(name))), name
        )
        self._gather, self._own = gather, own
        local = [member for member in gather(own) if member.machine == machine]
        self.members = [member for member in local if name_of(member.board) == member.name]
        # Those that may share a file with this rank, itself included.
        self.neighbours = [member for member in self.members if member.home == home]
        self.is_complete = len(self.members) == len(local)
        if not self.is_complete:
            logger.warning(
                "ChunkFlow cannot share its host copy with %d of this machine's ranks, as it "
                "cannot read their /proc/PID/fd. Run all ranks as one user in one container.",
                len(local) - len(self.members),
            )
        self._locks = self._owned(os.open((self.members or [own])[0].locks, os.O_RDWR))
        self._home_byte = 1 + [member.home for member in local].index(home)

    def barrier(self) -> None:
        self._gather(self._own)

    def post(self, uses: Uses) -> None:
        """Under the home's lock."""
        data = msgspec.msgpack.encode(uses)
        os.pwrite(self._board, data, 0)
        os.ftruncate(self._board, len(data))

    def lock_home(self) -> AbstractContextManager[None]:
        return self._locked(self._home_byte)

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
