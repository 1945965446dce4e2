"""All the models that one rank streams. They share a link and a memory cap, and take turns."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from sglang_chunkflow.device import readiness
from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.planning import budget
from sglang_chunkflow.planning.residency import is_packed
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.stats import RankStats
from sglang_chunkflow.streaming.allotment import Allotment
from sglang_chunkflow.streaming.arbiter import Arbiter
from sglang_chunkflow.streaming.host_store import HostBlock
from sglang_chunkflow.streaming.link import Link
from sglang_chunkflow.streaming.lockstep import Lockstep
from sglang_chunkflow.streaming.model import StreamedModel
from sglang_chunkflow.streaming.pilot import Gather, Outlook, Pilot

logger = logging.getLogger(__name__)


@dataclass
class _Step:
    calls: int = 0
    guided: bool = False
    shared: bool = False
    used_bytes: int = 0
    sent_bytes: int = 0


class Streamer:
    """`yielding` provides the gate. Whether copies wait at it is then the pilot's choice."""

    def __init__(
        self, device: Device, settings: Settings, *, yielding: bool, gather: Gather = lambda o: [o]
    ) -> None:
        self.device, self.settings = device, settings
        self.models: list[StreamedModel] = []
        self._arbiter = Arbiter(device) if yielding else None
        self._pilot = Pilot(device, settings, gather, gated=yielding)
        self._link = Link(device, self._arbiter, self._pilot.choices.chunk_bytes)
        self._allotment = Allotment(device, settings)
        self._link_bytes_per_s = readiness.GUESSED_LINK_BYTES_PER_S
        self._branches = 1
        self._lockstep: Lockstep | None = None
        self._waiting_bytes = 0
        self._mentioned_own_guidance = False
        self._step, self._last_step = _Step(), _Step()
        self._totals = (0, 0)

    def add(self, blocks: Sequence[HostBlock], fixed_bytes: int) -> StreamedModel:
        """`fixed_bytes` are the model's other weights, which stay on the device."""
        self.models.append(StreamedModel(self._link, blocks))
        self._allotment.fixed_bytes += fixed_bytes
        return self.models[-1]

    def prepare(self) -> None:
        """Once every model is added: refuse settings that cannot run, and ready the device."""
        self._allotment.check_room(self.models)
        first = self.models[0]
        self._allotment.adopt(self._allotment.options(first, 0, 1)[0], first)
        stored = (s for model in self.models for block in model.blocks for s in block.stored)
        readiness.load_kernels(self.device, {s.layout.dtype for s in stored if s.layout})
        self._link_bytes_per_s = readiness.rough_link_bytes_per_s(self.device)

    @contextmanager
    def guided(self, branches: int, lockstep: Lockstep | None) -> Iterator[None]:
        """Around a step's passes. Without `lockstep` they can only run in turn."""
        self._branches, self._lockstep = branches, lockstep
        try:
            yield
        finally:
            self._branches, self._lockstep, self._step.guided = 1, None, True
            if lockstep and lockstep.held:  # The branch that it was held for has failed.
                self.models[lockstep.held[0]].leave(lockstep.held[1])

    def open(self, model: StreamedModel, hidden_bytes: int) -> None:
        """Make room for a run whose hidden states take `hidden_bytes`."""
        for other in self.models:
            other.close(keep_residents=other is model)
        leanest, raw = self._allotment.options(model, hidden_bytes, self._branches)
        outlook = Outlook(
            model=self.models.index(model),
            hidden_bytes=hidden_bytes,
            branches=self._branches,
            can_share=self._lockstep is not None,
            link_ms=1e3 * leanest.wire_bytes / self._link_bytes_per_s,
            raw_link_ms=1e3 * raw.wire_bytes / self._link_bytes_per_s,
        )
        self._pilot.start(outlook)
        self._steer()
        plan = leanest if self._pilot.choices.packed_residents else raw
        self._allotment.adopt(plan, model)
        model.open(plan, self._branches)
        self._step, self._waiting_bytes = _Step(), 0

    def enter(
        self, model: StreamedModel, block: int, *, lean: bool = False, input_bytes: int = 0
    ) -> None:
        self._step.calls += 1
        shared = False
        if self._lockstep and self._pilot.choices.lockstep:
            self._step.shared = True
            self._waiting_bytes = max(self._waiting_bytes, input_bytes * (self._branches - 1))
            shared = self._lockstep.wait_turn((self.models.index(model), block))
        model.enter(block, lean=lean, shared=shared)

    def leave(self, model: StreamedModel, block: int) -> None:
        if not (self._lockstep and self._lockstep.hold((self.models.index(model), block))):
            model.leave(block)

    def close(self, model: StreamedModel) -> None:
        """Free the buffers, and the residents too unless the device has plenty of room left."""
        self._pilot.stop()
        self._steer()
        model.close(keep_residents=True)
        if model.resident_bytes and self.device.free_bytes() < budget.IDLE_HEADROOM_BYTES:
            model.close(keep_residents=False)

    def pause(self) -> AbstractContextManager[None]:
        if self._link.arbiter and any(model.is_open for model in self.models):
            return self._link.arbiter.pause()
        return nullcontext()

    def end_step(self) -> None:
        step, self._step = self._step, _Step()
        used, sent = sum(model.used_bytes for model in self.models), self._link.sent_bytes
        step.used_bytes, step.sent_bytes = used - self._totals[0], sent - self._totals[1]
        self._totals, self._last_step = (used, sent), step
        if not step.guided and step.calls > sum(len(model.blocks) for model in self.models):
            self._mention_own_guidance()
        self._pilot.end_step(step.calls)
        self._steer()

    def report(self, stats: RankStats) -> None:
        plan, fixed_bytes = self._allotment.plan, self._allotment.fixed_bytes
        assert plan is not None, "`prepare` makes the first plan"
        blocks = [block for model in self.models for block in model.blocks]
        stats.active = True
        stats.yielding, stats.chunk_bytes = self._link.arbiter is not None, self._link.chunk_bytes
        stats.packed = any(is_packed(model.sizes) for model in self.models)
        stats.packed_residents = plan.packed_residents
        stats.lockstep, stats.lockstep_bytes = self._last_step.shared, self._waiting_bytes
        stats.tuning = self._pilot.is_tuning
        stats.host_bytes = sum(block.nbytes for block in blocks)
        stats.raw_host_bytes = sum(block.raw_bytes for block in blocks)
        stats.pinned_bytes = sum(block.nbytes for block in blocks if block.pinned)
        stats.fixed_bytes = fixed_bytes
        stats.resident_bytes, stats.buffer_bytes = plan.resident_bytes, plan.buffer_bytes
        stats.cache_bytes = plan.cache_bytes
        stats.weight_bytes = fixed_bytes + plan.device_bytes
        stats.idle_bytes = fixed_bytes + sum(model.held_bytes for model in self.models)
        stats.streamed_bytes_per_step = self._last_step.used_bytes
        stats.wire_bytes_per_step = self._last_step.sent_bytes
        stats.on_demand_loads = sum(model.on_demand_loads for model in self.models)
        if self._arbiter:
            stats.pauses, stats.gate_escapes = self._arbiter.pauses, self._arbiter.escapes

    def _mention_own_guidance(self) -> None:
        if self.settings.lockstep is not False and not self._mentioned_own_guidance:
            self._mentioned_own_guidance = True
            logger.warning(
                "ChunkFlow fetches each block for each pass of a step: this pipeline has a "
                "guidance loop of its own, which lockstep does not cover."
            )

    def _steer(self) -> None:
        choices = self._pilot.choices
        self._link.arbiter = self._arbiter if choices.yielding else None
        self._link.chunk_bytes = choices.chunk_bytes
