"""Copies from host memory that is not pinned, through a small buffer that is."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from sglang_chunkflow.device.bounce import BounceBuffer
from sglang_chunkflow.device.protocol import Device, Event, Stream, Timestamp
from sglang_chunkflow.units import format_size

_PINNED = "_chunkflow_pinned"


def mark_pinned(buffer: torch.Tensor) -> None:
    """Copies from this very tensor need no relay."""
    vars(buffer)[_PINNED] = True


class Relay:
    """Stands in for the copy stream.

    `copy` holds the calling thread until the stream has caught up. A thread of its own would not,
    but the device would then wait for the GIL, which a call that waits for the device may hold.
    """

    def __init__(self, stream: Stream, device: Device) -> None:
        self._stream = stream
        self._staging = BounceBuffer(device)

    def describe(self, unpinned_bytes: int, mapped_bytes: int) -> str:
        """Why weights come this way, and what would mend it."""
        way = "a small pinned buffer" if self._staging.is_pinned else "the driver's own staging"
        parts = [f"ChunkFlow sends weights through {way}, which is slower and overlaps less."]
        if mapped_bytes:
            parts.append(
                f"Host memory is short, so {format_size(mapped_bytes)} are read from the "
                "checkpoint's files, unpacked: free some, or raise the container's limit."
            )
        if unpinned_bytes:
            parts.append(
                f"{format_size(unpinned_bytes)} are not pinned: check --pin-cpu-memory, "
                "`ulimit -l` and the container's memory limit."
            )
        return " ".join(parts)

    def copy(
        self, target: torch.Tensor, target_at: int, source: torch.Tensor, source_at: int, size: int
    ) -> None:
        if _PINNED in vars(source) or not self._staging.is_pinned:
            return self._stream.copy(target, target_at, source, source_at, size)
        self._staging.copy(self._stream, target, target_at, source, source_at, size)

    @property
    def key(self) -> Hashable:
        return self._stream.key

    def record(self) -> Event:
        return self._stream.record()

    def wait(self, event: Event) -> None:
        self._stream.wait(event)

    def timestamp(self) -> Timestamp:
        return self._stream.timestamp()

    def run_collective(self, call: Callable[..., Any]) -> None:
        self._stream.run_collective(call)

    def write_flag(self, flag: torch.Tensor, value: int) -> None:
        self._stream.write_flag(flag, value)

    def wait_for_zero(self, flag: torch.Tensor) -> None:
        self._stream.wait_for_zero(flag)

    def synchronize(self) -> None:
        self._stream.synchronize()
