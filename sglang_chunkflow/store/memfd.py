"""An anonymous memory file, which other ranks open through `/proc/PID/fd`.

So it takes no room in `/dev/shm`, only this user's processes can reach it, and it ends with its
last holder.
"""

import mmap
import os
import secrets
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch

from sglang_chunkflow.device.host_memory import prefer_huge_pages

_PREFIX = "chunkflow-pool"
# The unit of `st_blocks`.
_BLOCK_BYTES = 512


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

    @classmethod
    def parse(cls, name: str) -> "Label | None":
        """`None` unless it names one of the pool's files."""
        match name.split():
            case [prefix, token, capacity, may_pin] if prefix == _PREFIX:
                return cls(token, int(capacity), may_pin == "1")
        return None


def unfilled_bytes(link: Path) -> int:
    """The memory that a pool file which may be pinned has yet to take. 0 for any other file."""
    label = Label.parse(name_of(link))
    if label is None or not label.may_pin or (file := open_named(link, label.name)) is None:
        return 0
    with file:
        return max(0, label.capacity - os.fstat(file.fileno()).st_blocks * _BLOCK_BYTES)


def _map(label: Label, descriptor: int, flags: int) -> tuple[mmap.mmap, int]:
    """The mapping, and the duplicate of `descriptor` that Python keeps open for it.

    Keeping our own as well would take two for each block, of the 1024 that a process may have.
    """

    def is_duplicate(number: int) -> bool:
        return number != descriptor and name_of(f"/proc/self/fd/{number}") == label.name

    os.close(lowest_free := os.dup(descriptor))
    pages = mmap.mmap(descriptor, 0, mmap.MAP_SHARED | flags)
    if is_duplicate(lowest_free):
        return pages, lowest_free
    # Another thread opened or closed a file meanwhile.
    numbers = (int(link.name) for link in Path("/proc/self/fd").iterdir())
    return pages, next(filter(is_duplicate, numbers))


class PoolFile:
    """This process's mapping of one of the pool's files. Other ranks open its `descriptor`."""

    def __init__(self, label: Label, descriptor: int, flags: int = 0) -> None:
        pages, self.descriptor = _map(label, descriptor, flags)
        prefer_huge_pages(pages)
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
    def adopt(cls, label: Label, link: Path) -> "PoolFile | None":
        if (file := open_named(link, label.name)) is None:
            return None
        with file:  # Mapping every page at once takes a third of the time that pinning would.
            return cls(label, file.fileno(), mmap.MAP_POPULATE)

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


@dataclass(frozen=True, eq=False)
class Lease:
    """A claim on a file's first bytes, which lasts while this object lives, unless released.

    Meanwhile no rank writes to the file. A lease that `streams` also keeps it pinned.
    """

    file: PoolFile
    buffer: torch.Tensor
    digest: str
    streams: bool
