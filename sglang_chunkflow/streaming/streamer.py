"""All the models that one rank streams. They share a link and a memory cap, and take turns."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.planning import budget
from sglang_chunkflow.planning.residency import Plan, fit_plan
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.stats import RankStats
from sglang_chunkflow.streaming.arbiter import Arbiter
from sglang_chunkflow.streaming.host_store import HostBlock
from sglang_chunkflow.streaming.link import Link
from sglang_chunkflow.streaming.model import StreamedModel
from sglang_chunkflow.units import format_size

logger = logging.getLogger(__name__)


class Streamer:
    def __init__(self, device: Device, settings: Settings, *, yielding: bool) -> None:
        self.device = device
        self.models: list[StreamedModel] = []
        self._settings = settings
        self._arbiter = Arbiter(device) if yielding else None
        self._link = Link(device, self._arbiter, settings.chunk_size)
        self._fixed_bytes = 0
        self._plan: Plan | None = None
        self._totals = self._last_step = (0, 0)

    def add(self, blocks: Sequence[HostBlock], fixed_bytes: int) -> StreamedModel:
        """`fixed_bytes` are the model's other weights, which stay on the device."""
        self.models.append(StreamedModel(self._link, blocks))
        self._fixed_bytes += fixed_bytes
        return self.models[-1]

    def check_room(self) -> None:
        """Once every model is added, refuse settings that cannot run."""
        sizes = [model.sizes for model in self.models]
        budget.check_room(self._settings, self._fixed_bytes, self.device.free_bytes(), sizes)
        self._choose_plan(self.models[0], hidden_bytes=0)

    def open(self, model: StreamedModel, hidden_bytes: int) -> None:
        """Make room for a run whose hidden states take `hidden_bytes`."""
        for other in self.models:
            other.close(keep_residents=other is model)
        model.open(self._choose_plan(model, hidden_bytes))

    def close(self, model: StreamedModel) -> None:
        """Free the ring, and the residents too unless the device has plenty of room left."""
        model.close(keep_residents=True)
        if model.resident_bytes and self.device.free_bytes() < budget.IDLE_HEADROOM_BYTES:
            model.close(keep_residents=False)

    def pause(self) -> AbstractContextManager[None]:
        if self._arbiter and any(model.is_open for model in self.models):
            return self._arbiter.pause()
        return nullcontext()

    def end_step(self) -> None:
        used, sent = sum(model.used_bytes for model in self.models), self._link.sent_bytes
        self._last_step = (used - self._totals[0], sent - self._totals[1])
        self._totals = (used, sent)

    def report(self, stats: RankStats) -> None:
        assert self._plan is not None, "check_room makes the first plan"
        blocks = [block for model in self.models for block in model.blocks]
        stats.active = True
        stats.chunk_bytes = self._link.chunk_bytes
        stats.host_bytes = sum(block.nbytes for block in blocks)
        stats.pinned_bytes = sum(block.nbytes for block in blocks if block.pinned)
        stats.fixed_bytes = self._fixed_bytes
        stats.resident_bytes = self._plan.resident_bytes
        stats.buffer_bytes = self._plan.ring_bytes
        stats.weight_bytes = self._fixed_bytes + self._plan.device_bytes
        stats.idle_bytes = self._fixed_bytes + sum(model.held_bytes for model in self.models)
        stats.streamed_bytes_per_step, stats.wire_bytes_per_step = self._last_step
        stats.on_demand_loads = sum(model.on_demand_loads for model in self.models)
        if self._arbiter:
            stats.yielding = True
            stats.pauses, stats.gate_escapes = self._arbiter.pauses, self._arbiter.escapes

    def _choose_plan(self, model: StreamedModel, hidden_bytes: int) -> Plan:
        settings, fixed = self._settings, self._fixed_bytes
        free = self.device.free_bytes() + model.resident_bytes
        room = budget.block_budget(settings, model.sizes, fixed, free, hidden_bytes)
        plan = fit_plan(model.sizes, settings.resident, room)
        if plan != self._plan:
            logger.log(
                logging.INFO if plan.overlaps else logging.WARNING,
                "ChunkFlow keeps %s of block weights on the device, and streams %s through a %s "
                "ring.%s",
                *map(format_size, (plan.resident_bytes, plan.streamed_bytes, plan.ring_bytes)),
                "" if plan.overlaps else " It holds one block, so copies cannot overlap compute.",
            )
        self._plan = plan
        return plan
