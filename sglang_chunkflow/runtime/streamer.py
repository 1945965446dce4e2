"""One rank's whole loop: request, component run, step, block.

begin_request                   make room for the encoders, which stream through `encoders`
    begin_step
        enter(block)            open a run, or plan again if the inputs have grown; bind weights
        leave(block)            give the room back, and fetch further ahead
    end_step                    record its time; move to a better plan
    end_run                     make room for the VAE
end_request                     learn
idle                            preload what another such request would start with; free host copies

With several in flight, `request` is the one whose code is running, and `shared_step` runs a step of
each at once. Only one at a time holds the device: it has the open run, and is being measured.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import sub
from typing import Any

from sglang_chunkflow.device import probes
from sglang_chunkflow.device.peaks import Peaks
from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.errors import says_out_of_memory
from sglang_chunkflow.fetch.copy_stream import CopyStream
from sglang_chunkflow.fetch.fetcher import Fetcher
from sglang_chunkflow.fetch.gate import Gate
from sglang_chunkflow.fetch.model import ModelGroup, StreamedModel
from sglang_chunkflow.fetch.shard_group import ShardGroup
from sglang_chunkflow.fetch.trace import Trace
from sglang_chunkflow.planning.admission import Waiting
from sglang_chunkflow.planning.residency import Plan
from sglang_chunkflow.runtime.activation_memory import StageKey, StagePeaks
from sglang_chunkflow.runtime.autotuner import Autotuner
from sglang_chunkflow.runtime.encoders import EncoderStreamer
from sglang_chunkflow.runtime.host_copies import HostCopyReleaser
from sglang_chunkflow.runtime.lockstep import Lockstep
from sglang_chunkflow.runtime.memory_manager import MemoryManager
from sglang_chunkflow.runtime.planner import Planner
from sglang_chunkflow.runtime.rank_sync import Gather, RankSync
from sglang_chunkflow.runtime.reporting import Reporter
from sglang_chunkflow.runtime.request import InputSize, RequestSize, RequestState
from sglang_chunkflow.runtime.runs import RunController
from sglang_chunkflow.runtime.step_timer import Step, StepTimer, Traffic
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.slicing.slicer import Slicer
from sglang_chunkflow.stats import Breakdown, RankStats
from sglang_chunkflow.store.host_block import HostBlock

logger = logging.getLogger(__name__)


class Streamer:
    """The loop over all the models that one rank streams. It decides when, and its parts what."""

    def __init__(
        self,
        device: Device,
        settings: Settings,
        *,
        yielding: bool,
        gather: Gather = lambda own: [own],
        peaks: Peaks | None = None,
        nvtx: bool = False,
        shards: ShardGroup | None = None,
    ) -> None:
        """`yielding` provides the gate. Whether copies wait at it is then for trials to decide."""
        self.device, self.settings = device, settings
        self.gate = Gate(device) if yielding else None
        self.autotuner = Autotuner(device, settings, gated=yielding)
        self.trace = Trace(device, nvtx=nvtx)
        chunk_bytes = self.autotuner.first.chunk_bytes
        self.copy_stream = CopyStream(device, self.gate, chunk_bytes, self.trace)
        self.fetcher = Fetcher(self.copy_stream)
        self.sync = RankSync(self.fetcher, gather, shards)
        link_bytes_per_s = probes.GUESSED_LINK_BYTES_PER_S
        self.planner = Planner(settings, link_bytes_per_s, has_timings=device.has_timings)
        self.encoders = EncoderStreamer(device, self.free_device)
        self.memory = MemoryManager(
            self.fetcher, self.encoders, self.sync, wants_cache=bool(settings.text_cache)
        )
        self.runs = RunController(
            self.fetcher, self.planner, self.autotuner, self.sync, self.memory, self.gate
        )
        # Ranks that shard must hold the same bytes.
        self._host_copies = HostCopyReleaser(
            [] if shards else [self.fetcher, self.encoders.fetcher]
        )
        self._reporter = Reporter(self.fetcher, self.planner, self.memory, self.sync, self.gate)
        self._peaks = peaks or Peaks(device)
        # Whether slices would make any of its DiTs take less memory.
        self.can_slice = False
        self.slicer = Slicer(insists=bool(settings.slicing))
        self._block = 0
        self._in_collective = self._mentioned_own_guidance = self._is_preload_due = False
        # The one that is running, or ran last. Blocks may also be called before there is any.
        self.request = self._holder = self._new_request(RequestSize(0), is_measured=True)

    # The loop

    def begin_request(self, size: RequestSize, *, is_warm_up: bool = False) -> None:
        # SGLang reads and resets the peak counter itself while it warms up.
        request = self._new_request(size, is_measured=not is_warm_up)
        request.is_sliced = self.planner.starts_sliced(size)
        self._begin(request)

    def begin_step(self) -> None:
        run = self.request.run
        wants_timings = run is not None and not (run.search.is_final and run.search.latest_rates)
        self.request.timer.begin_step(follows=run is not None, traced=wants_timings)

    def enter(
        self,
        model: StreamedModel,
        block: int,
        inputs: Iterable[Any] = (),
        *,
        skip_cached: bool = False,
    ) -> None:
        request, number, shared = self.request, model.numbers[block], False
        if request.members and request.lockstep:
            shared = self._wait_for_members(request.lockstep, model, number, inputs)
        else:
            run = self.runs.run_for(request, model, block, inputs)
            request.timer.current.block_calls += 1
            request.is_released = False
            if request.lockstep and run.trials.options.lockstep:
                shared = self._wait_for_branches(request.lockstep, number, inputs)
        self._block = number
        self.fetcher.enter(number, skip_cached=skip_cached, shared=shared)

    def leave(self, model: StreamedModel, block: int) -> None:
        number, lockstep = model.numbers[block], self.request.lockstep
        if not (lockstep and lockstep.hold(number)):
            self.fetcher.leave(number)

    def end_step(self) -> None:
        if self.request.timer.current.requests > 1:
            self.request.timer.end_step()
            return
        request, step = self.request, self._record_step()
        if run := request.run:
            self.runs.end_step(request, run, step)

    def end_run(self) -> None:
        self._take_device()
        self.runs.close(request := self.request)
        if request.paused:
            (group, stage), request.paused = request.paused, None
            self._make_room(stage, just_ran=group)

    def end_request(self) -> Breakdown | None:
        """Waits for the device. `None` if no step ran."""
        self.end_run()
        self.request.peaks.end()
        self.planner.activations.learn(self.request.peaks, has_encoded=self.request.has_encoded)
        if self.request.is_sliced and self.request.at_minimum:
            self.planner.remember_slices(self.request.size)
        self.planner.learn(self.request.timer.read(wait=True))
        breakdown = self._reporter.finish(self.request)
        is_settled = all(run.search.is_final for run in self.request.runs)
        self.planner.admission.end_request()
        encoders = self.encoders
        self.planner.weigh_encoders(
            self.request, encoders.wire_bytes, is_on_disk=encoders.is_on_disk
        )
        self._host_copies.end_request(is_settled=is_settled)
        self._is_preload_due = True
        return breakdown

    def idle(self) -> bool:
        """Does a block's worth of work between requests. False once there is none."""
        self.preload()
        return self.memory.preload_next() or self._host_copies.release_next()

    def preload(self) -> None:
        """After a reply, if no request waits: one that does can fetch them behind its compute."""
        if not self._is_preload_due:
            return
        self._is_preload_due = False
        try:
            self._preload()
        except Exception:  # There is no request to fail, and it would end the worker.
            logger.exception("ChunkFlow leaves its residents to the next request.")
            for fetcher in (self.fetcher, self.encoders.fetcher):
                fetcher.copy_stream.drain()

    # Other ends of a request

    def cancel_request(self) -> None:
        """Its steps count towards `auto`, but not its peaks of memory, which were cut short."""
        self.fail_request(out_of_memory=False)
        self.planner.learn(self.request.timer.read(wait=True))
        self._is_preload_due = True

    def fail_request(self, *, out_of_memory: bool) -> None:
        self._drop_measurements(out_of_memory=out_of_memory)
        if out_of_memory:
            self.free_device()
        else:
            self.end_run()
            self.memory.shrink(self._idle_room())

    @property
    def could_use_less(self) -> bool:
        """After a failure: whether another attempt would have more room where this one failed."""
        request = self.request
        may_slice = self.can_slice and self.settings.slicing is None and not request.is_sliced
        if request.at_minimum:
            return may_slice and request.is_denoising
        had_less = request.had_residents or request.had_company
        return had_less or request.is_denoising or request.is_spoilt

    def retry_request(self) -> None:
        """Begin it again with the least weights, or if it had those, in slices as well."""
        failed = self.request
        self.fail_request(out_of_memory=failed.ran_out)
        request = self._new_request(failed.size, is_measured=failed.peaks.is_on)
        request.at_minimum, request.is_sliced = True, failed.is_sliced or failed.at_minimum
        self._begin(request)

    @property
    def can_free_residents_in_block(self) -> bool:
        """Ranks that shard must all have one plan."""
        request, sync = self.request, self.sync
        is_free = request.run is not None and sync.shards is None and not sync.is_alone
        has_residents = self.memory.holds_residents and not request.keeps_no_residents
        return is_free and has_residents and request.may_spoil

    def free_residents_in_block(self) -> None:
        """For the rest of this attempt, which is then good for nothing. The block stays loaded."""
        request = self.request
        assert request.run is not None, "a block is running"
        request.is_spoilt = True
        self.fetcher.leave(self._block)
        self.runs.replan(request, request.run)
        self.fetcher.enter(self._block)

    def shortage(self, stage_bytes: int | None = None) -> tuple[int, int | None]:
        """All the memory that the rank could have, and about what a stage needs it to have.

        By default that is the stage which has just failed.
        """
        limit = self.device.capacity_bytes()
        needed = stage_bytes or self.planner.estimate_bytes(self.request)
        return limit, None if needed is None else limit - self.memory.reach_bytes() + needed

    # What happens around blocks

    @contextmanager
    def guided(self, branches: int, lockstep: Lockstep | None) -> Iterator[None]:
        """Around a step's passes. Without `lockstep` they can only run in turn."""
        self._take_device()  # Before a block finds its text keys in a cache that is about to go.
        request = self.request
        request.branches, request.lockstep = branches, lockstep
        request.timer.current.pixels = request.size.pixels * (1 if request.members else branches)
        try:
            yield
        finally:
            request.branches, request.lockstep = 1, None
            request.timer.current.branches = branches
            # The branch that it was held for has failed.
            if lockstep and lockstep.held is not None:
                self.fetcher.leave(lockstep.held)

    @contextmanager
    def shared_step(
        self,
        members: Sequence[RequestState],
        lockstep: Lockstep,
        outcome: AbstractContextManager[None] | None = None,
    ) -> Iterator[None]:
        """Around the passes of several requests' open steps. `members` has each pass's.

        `outcome` sees a failure before it is cleaned up, and may raise another rank's.
        """
        own, shared = self.request, self._holder
        if shared.members != members:
            size = RequestSize(sum(member.size.pixels for member in members))
            shared = self._new_request(size, is_measured=True)
        self.request, shared.members, shared.member_sizes = shared, members, []
        try:
            with outcome or nullcontext():
                self._take_device()
                self.begin_step()
                with self.guided(len(members), lockstep):
                    yield
                self.end_step()
                self.planner.learn(shared.timer.read(wait=False))
        except BaseException as error:
            shared.members = ()
            self._drop_measurements(out_of_memory=says_out_of_memory(str(error)))
            self.runs.close(shared)
            raise
        finally:
            self.request = own
        shared.timer.last.requests = len(set(members))
        for member in members:
            member.timer.current, member.is_released = shared.timer.last, False
            member.predicted_step_ms = shared.predicted_step_ms

    def admits(self, running: Sequence[int], waiting: Waiting) -> bool:
        """Whether a request should join others, which are given as the pixels of their passes."""
        self.planner.learn(self._holder.timer.read(wait=False))
        return self.planner.admission.admits(running, waiting)

    @contextmanager
    def pause(self, *, timed: bool = True) -> Iterator[None]:
        """Around a collective. One that runs beside compute is not `timed` as part of the step."""
        if self.request.run is None:
            yield
            return
        gate, is_inner, mark = self.copy_stream.gate, self._in_collective, None
        if timed and not is_inner and self.trace.marks is not None:
            mark = self.trace.begin("collective", self._block, self.device.current_stream())
        self._in_collective = True
        try:
            with gate.pause() if gate else nullcontext():
                yield
        finally:
            self._in_collective = is_inner
            if mark:
                mark.pauses = gate is not None
                self.trace.end(mark)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Around work that the other ranks have no part in. No run may be open as it begins."""
        self.sync.is_alone = True
        try:
            yield
        finally:
            self.sync.is_alone = False
            self.end_run()

    def release(self, model: StreamedModel) -> None:
        """SGLang is done with it. Within a step, another DiT may only be taking its turn."""
        request = self.request
        group = request.run.group if request.run else request.paused and request.paused[0]
        if group is not model.group:
            return
        if request.timer.in_step and self.may_alternate:
            request.is_released = True
        else:
            self.end_run()

    def end_stage(self) -> None:
        """A DiT that was released within a step, and has not come back, is done."""
        self.encoders.close()
        self.request.has_encoded |= self.encoders.has_run
        self.encoders.has_run = False
        if self.request.is_released:
            self.end_run()

    def reserve(self, nbytes: int) -> None:
        """Leave this much of the cap to others. Call it before a pass's first block."""
        if nbytes != self.planner.reserved_bytes:
            self.planner.reserved_bytes = nbytes
            self.end_run()  # The next block plans anew.

    def free_device(self) -> None:
        self._is_preload_due = False
        self.end_run()
        self.memory.free_all()

    # Start-up and stats

    def add(
        self, blocks: Sequence[HostBlock], fixed_bytes: int, list_lengths: Sequence[int] = ()
    ) -> StreamedModel:
        """`fixed_bytes` are the model's other weights, which stay on the device."""
        self.planner.fixed_bytes += fixed_bytes
        return self.fetcher.add(blocks, list_lengths)

    def prepare(self) -> None:
        """Once every model is added: refuse settings that cannot run, and ready the device."""
        groups, free_bytes = self.fetcher.groups, self.device.free_bytes()
        self.planner.check(groups, free_bytes)
        for group in groups:
            if self.planner.must_unpack(group, free_bytes):
                logger.warning("ChunkFlow has no device memory to unpack in, so it packs nothing.")
                self.memory.unpack(group)
        plans = [self.planner.first_plan(group, free_bytes) for group in groups]
        self.memory.expect(groups[0], plans[0])
        self.planner.link_bytes_per_s = probes.rough_link_bytes_per_s(self.device)
        models = (*self.models, *self.encoders.fetcher.models)
        stored = (s for model in models for block in model.blocks for s in block.stored)
        probes.load_kernels(self.device, {s.layout.dtype for s in stored if s.layout})

    def expected_resident_bytes(self, model: StreamedModel) -> int:
        """As they are held on the host, for a small request."""
        plan = self.planner.first_plan(model.group, self.memory.reach_bytes())
        return sum(model.group.sizes[block][index].wire for block, index in plan.ranked)

    @property
    def models(self) -> Sequence[StreamedModel]:
        return self.fetcher.models

    @property
    def is_prepared(self) -> bool:
        return self.memory.plan is not None

    @property
    def may_alternate(self) -> bool:
        """Whether a DiT that is released may be back within the step."""
        return len(self.models) > 1

    @property
    def plan(self) -> Plan:
        """The latest run's."""
        assert self.memory.plan is not None, "`prepare` makes the first plan"
        return self.memory.plan

    def report(self, stats: RankStats, *, timeline: bool = True) -> None:
        self._reporter.fill(stats, self.request, timeline=timeline)

    # Steps

    def _wait_for_branches(self, lockstep: Lockstep, number: int, inputs: Iterable[Any]) -> bool:
        request = self.request
        request.timer.current.in_lockstep = True
        if request.run and not request.run.full_calls:  # Sizing takes the host's time.
            waiting = InputSize.of(inputs).total_bytes * (request.branches - 1)
            request.waiting_bytes = max(request.waiting_bytes, waiting)
        return lockstep.wait_turn(number)

    def _wait_for_members(
        self, lockstep: Lockstep, model: StreamedModel, number: int, inputs: Iterable[Any]
    ) -> bool:
        """The run opens once every pass has come to its first block, and told its size."""
        shared = self.request
        if shared.run is None or shared.run.group is not model.group:
            shared.member_sizes.append(InputSize.of(inputs))
        is_loaded = lockstep.wait_turn(number)
        if sizes := shared.member_sizes:
            shared.member_sizes = []
            self.runs.open(shared, model, InputSize.of_passes(sizes))
            for member, size in zip(shared.members, sizes, strict=True):
                member.pause(model.group, size)
        shared.timer.current.block_calls += 1
        shared.timer.current.in_lockstep = True
        return is_loaded

    def _record_step(self) -> Step:
        request, step, traffic = self.request, self.request.timer.end_step(), self._traffic()
        step.traffic, request.traffic = Traffic(*map(sub, traffic, request.traffic)), traffic
        has_own_guidance = step.branches is None and request.run and request.run.passes_of(step) > 1
        if has_own_guidance and self.settings.lockstep is not False:
            self._mention_own_guidance()
        return step

    def _mention_own_guidance(self) -> None:
        if not self._mentioned_own_guidance:
            self._mentioned_own_guidance = True
            logger.warning(
                "ChunkFlow fetches each block for each pass of a step: this pipeline has a "
                "guidance loop of its own, which lockstep does not cover."
            )

    # Requests and the stages outside denoising

    def _new_request(self, size: RequestSize, *, is_measured: bool) -> RequestState:
        timer, traffic = StepTimer(self.device, self.trace), self._traffic()
        peaks = StagePeaks(self.device, self._peaks, is_on=is_measured)
        is_sliced = bool(self.settings.slicing)
        return RequestState(size, timer, peaks, traffic, traffic, is_sliced=is_sliced)

    def _begin(self, request: RequestState) -> None:
        self.request, self._is_preload_due = request, False
        self._take_device()
        self.slicer.begin_request()
        self._make_room(request.first_stage)

    def _take_device(self) -> None:
        other, self._holder = self._holder, self.request
        if other is self.request:
            return
        self.runs.close(other)
        other.peaks.end()
        if other.members:
            self.planner.activations.learn(other.peaks)
        self.request.traffic = self._traffic()
        self.request.timer.restart_step()

    def _drop_measurements(self, *, out_of_memory: bool) -> None:
        request = self.request
        request.timer.drop_step()
        request.peaks.skip()
        self.planner.activations.learn_skippable(request.peaks)
        request.peaks.taken.clear()
        if out_of_memory:
            self.planner.activations.doubt(request.peaks)

    def _make_room(self, stage: StageKey, just_ran: ModelGroup | None = None) -> None:
        request = self.request
        request.idle_reach[stage] = self.memory.reach_bytes()
        room = self.planner.idle_room(request, stage)
        self.memory.shrink(room, just_ran=just_ran)
        if stage == request.first_stage:
            self.memory.reserve_for_encoders(self.planner.encoder_room(request))
        request.had_residents |= self.memory.holds_residents
        request.peaks.begin(stage)

    def _idle_room(self) -> int:
        request = self.request
        return min((self.planner.idle_room(request, s) for s in request.idle_reach), default=0)

    def _preload(self) -> None:
        request, planner, plans = self.request, self.planner, []
        for run in request.first_runs():
            plan = planner.next_plan(request, run)
            plans.append((run.group, plan, planner.room_beside(request, run, plan)))
        room = self._idle_room()
        # A first step hides a fetch from host memory, but waits for one from disk.
        if any(group.is_on_disk for group, _, _ in plans):
            room = planner.idle_room(request, request.first_stage)
        self.memory.preload(plans, room)
        self.memory.preload_encoders(planner.encoder_room(request))

    def _traffic(self) -> Traffic:
        stream = self.copy_stream
        used = self.fetcher.used_bytes
        return Traffic(used, stream.sent_bytes, stream.gathered_bytes, stream.read_bytes)
