"""Host buffers that a device can pin, and the room for them."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable
from contextlib import suppress

import psutil
import torch

from sglang_chunkflow.device import cgroups
from sglang_chunkflow.device.system_files import ROOT, read_text
from sglang_chunkflow.units import MIB

_FREE_BLOCKS = ROOT / "proc/buddyinfo"
_HUGE_PAGE_BYTES = 2 * MIB
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_inherited: list[mmap.mmap] = []
# A child lacks these pages and reuses their addresses, so it must never unmap them.
os.register_at_fork(after_in_child=lambda: _inherited.extend(_mappings))


def available_bytes() -> int:
    """What this process can still allocate, on the host and under a container's limit."""
    under_limits = (limit.available_bytes for limit in cgroups.limits())
    return min([psutil.virtual_memory().available, *under_limits])


def trim_heap() -> None:
    """glibc keeps freed tensors of up to 32 MiB, which then count as memory in use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def prefer_huge_pages(pages: mmap.mmap) -> None:
    """They fill and pin faster, but only if enough are free.

    Otherwise faults make the kernel compact memory, which among pinned pages is slow to fail.
    """
    if _free_huge_bytes() >= len(pages):
        with suppress(OSError):  # Not every kernel has them.
            pages.madvise(mmap.MADV_HUGEPAGE)


def _free_huge_bytes() -> int:
    """A line has a zone's free blocks by order. The kernel holds the DMA zones' back."""
    zones = (line.split()[3:] for line in read_text(_FREE_BLOCKS).splitlines() if "DMA" not in line)
    blocks = ((mmap.PAGESIZE << order, n) for zone in zones for order, n in enumerate(zone[1:]))
    return sum(size * int(count) for size, count in blocks if size >= _HUGE_PAGE_BYTES)


def host_buffer(nbytes: int) -> torch.Tensor:
    """Bytes on pages of their own, since a page cannot be pinned twice. No fork inherits them."""
    pages = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # After a fork, a write would move us to a copy of the page while the device keeps the old one.
    pages.madvise(mmap.MADV_DONTFORK)
    _mappings.add(pages)
    prefer_huge_pages(pages)
    return torch.frombuffer(pages, dtype=torch.uint8)


def touched_buffer(nbytes: int) -> torch.Tensor:
    """For pinning at once: torch's threads fault pages in faster than the driver's one."""
    return host_buffer(nbytes).zero_()


class ScratchBuffer:
    """A pinned buffer to put one block after another together in. It starts with any bytes."""

    def __init__(self) -> None:
        self._buffer: torch.Tensor | None = None

    def take(self, nbytes: int, slack: int, pin: Callable[[torch.Tensor], bool]) -> torch.Tensor:
        if self._buffer is None or self._buffer.nbytes < nbytes:
            self.free()
            self._buffer = touched_buffer(nbytes + slack)
            pin(self._buffer)
        return self._buffer[:nbytes]

    def free(self) -> None:
        self._buffer = None
