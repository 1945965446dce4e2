"""Marks steps, and the parts of some of them, in stream order. It never waits for the device."""

from dataclasses import dataclass

from sglang_chunkflow.device.protocol import Device, Stream, Timestamp
from sglang_chunkflow.stats import SpanKind

# Marks cost microseconds a block, so after the first two steps only one in this many has them.
TRACE_EVERY = 8


@dataclass(eq=False)
class Mark:
    kind: SpanKind
    block: int
    stream: Stream
    start: Timestamp
    profiler_range: int | None
    end: Timestamp = None
    nbytes: int = 0
    # A collective that shut the gate.
    pauses: bool = False


@dataclass(eq=False)
class TracedStep:
    start: Timestamp
    # `None` for a step that is only timed as a whole.
    marks: list[Mark] | None
    end: Timestamp = None


class Trace:
    """With `nvtx`, every step is traced, and each mark is also a range for a profiler."""

    def __init__(self, device: Device, *, nvtx: bool = False) -> None:
        self.steps: list[TracedStep] = []
        self._device, self._nvtx = device, nvtx
        self._step: TracedStep | None = None

    @property
    def is_on(self) -> bool:
        return self._step is not None and self._step.marks is not None

    def clear(self) -> None:
        self.steps, self._step = [], None

    def begin_step(self, *, follows: bool, wanted: bool) -> None:
        """A step that `follows` the last one starts at its end, so that no time is lost."""
        count = len(self.steps)
        start = self.steps[-1].end if follows and count else self._device.timestamp()
        traced = wanted or self._nvtx or count == 0 or count % TRACE_EVERY == 1
        self._step = TracedStep(start, [] if traced else None)

    def end_step(self) -> TracedStep | None:
        step, self._step = self._step, None
        if step is not None:
            step.end = self._device.timestamp()
            self.steps.append(step)
        return step

    def begin(
        self, kind: SpanKind, block: int, stream: Stream, at: Timestamp = None
    ) -> Mark | None:
        if not self.is_on:
            return None
        handle = None
        if self._nvtx:
            handle = self._device.start_range(f"ChunkFlow {kind}, block {block}")
        return Mark(kind, block, stream, stream.timestamp() if at is None else at, handle)

    def end(self, mark: Mark | None, nbytes: int = 0) -> None:
        if mark is None:
            return
        mark.end, mark.nbytes = mark.stream.timestamp(), nbytes
        if mark.profiler_range is not None:
            self._device.end_range(mark.profiler_range)
        if self._step is not None and self._step.marks is not None:
            self._step.marks.append(mark)
