"""`GET /v1/chunkflow/stats`: the HTTP process asks each replica, whose ranks pool their figures."""

import asyncio
from dataclasses import asdict
from typing import Any

import torch.distributed
from fastapi import HTTPException
from sglang.multimodal_gen.runtime.distributed import get_replica_group
from sglang.multimodal_gen.runtime.pipelines_core.schedule_batch import OutputBatch
from sglang.multimodal_gen.runtime.scheduler_client import async_scheduler_client

from sglang_chunkflow.integration import weight_sizes
from sglang_chunkflow.integration.activation import activation_of
from sglang_chunkflow.integration.plugin import Original
from sglang_chunkflow.integration.ulysses.state import current_session
from sglang_chunkflow.integration.worker import Worker
from sglang_chunkflow.stats import STATS_ROUTE, RankStats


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
    if session := current_session():
        stats.exchange = session.report()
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
