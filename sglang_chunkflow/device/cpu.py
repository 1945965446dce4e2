"""The CPU device: streams are queues that run late, in an order drawn from a seed.

Nothing but an explicit wait orders two queues, so a missing wait reads wrong bytes here just as
it would on a GPU, and the seed makes the failure repeatable.
"""

import random
import sys
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
import torch

from sglang_chunkflow.device import packing

_IDLE_S = 0.001


@dataclass
class CpuEvent:
    """A point in a stream's queue, which is done once the stream has got there."""

    done: bool = False


@dataclass(frozen=True)
class _Operation:
    """Queued work, and the condition that it waits for."""

    is_ready: Callable[[], bool]
    run: Callable[[], object]


class CpuStream:
    """A `Stream` whose queue its device runs.

    An `inline` one stands for the calling thread, where torch runs its CPU operators.
    """

    def __init__(self, device: "CpuDevice", *, inline: bool) -> None:
        self._device = device
        self._inline = inline
        self.queue: deque[_Operation] = deque()

    @property
    def key(self) -> Hashable:
        return id(self)

    def submit(
        self, run: Callable[[], object], is_ready: Callable[[], bool] = lambda: True
    ) -> None:
        self.queue.append(_Operation(is_ready, run))
        self._device.advance(until=lambda: not (self._inline and self.queue))

    def record(self) -> CpuEvent:
        event = CpuEvent()
        self.submit(lambda: setattr(event, "done", True))
        return event

    def wait(self, event: CpuEvent) -> None:
        self.submit(lambda: None, lambda: event.done)

    def timestamp(self) -> float:
        return self._device.timestamp()

    def copy(
        self, target: torch.Tensor, target_at: int, source: torch.Tensor, source_at: int, size: int
    ) -> None:
        to, origin = target.narrow(0, target_at, size), source.narrow(0, source_at, size)
        self.submit(lambda: to.copy_(origin))

    def run_collective(self, call: Callable[..., Any]) -> None:
        # Each rank gets here at a moment of its own, so waiting must not hold the thread.
        work: list[Any] = []
        self.submit(lambda: work.append(call(async_op=True)))
        self.submit(lambda: work[0].wait(), lambda: work[0].is_completed())

    def write_flag(self, flag: torch.Tensor, value: int) -> None:
        self.submit(lambda: flag.fill_(value))

    def wait_for_zero(self, flag: torch.Tensor) -> None:
        self.submit(lambda: None, lambda: flag.item() == 0)

    def synchronize(self) -> None:
        self._device.advance(until=lambda: not self.queue)


class CpuDevice:
    """The `Device` without a GPU. `seed` decides the order in which its streams advance."""

    torch_device = torch.device("cpu")
    name = "CPU"
    # A CPU collective holds its thread until the slowest rank arrives.
    gate_patience_s = 10.0
    has_timings = avoids_gaps = False

    def __init__(self, seed: int = 0) -> None:
        self._random = random.Random(seed)
        self._eagerness = self._random.random() * 0.9
        self._current = CpuStream(self, inline=True)
        self._streams = [self._current]
        self._speeds = [1.0]
        self._limit = sys.maxsize

    def new_stream(self) -> CpuStream:
        self._streams.append(CpuStream(self, inline=False))
        self._speeds.append(10 ** self._random.uniform(-2, 2))
        return self._streams[-1]

    def current_stream(self) -> CpuStream:
        return self._current

    @contextmanager
    def on_stream(self, stream: CpuStream) -> Iterator[None]:
        previous, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = previous

    def unpack(self, tensors: Sequence[packing.Unpacking]) -> None:
        for tensor in tensors:
            self._current.submit(partial(_unpack, tensor))

    def advance(self, until: Callable[[], bool]) -> None:
        """Run queued work until the condition holds, and by chance a little more."""
        while not until():
            if not self._run_one():
                time.sleep(_IDLE_S)  # Only another rank or the watchdog can unblock a queue.
        while self._random.random() < self._eagerness and self._run_one():
            pass

    def synchronize(self) -> None:
        self.advance(until=lambda: not any(stream.queue for stream in self._streams))

    def _run_one(self) -> bool:
        weights = [
            speed if stream.queue and stream.queue[0].is_ready() else 0
            for stream, speed in zip(self._streams, self._speeds, strict=True)
        ]
        if not any(weights):
            return False
        self._random.choices(self._streams, weights)[0].queue.popleft().run()
        return True

    def upload(self, source: torch.Tensor) -> torch.Tensor:
        return source.clone()

    def pin(self, buffer: torch.Tensor) -> bool:
        return True  # No DMA engine reads the buffer, so there is nothing to lock.

    def is_done(self, event: CpuEvent) -> bool:
        return event.done

    def wait_for(self, future: Future[None]) -> None:
        self.advance(until=future.done)

    def limit(self, nbytes: int) -> None:
        self._limit = nbytes  # Only plans follow it.

    def avoid_gaps(self) -> None:
        pass

    def capacity_bytes(self) -> int:
        return self.free_bytes() + self.allocated_bytes()

    def free_bytes(self) -> int:
        return min(self._limit, psutil.virtual_memory().available)

    # torch keeps no such figures for the CPU.
    def allocated_bytes(self) -> int:
        return 0

    def take_peaks(self) -> tuple[int, int]:
        return 0, 0

    def timestamp(self) -> float:
        return time.perf_counter()

    def has_passed(self, moment: float) -> bool:
        return True

    def elapsed_ms(self, start: float, end: float) -> float:
        return (end - start) * 1e3

    def start_range(self, name: str) -> int:
        return 0  # NVTX comes with CUDA.

    def end_range(self, handle: int) -> None:
        pass


def _unpack(tensor: packing.Unpacking) -> None:
    if tensor.layout is None:
        tensor.out.copy_(tensor.packed)
    else:
        packing.unpack(tensor.packed, tensor.layout, tensor.out)
