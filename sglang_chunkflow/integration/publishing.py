"""A finished request's breakdown, as one log line and as Prometheus metrics."""

import logging
from functools import cache
from typing import Any

from sglang_chunkflow.planning.residency import Plan
from sglang_chunkflow.runtime.streamer import Streamer
from sglang_chunkflow.stats import Breakdown
from sglang_chunkflow.units import format_size

logger = logging.getLogger(__name__)

_PREFIX = "sglang:chunkflow_"


def publish(streamer: Streamer, breakdown: Breakdown, rank: int, *, metrics: bool) -> None:
    logger.info("ChunkFlow, rank %d: %s", rank, describe(breakdown, streamer.plan))
    if metrics:
        _export(breakdown, streamer.plan, str(rank))


def describe(times: Breakdown, plan: Plan) -> str:
    predicted = times.predicted_step_ms
    return (
        f"{times.steps} steps in {times.total_ms:.0f} ms: compute {times.compute_ms:.0f}, "
        f"waiting for weights {times.wait_ms:.0f}, unpacking {times.unpack_ms:.0f}, "
        f"collectives {times.collective_ms:.0f}. Copies paused {times.paused_ms:.0f} ms; "
        f"link {times.link_use:.0%} used. Plan: {format_size(plan.resident_bytes)} resident"
        f"{', packed' if plan.packed_residents else ''}, {format_size(plan.wire_bytes)} a pass; "
        f"a step took {times.step_ms:.1f} ms, "
        + ("with no prediction yet." if predicted is None else f"predicted {predicted:.1f}.")
    )


@cache
def _metric(name: str, meaning: str, *labels: str) -> Any:
    """SGLang's `/metrics` merges the files that each process writes."""
    # Imported late: it chooses its storage on import, once SGLang has named the folder.
    from prometheus_client import Counter, Gauge

    if name.endswith("_total"):
        return Counter(_PREFIX + name, meaning, ("rank", *labels))
    return Gauge(_PREFIX + name, meaning, ("rank", *labels), multiprocess_mode="mostrecent")


def _export(times: Breakdown, plan: Plan, rank: str) -> None:
    parts = _metric("denoise_seconds_total", "Denoising time, by where it went.", "part")
    for part in ("compute", "wait", "unpack", "collective"):
        parts.labels(rank, part).inc(max(0, getattr(times, f"{part}_ms")) / 1e3)
    for name, meaning, amount in (
        ("requests_total", "Requests that finished.", 1),
        ("steps_total", "Their denoising steps.", times.steps),
        ("paused_seconds_total", "Time that copies stood at the gate.", times.paused_ms / 1e3),
        ("wire_bytes_total", "Bytes that requests sent over the link.", times.wire_bytes),
    ):
        _metric(name, meaning).labels(rank).inc(amount)
    predicted_ms = times.predicted_step_ms or float("nan")
    for name, meaning, value in (
        ("link_use_ratio", "The share of the link that the latest request used.", times.link_use),
        ("resident_bytes", "Its resident block weights.", plan.resident_bytes),
        ("step_seconds", "Its median step.", times.step_ms / 1e3),
        ("predicted_step_seconds", "The step that its plan was to give.", predicted_ms / 1e3),
    ):
        _metric(name, meaning).labels(rank).set(value)
