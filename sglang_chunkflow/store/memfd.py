"""An anonymous memory file, which sibling processes open through `/proc/PID/fd`.

So it takes no room in `/dev/shm`, only this user's processes can reach it, and it ends with its
last holder.
"""

import mmap
import os
import secrets
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch

_PREFIX = "chunkflow-pool"
_LEASE = "_chunkflow_lease"


def new_descriptor(name: str) -> int:
    descriptor = os.memfd_create(name)
    os.fchmod(descriptor, 0o600)
    return descriptor


def name_of(link: Path | str) -> str:
    """Empty for anything but a memory file that this process may open."""
    try:
        target = os.readlink(link)  # noqa: PTH115 (pathlib would make a scan ten times as slow)
    except OSError:
        return ""
    is_memory = target.startswith("/memfd:")
    return target.removeprefix("/memfd:").removesuffix(" (deleted)") if is_memory else ""


def open_named(link: Path | str, name: str) -> BinaryIO | None:
    """`None` if its holder has let go of it."""
    try:
        # A path alone, since the number may by now stand for a device or a pipe.
        handle = os.open(link, os.O_PATH)
    except OSError:
        return None
    try:
        own_link = Path(f"/proc/self/fd/{handle}")
        return own_link.open("r+b") if name_of(own_link) == name else None
    finally:
        os.close(handle)


class Label(NamedTuple):
    """A file's name, which says all that never changes about it."""

    token: str
    capacity: int
    may_pin: bool

    @property
    def name(self) -> str:
        return f"{_PREFIX} {self.token} {self.capacity} {self.may_pin:d}"


def files_in(descriptors: Path) -> Iterator[tuple[Label, str]]:
    """Each of the pool's files that a process holds, and a link to it."""
    with suppress(OSError), os.scandir(descriptors) as links:  # The process may have ended.
        for link in links:
            match name_of(link.path).split():
                case [prefix, token, capacity, may_pin] if prefix == _PREFIX:
                    yield Label(token, int(capacity), may_pin == "1"), link.path


class PoolFile:
    """This process's mapping. It keeps a descriptor of its own open, by which siblings find it."""

    def __init__(self, label: Label, descriptor: int, flags: int = 0) -> None:
        pages = mmap.mmap(descriptor, 0, mmap.MAP_SHARED | flags)
        with suppress(OSError):  # Only some kernels give shared memory huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE)
        self.label, self.pages = label, torch.frombuffer(pages, dtype=torch.uint8)
        self.leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._pinned: torch.Tensor | None = None

    @classmethod
    def create(cls, capacity: int, may_pin: bool) -> "PoolFile":
        """The first touch puts its pages on the NUMA node that the rank is bound to."""
        label = Label(secrets.token_hex(8), capacity, may_pin)
        descriptor = new_descriptor(label.name)
        try:
            os.ftruncate(descriptor, capacity)
            return cls(label, descriptor)
        finally:
            os.close(descriptor)

    @classmethod
    def adopt(cls, label: Label, link: str) -> "PoolFile | None":
        if (file := open_named(link, label.name)) is None:
            return None
        with file:  # Mapping every page at once takes a third of the time that pinning would.
            return cls(label, file.fileno(), mmap.MAP_POPULATE)

    def lease(self, nbytes: int, digest: str, *, streams: bool) -> torch.Tensor:
        """The file's first bytes. The lease lasts while that very tensor lives, unless released."""
        buffer, lease = self.pages[:nbytes], Lease(self, digest, streams)
        vars(buffer)[_LEASE] = lease
        self.leases.add(lease)
        return buffer

    @property
    def is_pinned(self) -> bool:
        return self._pinned is not None

    def pin(self, pin: Callable[[torch.Tensor], bool]) -> bool:
        if not self.is_pinned:
            alias = self.pages.detach()  # A pin lasts as long as its tensor.
            self._pinned = alias if pin(alias) else None
        return self.is_pinned

    def unpin(self) -> None:
        self._pinned = None


@dataclass(eq=False)
class Lease:
    """While it lasts, no rank writes to the file. One that `streams` also keeps it pinned."""

    file: PoolFile
    digest: str
    streams: bool


def lease_of(buffer: torch.Tensor) -> Lease:
    return vars(buffer)[_LEASE]
