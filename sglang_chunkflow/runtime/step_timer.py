"""The one record of a request's steps, for the residency search, trials, stats and measuring."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from sglang_chunkflow.device.protocol import Device, Timestamp
from sglang_chunkflow.fetch.trace import Mark, Trace
from sglang_chunkflow.planning.forecast import StepTimes
from sglang_chunkflow.planning.residency import Plan
from sglang_chunkflow.planning.residency_search import ResidencySearch

# Marks cost microseconds a block, so after the first two steps only one in this many has them.
TRACE_EVERY = 8


class Traffic(NamedTuple):
    """Bytes that blocks read from the buffers, and that came by the link, other ranks and disk."""

    used: int = 0
    sent: int = 0
    gathered: int = 0
    read: int = 0


class Conditions(NamedTuple):
    """What a typical step ran under, and the search that its time is to inform."""

    search: ResidencySearch
    plan: Plan
    # How often it fetched each block.
    passes: int
    # The room beside the plan, or `None` if encoders could have no residents in it.
    room_beside: int | None


@dataclass(eq=False)
class Step:
    """One denoising step. Without a `start`, it stands for blocks that run outside any step."""

    start: Timestamp = None
    end: Timestamp = None
    # `None` for a step that is only timed as a whole.
    marks: list[Mark] | None = None
    block_calls: int = 0
    # `None` unless its passes ran as guidance branches.
    branches: int | None = None
    in_lockstep: bool = False
    # How many requests it served, and the pixels of all their passes.
    requests: int = 1
    pixels: int = 0
    traffic: Traffic = field(default_factory=Traffic)
    conditions: Conditions | None = None
    # Once the device has got through it and it has been read.
    times: StepTimes | None = None


class StepTimer:
    """One request's steps, timed in stream order. Only `read` with `wait` waits for the device."""

    def __init__(self, device: Device, trace: Trace) -> None:
        self.steps: list[Step] = []
        self.current, self.last = Step(), Step()
        self._device, self._trace = device, trace
        self._unread: deque[Step] = deque()
        trace.marks = None

    @property
    def in_step(self) -> bool:
        return self.current.start is not None

    def begin_step(self, *, follows: bool = True, traced: bool = False) -> None:
        """A step that `follows` the last one starts at its end, so that no time is lost."""
        count = len(self.steps)
        start = self.steps[-1].end if follows and count else self._device.timestamp()
        traced = traced or self._trace.nvtx or count == 0 or count % TRACE_EVERY == 1
        self.current = Step(start, marks=[] if traced else None)
        self._trace.marks = self.current.marks

    def restart_step(self) -> None:
        """Other requests have used the device since it began."""
        if self.in_step and not self.current.block_calls:
            self.begin_step(follows=False, traced=self.current.marks is not None)

    def end_step(self) -> Step:
        """One that was shared has ended already."""
        self.last, self.current, self._trace.marks = self.current, Step(), None
        if self.last.start is not None:
            if self.last.end is None:
                self.last.end = self._device.timestamp()
            self.steps.append(self.last)
            self._unread.append(self.last)
        return self.last

    def drop_step(self) -> None:
        """For one that was cut short."""
        self.current, self._trace.marks = Step(), None

    def read(self, *, wait: bool) -> Iterator[Step]:
        """The steps that have newly finished on the device, with their `times`."""
        while self._unread and (wait or self._has_finished(self._unread[0])):
            step = self._unread.popleft()
            step.times = self._times_of(step)
            yield step

    def _has_finished(self, step: Step) -> bool:
        """Whether reading it would not wait. Its last copies are for the next step, and may."""
        last_ends = {mark.stream.key: mark.end for mark in step.marks or ()}
        return all(map(self._device.has_passed, [step.end, *last_ends.values()]))

    def _times_of(self, step: Step) -> StepTimes:
        ms: dict[str, float] = defaultdict(float)
        nbytes: dict[str, int] = defaultdict(int)
        for mark in step.marks or ():
            elapsed = self._device.elapsed_ms(mark.start, mark.end)
            ms[mark.kind] += elapsed
            ms["paused"] += elapsed * mark.pauses
            nbytes[mark.kind] += mark.nbytes
        return StepTimes(
            self._device.elapsed_ms(step.start, step.end),
            wait_ms=ms["wait"],
            unpack_ms=ms["unpack"],
            collective_ms=ms["collective"],
            paused_ms=ms["paused"],
            copy_ms=ms["copy"],
            copied_bytes=nbytes["copy"],
            unpacked_bytes=nbytes["unpack"],
        )
