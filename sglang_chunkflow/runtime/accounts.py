"""Reads a trace: where a step's time went, and a request's."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.fetch.trace import TracedStep
from sglang_chunkflow.planning.forecast import StepTimes
from sglang_chunkflow.stats import Breakdown, Span

_TIMELINE_BLOCKS, _MAX_TIMELINE_SPANS = 3, 200
_PARTS = ("wait_ms", "unpack_ms", "collective_ms", "paused_ms")


def has_finished(device: Device, step: TracedStep) -> bool:
    """Whether reading it would not wait. Its last copies are for the next step, and may."""
    last_ends = {mark.stream.key: mark.end for mark in step.marks or ()}
    return all(map(device.has_passed, [step.end, *last_ends.values()]))


def step_times(device: Device, step: TracedStep) -> StepTimes:
    ms: dict[str, float] = defaultdict(float)
    nbytes: dict[str, int] = defaultdict(int)
    for mark in step.marks or ():
        elapsed = device.elapsed_ms(mark.start, mark.end)
        ms[mark.kind] += elapsed
        ms["paused"] += elapsed * mark.pauses
        nbytes[mark.kind] += mark.nbytes
    return StepTimes(
        device.elapsed_ms(step.start, step.end),
        wait_ms=ms["wait"],
        unpack_ms=ms["unpack"],
        collective_ms=ms["collective"],
        paused_ms=ms["paused"],
        copy_ms=ms["copy"],
        copied_bytes=nbytes["copy"],
        unpacked_bytes=nbytes["unpack"],
    )


def breakdown(
    steps: Sequence[TracedStep], times: Sequence[StepTimes], wire_bytes: int, bytes_per_s: float
) -> Breakdown:
    """Steps without marks are divided like those with them. The first is not, as it differs."""
    first, later = times[0], times[1:]
    traced = [each for step, each in zip(steps[1:], later, strict=True) if step.marks is not None]
    later_ms, traced_ms = (sum(each.step_ms for each in some) for some in (later, traced))
    scale = later_ms / traced_ms if traced_ms else 0
    wait_ms, unpack_ms, collective_ms, paused_ms = (
        getattr(first, part) + scale * sum(getattr(each, part) for each in traced)
        for part in _PARTS
    )
    total_ms = first.step_ms + later_ms
    # Collectives on a side stream overlap the other parts.
    collective_ms = min(collective_ms, total_ms - wait_ms - unpack_ms)
    return Breakdown(
        steps=len(times),
        total_ms=total_ms,
        compute_ms=total_ms - wait_ms - unpack_ms - collective_ms,
        wait_ms=wait_ms,
        unpack_ms=unpack_ms,
        collective_ms=collective_ms,
        paused_ms=paused_ms,
        wire_bytes=wire_bytes,
        link_use=1e3 * wire_bytes / bytes_per_s / total_ms if total_ms else 0,
        step_ms=statistics.median(each.step_ms for each in later or times),
    )


def timeline(device: Device, step: TracedStep) -> list[Span]:
    """From the wait for a block in the middle of the step to the wait for a later one."""
    spans = [
        Span(m.kind, m.block, *(device.elapsed_ms(step.start, at) for at in (m.start, m.end)))
        for m in step.marks or ()
    ]
    waits = [span for span in spans if span.kind == "wait"]
    starts = [w.start_ms for i, w in enumerate(waits) if not i or waits[i - 1].block != w.block]
    first = max(0, (len(starts) - _TIMELINE_BLOCKS) // 2)
    starts.append(device.elapsed_ms(step.start, step.end))
    start, end = starts[first], starts[min(first + _TIMELINE_BLOCKS, len(starts) - 1)]
    shown = [
        replace(span, start_ms=max(start, span.start_ms), end_ms=min(end, span.end_ms))
        for span in spans
        if span.start_ms < end and (span.end_ms > start or span.start_ms == start)
    ]
    return sorted(shown, key=lambda span: span.start_ms)[:_MAX_TIMELINE_SPANS]
