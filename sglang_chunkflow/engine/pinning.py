"""Books the DiT's pinned memory against SGLang's budget, which each rank takes for its own."""

from typing import Any

import torch

from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.streaming.pool import HostPool


def pin(device: Device, budget: Any | None, pool: HostPool | None, buffer: torch.Tensor) -> bool:
    """No budget means no pinning. A pool has asked the budget already."""
    if budget is None or pool is not None:
        return budget is not None and device.pin(buffer)
    if buffer.nbytes > budget.spendable_bytes or not device.pin(buffer):
        return False
    budget.request(component_name="ChunkFlow", weight_bytes=buffer.nbytes)
    budget.track_storage(buffer.untyped_storage())
    return True


def share_budget(pool: HostPool | None, budget: Any | None) -> None:
    """Makes it the machine's: the pool counts once, and the ranks split the rest for encoders.

    Call it before the pool grows, and again after.
    """
    if pool is None or budget is None:
        return
    reserve = vars(budget).setdefault("_chunkflow_reserve", budget.reserve_bytes)
    total, ranks = budget.available_bytes - reserve, pool.ranks
    streamed = pool.held_bytes(only_pinned=True)

    def may_pin(nbytes: int) -> bool:
        return nbytes + ranks * budget.committed_bytes <= total

    def book(nbytes: int) -> None:
        # Past the budget, the pool unpins the bases and spares that it has grown by.
        own = max(0, total - (nbytes if may_pin(nbytes) else streamed)) // ranks
        budget.reserve_bytes = budget.available_bytes - own

    pool.may_pin, pool.on_growth = may_pin, book
    book(streamed)
