"""The speed of the disk that holds ChunkFlow's cache."""

import io
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sglang_chunkflow.store.disk_file import PIECE_BYTES, READERS

_PROBED_FILES = 8


def _read(path: Path) -> int:
    piece = mmap.mmap(-1, PIECE_BYTES)
    with io.FileIO(os.open(path, os.O_RDONLY | os.O_DIRECT)) as file:
        offsets = range(0, path.stat().st_size, PIECE_BYTES)
        return sum(os.preadv(file.fileno(), [piece], at) for at in offsets)


def disk_bytes_per_s(cache: Path) -> float | None:
    """Past the page cache, with as many readers as a server has. `None` if nothing is cached."""
    if not (paths := sorted(cache.glob("*/*.block"))[:_PROBED_FILES]):
        return None
    with ThreadPoolExecutor(READERS) as threads:
        began = time.perf_counter()
        return sum(threads.map(_read, paths)) / (time.perf_counter() - began)
