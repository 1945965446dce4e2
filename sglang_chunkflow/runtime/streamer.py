"""All the models that one rank streams. They share a link and a memory cap, and take turns."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from operator import sub

from sglang_chunkflow.device import readiness
from sglang_chunkflow.device.peaks import Peaks
from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.fetch.copy_stream import CopyStream
from sglang_chunkflow.fetch.gate import Gate
from sglang_chunkflow.fetch.model import StreamedModel
from sglang_chunkflow.fetch.shard_group import ShardGroup
from sglang_chunkflow.fetch.trace import Trace
from sglang_chunkflow.planning.residency import Plan, is_packed
from sglang_chunkflow.runtime.activation_memory import ActivationMemory
from sglang_chunkflow.runtime.autotuner import Autotuner, Gather
from sglang_chunkflow.runtime.lockstep import Lockstep
from sglang_chunkflow.runtime.memory_manager import MemoryManager
from sglang_chunkflow.runtime.planner import Planner
from sglang_chunkflow.runtime.rank_sync import RankSync
from sglang_chunkflow.runtime.step_timer import StepTimer
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.stats import Breakdown, RankStats
from sglang_chunkflow.store.host_block import HostBlock

logger = logging.getLogger(__name__)


@dataclass
class _Step:
    calls: int = 0
    guided: bool = False
    branches: int = 1
    shared: bool = False
    used_bytes: int = 0
    sent_bytes: int = 0
    gathered_bytes: int = 0


class Streamer:
    """`yielding` provides the gate. Whether copies wait at it is then the pilot's choice."""

    def __init__(
        self,
        device: Device,
        settings: Settings,
        *,
        yielding: bool,
        gather: Gather = lambda own: [own],
        peaks: Peaks | None = None,
        nvtx: bool = False,
        peers: ShardGroup | None = None,
    ) -> None:
        self.device, self.settings = device, settings
        self.models: list[StreamedModel] = []
        self._gate = Gate(device) if yielding else None
        self._pilot = Autotuner(device, settings, gather, gated=yielding)
        self._trace = Trace(device, nvtx=nvtx)
        self._link = CopyStream(device, self._gate, self._pilot.choices.chunk_bytes, self._trace)
        self._ledger = StepTimer(self._link)
        headroom = ActivationMemory(device, peaks or Peaks(device))
        self._allotment = Planner(device, settings, self.models, headroom)
        self._accord = RankSync(peers)
        self._steward = MemoryManager(
            device, self.models, self._allotment, headroom, self._pilot, self._ledger, self._accord
        )
        # Only a run's first step sizes its blocks' inputs, which takes the host's time.
        self.wants_input_bytes = False
        self._block = 0
        self._in_collective = False
        self._branches = 1
        self._lockstep: Lockstep | None = None
        self._waiting_bytes = 0
        self._mentioned_own_guidance = False
        self._step, self._last_step = _Step(), _Step()
        self._totals = (0, 0, 0)

    @property
    def plan(self) -> Plan:
        """The latest run's."""
        assert self._allotment.plan is not None, "`prepare` makes the first plan"
        return self._allotment.plan

    @property
    def fixed_bytes(self) -> int:
        return self._allotment.fixed_bytes

    @property
    def reserved_bytes(self) -> int:
        return self._allotment.reserved_bytes

    def add(self, blocks: Sequence[HostBlock], fixed_bytes: int) -> StreamedModel:
        """`fixed_bytes` are the model's other weights, which stay on the device."""
        self.models.append(StreamedModel(self._link, blocks))
        self._allotment.fixed_bytes += fixed_bytes
        return self.models[-1]

    def prepare(self) -> None:
        """Once every model is added: refuse settings that cannot run, and ready the device."""
        self._allotment.prepare()
        self._ledger.link_bytes_per_s = readiness.rough_link_bytes_per_s(self.device)
        stored = (s for model in self.models for block in model.blocks for s in block.stored)
        readiness.load_kernels(self.device, {s.layout.dtype for s in stored if s.layout})

    def reserve(self, nbytes: int) -> None:
        """Leave this much of the cap to others. Call it before a pass's first block."""
        if nbytes != self._allotment.reserved_bytes:
            self._allotment.reserved_bytes = nbytes
            self.end_run()  # The next block plans anew.

    def begin_request(self, size: int, frame: int = 1, *, is_warm_up: bool = False) -> None:
        """`size` is its pixels, and `frame` those of one frame of each output."""
        self._steward.begin_request(size, frame, is_warm_up=is_warm_up)
        self._ledger.begin_request()
        self._totals = self._count_bytes()

    def end_request(self) -> Breakdown | None:
        self.end_run()
        breakdown = self._ledger.end_request()
        self._steward.end_request()
        return breakdown

    def fail_request(self, *, out_of_memory: bool) -> None:
        self._pilot.stop()
        self._steer()
        self._trace.clear()
        self._steward.fail_request(out_of_memory=out_of_memory)

    def cancel_request(self) -> None:
        """Its steps count towards `auto`, but not its peaks of memory, which were cut short."""
        self.end_run()
        self.device.current_stream().synchronize()
        self._ledger.read_finished()
        self._steward.fail_request(out_of_memory=False)
        self._steward.end_request()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Around work that the other ranks have no part in. No run may be open as it begins."""
        self._pilot.is_alone = self._accord.is_alone = True
        try:
            yield
        finally:
            self._pilot.is_alone = self._accord.is_alone = False
            self.end_run()

    @contextmanager
    def guided(self, branches: int, lockstep: Lockstep | None) -> Iterator[None]:
        """Around a step's passes. Without `lockstep` they can only run in turn."""
        self._branches, self._lockstep = branches, lockstep
        try:
            yield
        finally:
            self._branches, self._lockstep, self._step.guided = 1, None, True
            self._step.branches = branches
            if lockstep and lockstep.held:  # The branch that it was held for has failed.
                self.models[lockstep.held[0]].leave(lockstep.held[1])

    def open(self, model: StreamedModel, hidden_bytes: int) -> None:
        """Make room for a run whose hidden states take `hidden_bytes`."""
        self._steward.open(model, hidden_bytes, self._branches, self._lockstep is not None)
        self._steer()
        self._step, self._waiting_bytes, self.wants_input_bytes = _Step(), 0, True

    def enter(
        self, model: StreamedModel, block: int, *, skip_cached: bool = False, input_bytes: int = 0
    ) -> None:
        self._step.calls += 1
        shared = False
        if self._lockstep and self._pilot.choices.lockstep:
            self._step.shared = True
            self._waiting_bytes = max(self._waiting_bytes, input_bytes * (self._branches - 1))
            shared = self._lockstep.wait_turn((self.models.index(model), block))
        self._block = block
        model.enter(block, skip_cached=skip_cached, shared=shared)

    def leave(self, model: StreamedModel, block: int) -> None:
        if not (self._lockstep and self._lockstep.hold((self.models.index(model), block))):
            model.leave(block)

    def close(self, model: StreamedModel) -> None:
        self._pilot.stop()
        self._steer()
        self._steward.close(model)

    def end_run(self) -> None:
        """Close whichever model is open."""
        for model in self.models:
            if model.is_open:
                self.close(model)

    @contextmanager
    def pause(self, *, timed: bool = True) -> Iterator[None]:
        """Around a collective. One that runs beside compute is not `timed` as part of the step."""
        if not any(model.is_open for model in self.models):
            yield
            return
        gate, is_inner, mark = self._link.gate, self._in_collective, None
        if timed and not is_inner and self._trace.is_on:
            mark = self._trace.begin("collective", self._block, self.device.current_stream())
        self._in_collective = True
        try:
            with gate.pause() if gate else nullcontext():
                yield
        finally:
            self._in_collective = is_inner
            if mark:
                mark.pauses = gate is not None
                self._trace.end(mark)

    def begin_step(self) -> None:
        steward = self._steward
        self._trace.begin_step(follows=steward.turn is not None, wanted=steward.wants_timings)

    def end_step(self) -> None:
        step, self._step = self._step, _Step()
        totals = self._count_bytes()
        step.used_bytes, step.sent_bytes, step.gathered_bytes = map(sub, totals, self._totals)
        self._totals, self._last_step, self.wants_input_bytes = totals, step, False
        if not step.guided and step.calls > sum(len(model.blocks) for model in self.models):
            self._mention_own_guidance()
        self._steward.end_step(step.calls, self._count_passes(step))
        self._pilot.end_step(step.calls)
        self._steer()

    def report(self, stats: RankStats, *, timeline: bool = True) -> None:
        plan, fixed_bytes = self.plan, self._allotment.fixed_bytes
        blocks = [block for model in self.models for block in model.blocks]
        stats.active = True
        stats.yielding, stats.chunk_bytes = self._link.gate is not None, self._link.chunk_bytes
        stats.packed = any(is_packed(model.sizes) for model in self.models)
        stats.packed_residents = plan.packed_residents
        stats.lockstep, stats.lockstep_bytes = self._last_step.shared, self._waiting_bytes
        stats.tuning = self._pilot.is_tuning or self._steward.was_sizing
        stats.last_request = self._ledger.last_request(timeline=timeline)
        stats.host_bytes = sum(block.nbytes for block in blocks)
        stats.raw_host_bytes = sum(block.raw_bytes for block in blocks)
        stats.pinned_bytes = sum(block.nbytes for block in blocks if block.pinned)
        stats.shared_host_bytes = sum(block.nbytes for block in blocks if block.is_shared)
        stats.fixed_bytes = fixed_bytes
        stats.resident_bytes, stats.buffer_bytes = plan.resident_bytes, plan.buffer_bytes
        stats.cache_bytes = plan.cache_bytes
        stats.weight_bytes = fixed_bytes + plan.device_bytes
        stats.idle_bytes = fixed_bytes + sum(model.held_bytes for model in self.models)
        stats.streamed_bytes_per_step = self._last_step.used_bytes
        stats.wire_bytes_per_step = self._last_step.sent_bytes
        stats.gathered_bytes_per_step = self._last_step.gathered_bytes
        stats.shards = self._accord.peers.size if self._accord.peers else 1
        stats.on_demand_loads = sum(model.on_demand_loads for model in self.models)
        if self._gate:
            stats.pauses, stats.gate_escapes = self._gate.pauses, self._gate.escapes

    def _count_bytes(self) -> tuple[int, int, int]:
        used = sum(model.used_bytes for model in self.models)
        return used, self._link.sent_bytes, self._link.gathered_bytes

    def _count_passes(self, step: _Step) -> int:
        """How often the step fetched each block."""
        turn = self._steward.turn
        calls = round(step.calls / len(turn.model.blocks)) if turn else 1
        return max(1, calls // (step.branches if step.shared else 1))

    def _mention_own_guidance(self) -> None:
        if self.settings.lockstep is not False and not self._mentioned_own_guidance:
            self._mentioned_own_guidance = True
            logger.warning(
                "ChunkFlow fetches each block for each pass of a step: this pipeline has a "
                "guidance loop of its own, which lockstep does not cover."
            )

    def _steer(self) -> None:
        choices = self._pilot.choices
        self._link.gate = self._gate if choices.yielding else None
        self._link.chunk_bytes = choices.chunk_bytes
