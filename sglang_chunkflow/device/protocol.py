"""What streaming needs from a device."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from sglang_chunkflow.device.packing import Unpacking

# Opaque: only the device that made one can use it.
Event = Any
Timestamp = Any


class Stream(Protocol):
    """An ordered queue of device work. Every method but `synchronize` only enqueues."""

    @property
    def key(self) -> Hashable:
        """Equal for two objects that stand for the same queue."""

    def record(self) -> Event: ...

    def wait(self, event: Event) -> None: ...

    def timestamp(self) -> Timestamp:
        """The moment at which the stream gets here."""

    def copy(
        self, target: torch.Tensor, target_at: int, source: torch.Tensor, source_at: int, size: int
    ) -> None:
        """Copy `size` bytes from a host byte buffer to a device byte buffer."""

    def run_collective(self, call: Callable[..., Any]) -> None:
        """`call` is one of `torch.distributed`'s, with all of its arguments but `async_op`."""

    def write_flag(self, flag: torch.Tensor, value: int) -> None:
        """Store to `flag`, one 32-bit word of pinned host memory."""

    def wait_for_zero(self, flag: torch.Tensor) -> None: ...

    def synchronize(self) -> None: ...


class Device(Protocol):
    """A GPU, or the CPU in its place: its streams, its memory and its clock."""

    torch_device: torch.device
    name: str
    # How long one pause may hold the gate before the watchdog opens it.
    gate_patience_s: float
    # Whether its timings say anything about what is faster.
    has_timings: bool
    # Whether `avoid_gaps` has taken effect.
    avoids_gaps: bool

    def new_stream(self) -> Stream: ...

    def current_stream(self) -> Stream: ...

    def on_stream(self, stream: Any) -> AbstractContextManager[object]:
        """Makes one of this device's streams the current one."""

    def unpack(self, tensors: Sequence[Unpacking]) -> None:
        """Restore device bytes on the current stream. A call costs the host time, so send many."""

    def upload(self, source: torch.Tensor) -> torch.Tensor:
        """A copy on the device of flat host bytes, pinned or not. They are read when it returns."""

    def pin(self, buffer: torch.Tensor) -> bool:
        """Page-lock a host buffer while that tensor lives. False if the host refuses."""

    def is_done(self, event: Event) -> bool:
        """Any thread may ask."""

    def wait_for(self, future: Future[None]) -> None:
        """Until another thread's work has ended, which may itself wait for the streams."""

    def limit(self, nbytes: int) -> None:
        """From now on torch holds no more than this."""

    def avoid_gaps(self) -> None:
        """Lets torch use nearly all that it holds, unless the user has configured its allocator."""

    def capacity_bytes(self) -> int:
        """The most that torch could hold."""

    def free_bytes(self) -> int:
        """What torch could still allocate."""

    def allocated_bytes(self) -> int: ...

    def take_peaks(self) -> tuple[int, int]:
        """The most that torch had allocated, and reserved, since the previous call."""

    def timestamp(self) -> Timestamp:
        """The moment at which the current stream gets here."""

    def has_passed(self, moment: Timestamp) -> bool: ...

    def elapsed_ms(self, start: Timestamp, end: Timestamp) -> float:
        """Waits until `end` has passed."""

    def start_range(self, name: str) -> int:
        """A range of host time for a profiler. Ranges may overlap."""

    def end_range(self, handle: int) -> None: ...
