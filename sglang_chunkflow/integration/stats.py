"""`GET /v1/chunkflow/stats`: the HTTP process asks each replica, whose ranks pool their figures."""

import asyncio
import logging
from dataclasses import asdict
from functools import cache
from typing import Any

import torch.distributed
from fastapi import HTTPException
from sglang.multimodal_gen.runtime.distributed import get_replica_group
from sglang.multimodal_gen.runtime.pipelines_core.schedule_batch import OutputBatch
from sglang.multimodal_gen.runtime.scheduler_client import async_scheduler_client

from sglang_chunkflow.integration import weight_sizes
from sglang_chunkflow.integration.activation import activation_of
from sglang_chunkflow.integration.plugin import Original
from sglang_chunkflow.integration.worker import Worker
from sglang_chunkflow.planning.residency import Plan
from sglang_chunkflow.stats import STATS_ROUTE, Breakdown, RankStats
from sglang_chunkflow.units import format_size

logger = logging.getLogger(__name__)

_PREFIX = "sglang:chunkflow_"


class StatsRequest:
    """Reaches every rank of a replica, in turn with its other requests."""


def create_app(original: Original, server_args: Any, *args: Any, **kwargs: Any) -> Any:
    app = original(server_args, *args, **kwargs)
    if activation_of(server_args) is None:
        return app

    async def ask(endpoint: str) -> list[dict[str, Any]]:
        # `forward` would pick a single replica.
        reply = await async_scheduler_client._forward_one(endpoint, StatsRequest(), None)
        if reply.error:
            raise RuntimeError(reply.error)
        return reply.output["ranks"]

    @app.get(STATS_ROUTE)
    async def chunkflow_stats() -> dict[str, Any]:
        """ChunkFlow's memory, traffic and pauses on every rank."""
        try:
            replicas = await asyncio.gather(*map(ask, server_args.scheduler_endpoints))
        except (RuntimeError, TimeoutError) as error:
            raise HTTPException(status_code=503, detail=str(error)) from error
        return {"ranks": [entry for replica in replicas for entry in replica]}

    return app


def answer_requests(rank: Worker, scheduler: Any) -> None:
    def answer(_: list[StatsRequest]) -> Any:
        replica = get_replica_group()
        entries = [asdict(_collect(rank, scheduler.worker))] * replica.world_size
        if replica.world_size > 1:
            torch.distributed.all_gather_object(entries, entries[0], group=replica.cpu_group)
        return OutputBatch(output={"ranks": entries})

    scheduler.request_handlers[StatsRequest] = answer


def _collect(rank: Worker, worker: Any) -> RankStats:
    stats = RankStats(rank=worker.rank, device=rank.device.name)
    dits = weight_sizes.dits(worker.pipeline.modules)
    for name, model in dits.items():
        stats.block_lists += weight_sizes.block_lists(name, model)
    if rank.exchange:
        stats.exchange = rank.exchange.report()
    if rank.meter:
        stats.measured = rank.meter.read()
    if rank.streamer:
        rank.streamer.report(stats)
    elif rank.meter:
        stats.fixed_bytes = sum(map(weight_sizes.stock_fixed_bytes, dits.values()))
        # The meter looks at each prefetch, and with every layer permanent there is none.
        held = sum(map(weight_sizes.stock_loaded_bytes, dits.values()))
        stats.weight_bytes = stats.fixed_bytes + max(held, rank.meter.stock_block_bytes)
    return stats


def publish(rank: Worker, gpu_worker: Any, breakdown: Breakdown | None, requests: int) -> None:
    """After every batch of `requests`. A warm-up, or one that failed, has no `breakdown`."""
    if breakdown is None or rank.streamer is None:
        return
    plan = rank.streamer.plan
    logger.info("ChunkFlow, rank %d: %s", gpu_worker.rank, describe(breakdown, plan))
    if rank.server_args.enable_metrics:
        _export(breakdown, plan, str(gpu_worker.rank))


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
