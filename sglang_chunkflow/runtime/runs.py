"""The way from a measurement to a plan in force: planner, then the ranks, then memory manager."""

import logging
from collections.abc import Iterable
from typing import Any

import torch

from sglang_chunkflow.fetch.fetcher import Fetcher
from sglang_chunkflow.fetch.gate import Gate
from sglang_chunkflow.fetch.model import StreamedModel
from sglang_chunkflow.planning.residency import Plan
from sglang_chunkflow.planning.trials import TransferOptions
from sglang_chunkflow.runtime.autotuner import Autotuner
from sglang_chunkflow.runtime.memory_manager import MemoryManager
from sglang_chunkflow.runtime.planner import Planner
from sglang_chunkflow.runtime.rank_sync import RankProposal, RankSync
from sglang_chunkflow.runtime.request import ComponentRun, InputSize, RequestState
from sglang_chunkflow.runtime.step_timer import Conditions, Step

logger = logging.getLogger(__name__)


class RunController:
    """What opens, replans and closes a request's `ComponentRun`s. Their state is the request's."""

    def __init__(
        self,
        fetcher: Fetcher,
        planner: Planner,
        autotuner: Autotuner,
        sync: RankSync,
        memory: MemoryManager,
        gate: Gate | None,
    ) -> None:
        self._fetcher, self._planner, self._autotuner = fetcher, planner, autotuner
        self._sync, self._memory, self._gate = sync, memory, gate

    def run_for(
        self, request: RequestState, model: StreamedModel, block: int, inputs: Iterable[Any]
    ) -> ComponentRun:
        # Opening this late tells the request's size, and keeps memory free for the encoders.
        run = request.run
        if run is None or run.group is not model.group:
            run = self.open(request, model, InputSize.of(inputs))
            run.first_blocks[model] = block
        elif run.first_blocks.setdefault(model, block) == block:
            size = InputSize.of(inputs)
            if self._sync.any_grew(size.outgrows(run.size)):
                run = self._grow(request, run, InputSize(*map(max, size, run.size)))
        return run

    def open(self, request: RequestState, model: StreamedModel, size: InputSize) -> ComponentRun:
        """Every rank that runs the model must get here at the same block."""
        planner = self._planner
        if (previous := self.close(request)) and request.is_in_mid_step:
            model.group.join(previous.group)
        if request.runs:
            request.peaks.skip()  # What followed an earlier run was not the decoding.
        request.peaks.end()
        if planner.must_unpack(model.group):
            logger.warning(
                "ChunkFlow has no room under --chunkflow-memory to unpack the updated weights "
                "in, so it packs nothing from now on."
            )
            self._memory.unpack(model.group)
        self._sync.decide_sharding(model.group)
        run = planner.new_run(request, model.group, size, self._memory.reach_bytes())
        plan = self._agree_on_options(request, run, planner.plan(request, run))
        self._apply(request, run, plan, is_open=False)
        self._use(run.trials.options)
        request.waiting_bytes = 0
        request.add_run(run, due_bytes=run.plan.cache_bytes)
        return run

    def end_step(self, request: RequestState, run: ComponentRun, step: Step) -> None:
        self._note_conditions(request, run, step)
        if run.may_move:
            if run.is_probing and request.peaks.is_on:
                request.peaks.sample()
                run.is_probing = False
            else:
                self._planner.learn(request.timer.read(wait=False))
            self.replan(request, run)
        run.trials.end_step(step)
        self._use(run.trials.options)

    def replan(self, request: RequestState, run: ComponentRun) -> None:
        self._apply(request, run, self._planner.replan(request, run, run.plan), is_open=True)

    def close(self, request: RequestState) -> ComponentRun | None:
        """Returns the run that was open. Its residents stay."""
        run, request.run, request.is_released = request.run, None, False
        if run is not None:
            request.peaks.end()
            request.pause(run.group, run.size)
            self._use(run.trials.best)
        self._memory.close()
        return run

    def _agree_on_options(self, request: RequestState, run: ComponentRun, plan: Plan) -> Plan:
        sync, autotuner, bytes_per_s = self._sync, self._autotuner, self._planner.link_bytes_per_s
        if sync.shards:
            bytes_per_s = sync.shards.fetch_bytes_per_s(bytes_per_s)
        # The disk's pace would decide a trial, and one without lockstep would read twice as much.
        is_unfit = request.at_minimum or run.group.is_on_disk
        own = RankProposal(
            run.group.key,
            run.size.hidden_bytes,
            run.branches,
            run.can_share,
            link_ms=1e3 * plan.wire_bytes / bytes_per_s,
            fetches=bool(plan.wire_bytes or plan.unpacked_bytes),
            caches=plan.cache_bytes > 0,
            searching=run.is_probing or run.search.is_moving or is_unfit,
            step_ms=autotuner.timings(),
        )
        ranks = sync.propose(own)
        if run.is_shared and not all(rank.can_share for rank in ranks):
            raise torch.OutOfMemoryError("Their activations could run out of memory.")
        has_trials = not (sync.is_alone or run.is_shared)
        run.trials = autotuner.start(own, ranks) if has_trials else autotuner.start_alone(own)
        # Under tensor parallelism, filling the cache takes a collective that a full one skips.
        if plan.cache_bytes and not all(rank.caches for rank in ranks):
            run.cache_bytes = 0
            return self._planner.plan(request, run)
        return plan

    def _grow(self, request: RequestState, old: ComponentRun, size: InputSize) -> ComponentRun:
        """What the ranks have agreed on stays, so only those that shard need to meet."""
        request.peaks.end()
        run = self._planner.new_run(request, old.group, size, self._memory.reach_bytes())
        run.trials, run.first_blocks, old.trials.has_grown = old.trials, old.first_blocks, True
        self._apply(request, run, self._planner.replan(request, run, old.plan), is_open=True)
        request.add_run(run)
        return run

    def _apply(self, request: RequestState, run: ComponentRun, own: Plan, *, is_open: bool) -> None:
        planner = self._planner
        # A move costs a few milliseconds, so a size's later requests move only when they are over.
        is_first = run.search.is_moving and run.search.runs == 1
        wants_to_move = is_first or (run.is_probing and request.peaks.is_on)
        plan, run.may_move = self._sync.choose_plan(own, may_move=wants_to_move)
        run.imposed = None if plan == own else plan
        if run is request.run and plan == run.plan:
            return
        apply = self._memory.move if is_open else self._memory.open
        with request.peaks.moving_weights():
            room_beside = planner.room_beside(request, run, plan)
            run.plan = apply(run, plan, planner.retreat(run, plan), room_beside)
        if run.plan != plan:  # Less was in reach than it had seemed.
            run.reach_bytes = run.plan.device_bytes
        request.had_residents |= self._memory.holds_residents
        request.predicted_step_ms, run.steps_under_plan = planner.predict_ms(run, run.plan), 0

    def _note_conditions(self, request: RequestState, run: ComponentRun, step: Step) -> None:
        """Only a step that ran every block under a settled plan and options informs the search."""
        run.full_calls = run.full_calls or step.block_calls
        is_settled = run.steps_under_plan and not (run.is_probing or request.keeps_no_residents)
        is_usual = step.block_calls == run.full_calls and run.trials.options == run.trials.best
        if is_settled and is_usual:
            room = self._memory.room_beside if self._planner.may_trade(run.group) else None
            step.conditions = Conditions(run.search, run.plan, run.passes_of(step), room)
        run.steps_under_plan += 1

    def _use(self, options: TransferOptions) -> None:
        self._fetcher.copy_stream.gate = self._gate if options.yielding else None
        self._fetcher.copy_stream.chunk_bytes = options.chunk_bytes
