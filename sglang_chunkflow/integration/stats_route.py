"""`GET /v1/chunkflow/stats`, in the HTTP process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import HTTPException
from sglang.multimodal_gen.runtime.scheduler_client import async_scheduler_client

from sglang_chunkflow.integration.activation import activation_of
from sglang_chunkflow.integration.plugin import Original
from sglang_chunkflow.integration.stats_store import (
    AddressRequest,
    Entry,
    RefreshRequest,
    StatsStore,
)
from sglang_chunkflow.stats import STATS_ROUTE

_POLL_S = 0.02
# Only a replica in which a rank is stuck takes this long.
_TIMEOUT_S = 60


def create_app(original: Original, server_args: Any, *args: Any, **kwargs: Any) -> Any:
    app = original(server_args, *args, **kwargs)
    if activation_of(server_args) is None:
        return app
    readers = [ReplicaReader(endpoint) for endpoint in server_args.scheduler_endpoints]
    stock_lifespan = app.router.lifespan_context

    @asynccontextmanager
    async def lifespan(app: Any) -> AsyncIterator[Any]:
        async with stock_lifespan(app) as state:
            # Now, since the question would wait behind any request.
            await asyncio.gather(*(reader.connect() for reader in readers))
            yield state

    app.router.lifespan_context = lifespan

    @app.get(STATS_ROUTE)
    async def chunkflow_stats() -> dict[str, Any]:
        """ChunkFlow's memory, traffic and pauses on every rank."""
        try:
            replicas = await asyncio.gather(*(reader.read() for reader in readers))
        except (RuntimeError, TimeoutError) as error:
            raise HTTPException(status_code=503, detail=str(error)) from error
        return {"ranks": [figures for replica in replicas for figures in replica]}

    return app


class ReplicaReader:
    """Reads one replica's figures: fresh ones if it is idle, and its latest if it is busy."""

    _store: StatsStore
    _ranks: list[int]

    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint

    async def connect(self) -> None:
        reply = await self._ask(AddressRequest())
        self._store = await asyncio.to_thread(StatsStore.connect, *reply["address"])
        self._ranks = reply["ranks"]

    async def read(self) -> list[dict[str, Any] | None]:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                await self._refresh_unless_busy()
                entries = await self._read_when_level()
        except TimeoutError:
            raise TimeoutError(f"The ranks {self._ranks} did not all answer in time.") from None
        if errors := [entry.error for entry in entries if entry.error]:
            raise RuntimeError(errors[0])
        return [entry.figures for entry in entries]

    async def _refresh_unless_busy(self) -> None:
        if await self._is_busy():
            return
        refresh = asyncio.create_task(self._ask(RefreshRequest()))
        try:
            while not (await asyncio.wait([refresh], timeout=_POLL_S))[0]:
                if await self._is_busy():  # A request got there first.
                    return
            refresh.result()
        finally:
            refresh.cancel()

    async def _read_when_level(self) -> list[Entry]:
        """The first rank alone replies to clients, and may do so before the others finish."""
        _, entries = await self._read_store()
        wanted = entries[0].progress
        while any(entry.progress < wanted for entry in entries):
            await asyncio.sleep(_POLL_S)
            _, entries = await self._read_store()
        return entries

    async def _is_busy(self) -> bool:
        return (await self._read_store())[0]

    async def _read_store(self) -> tuple[bool, list[Entry]]:
        # A rank that has died stays busy.
        if reason := async_scheduler_client.failure_reason:
            raise RuntimeError(reason)
        return await asyncio.to_thread(self._store.read, self._ranks)

    async def _ask(self, request: object) -> Any:
        # `forward` would pick any replica.
        reply = await async_scheduler_client._forward_one(self._endpoint, request, None)
        if reply.error:
            raise RuntimeError(reply.error)
        return reply.output
