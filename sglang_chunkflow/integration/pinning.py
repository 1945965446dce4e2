"""Decides how much host memory the DiT may pin, and leaves the rest to SGLang's components."""

from typing import Any

import torch
from sglang.multimodal_gen.runtime.managers.memory_managers.host_memory_budget import HostPinBudget

from sglang_chunkflow.device import host_memory
from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.store.shared_pool import HostPool


class PinLimit:
    """What a machine of `ranks` ranks may still pin: its available memory, less SGLang's reserve.

    It is measured for each buffer. SGLang's budget is one reading from before the first, which
    misses what packing frees, and on 0.5.23 takes a container's page cache for memory in use.
    """

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._reserve_bytes: int = HostPinBudget(host_memory.available_bytes()).reserve_bytes
        self._budget: Any = None
        self._pool: HostPool | None = None

    def set_budget(self, budget: Any) -> None:
        """SGLang's, from which encoders and VAEs pin. It gets this rank's share of the room."""
        if budget is not None and budget is not self._budget:
            self._budget = budget
            self._share(self._room_now())

    def set_pool(self, pool: HostPool) -> None:
        self._pool = pool
        pool.may_pin = lambda nbytes: self._room_after(nbytes) >= 0
        pool.on_growth = lambda nbytes: self._share(self._room_after(nbytes))

    def pin(self, device: Device, buffer: torch.Tensor) -> bool:
        """A pool has asked already."""
        if self._pool:
            return device.pin(buffer)
        room = self._room_after(buffer.nbytes)
        self._share(room)
        return room >= 0 and device.pin(buffer)

    def share_rest(self) -> None:
        """Every rank must call it, so that none measures while another is allocating."""
        if self._pool:
            self._pool.barrier()
        self._share(self._room_now())
        if self._pool:
            self._pool.barrier()

    def _room_now(self) -> int:
        return self._room_after(self._pool.unfilled_bytes() if self._pool else 0)

    def _room_after(self, nbytes: int) -> int:
        """Once buffers that have no pages yet have taken `nbytes`."""
        return host_memory.available_bytes() - self._reserve_bytes - nbytes

    def _share(self, room: int) -> None:
        if (budget := self._budget) is not None:
            spendable = max(0, room) // self._ranks
            budget.available_bytes = budget.reserve_bytes + budget.committed_bytes + spendable
