"""Decides when models hold device memory through a request, and gives it back for other work."""

import logging
from collections.abc import Callable

import torch

from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.fetch.model import StreamedModel
from sglang_chunkflow.planning.residency import Plan
from sglang_chunkflow.runtime.activation_memory import ActivationMemory, StageKey
from sglang_chunkflow.runtime.autotuner import Autotuner, RankProposal
from sglang_chunkflow.runtime.planner import ComponentRun, Planner
from sglang_chunkflow.runtime.rank_sync import RankSync
from sglang_chunkflow.runtime.step_timer import Lesson, StepTimer

logger = logging.getLogger(__name__)


class MemoryManager:
    def __init__(
        self,
        device: Device,
        models: list[StreamedModel],
        allotment: Planner,
        headroom: ActivationMemory,
        pilot: Autotuner,
        ledger: StepTimer,
        accord: RankSync,
    ) -> None:
        self._device, self._models, self._allotment = device, models, allotment
        self._headroom, self._pilot, self._ledger, self._accord = headroom, pilot, ledger, accord
        # The request's turns, and the open one.
        self._turns: list[ComponentRun] = []
        self.turn: ComponentRun | None = None
        self.was_sizing = False
        self._probing = self._may_move = False
        self._steps_under_plan = self._full_calls = self._frame = 0
        # The phases that residents must sit through, and the memory within reach in each.
        self._idle: dict[StageKey, int] = {}

    def begin_request(self, size: int, frame: int, *, is_warm_up: bool) -> None:
        self._headroom.is_measuring = not is_warm_up
        self._turns, self._idle, self._frame = [], {}, frame
        self._make_room(StageKey("before", (size, frame)))

    def open(self, model: StreamedModel, hidden_bytes: int, branches: int, may_share: bool) -> None:
        """Also starts the pilot, through which the ranks agree."""
        if self._turns:  # What followed the last run was not the decoding.
            self._headroom.skip()
        self._headroom.end()
        for other in self._models:
            other.close(keep_residents=other is model)
        allotment, accord = self._allotment, self._accord
        accord.open(model)
        turn = allotment.begin_turn(model, hidden_bytes, branches, may_share=may_share)
        self._probing = allotment.is_probing(turn)
        if self._headroom.is_measuring:
            turn.sizer.start_run()
        self.was_sizing = turn.sizer.is_moving
        plan = allotment.choose(turn)
        bytes_per_s = self._ledger.link_bytes_per_s
        if accord.peers:
            bytes_per_s = accord.peers.fetch_bytes_per_s(bytes_per_s)
        outlook = RankProposal(
            model=turn.number,
            hidden_bytes=hidden_bytes,
            branches=branches,
            can_share=turn.can_share,
            link_ms=1e3 * plan.wire_bytes / bytes_per_s,
            fetches=bool(plan.wire_bytes or plan.unpacked_bytes),
            caches=plan.cache_bytes > 0,
            sizing=self._probing or turn.sizer.is_moving,
        )
        self._pilot.start(outlook)
        if plan.cache_bytes and not self._pilot.all_ranks_cache:
            turn.cache_bytes = 0
            plan = allotment.choose(turn)
        plan, self._may_move = accord.choose(plan, may_move=self._wants_to_move(turn))
        self._apply(turn, plan, lambda plan: model.open(plan, branches, accord.peers))
        self._headroom.begin(turn.phase, reserved_bytes=plan.cache_bytes)
        self._turns.append(turn)
        self.turn, self._full_calls = turn, 0

    @property
    def wants_timings(self) -> bool:
        return bool(self.turn and (self.turn.sizer.is_moving or not self.turn.sizer.latest_rates))

    def end_step(self, calls: int, passes: int) -> None:
        turn, plan = self.turn, self._allotment.plan
        if turn is None or plan is None or not turn.model.is_open:
            return self._ledger.end_step(None)
        self._full_calls = self._full_calls or calls
        is_typical = self._steps_under_plan and calls == self._full_calls and not self._probing
        is_typical = is_typical and not self._pilot.is_trying
        self._ledger.end_step(Lesson(turn.sizer, plan, passes) if is_typical else None)
        self._steps_under_plan += 1
        if not self._may_move:
            return
        if self._probing and self._headroom.is_measuring:
            self._headroom.end()
            self._probing = False
        else:
            self._ledger.read_finished()
        self._replan(turn)

    def close(self, model: StreamedModel) -> None:
        """Free the buffers, and as many residents as the work after denoising needs."""
        self._headroom.end()
        model.close(keep_residents=True)
        turn, self.turn = self.turn, None
        if turn is not None:
            self._make_room(StageKey(("after", turn.number), (turn.hidden_bytes, self._frame)))

    def fail_request(self, *, out_of_memory: bool) -> None:
        self._headroom.discard(out_of_memory=out_of_memory)
        self.turn = None
        for model in self._models:
            model.close(keep_residents=not out_of_memory)

    def end_request(self) -> None:
        """Put in place what another such request would start with, so that it need not wait."""
        self._headroom.commit()
        if len(self._turns) != 1:  # Of two models, the one that holds memory is not the next.
            return
        (turn,) = self._turns
        plan = self._allotment.choose(turn)
        if (imposed := self._accord.imposed) and imposed.device_bytes <= plan.device_bytes:
            plan = imposed
        room = min(map(self._room, self._idle), default=0)
        # Loading takes a bundle's worth beside the residents, for which the buffers stand.
        load = plan.resident_bytes + plan.staging_bytes <= room
        if not _fits(lambda: turn.model.preload_residents(plan, load=load)):
            turn.model.drop_residents()

    def _wants_to_move(self, turn: ComponentRun) -> bool:
        # A move costs a few milliseconds, so a size's later requests move only when they are over.
        is_first = turn.sizer.is_moving and turn.sizer.runs == 1
        return is_first or (self._probing and self._headroom.is_measuring)

    def _replan(self, turn: ComponentRun) -> None:
        """The cache stays as it is, because the ranks have agreed on it."""
        old = self._allotment.plan
        assert old is not None
        wanted, turn.cache_bytes = turn.cache_bytes, old.cache_bytes
        plan = self._allotment.choose(turn, keep_cache=True)
        turn.cache_bytes = wanted
        plan = plan if plan.cache_bytes == old.cache_bytes else old
        plan, self._may_move = self._accord.choose(plan, may_move=self._wants_to_move(turn))
        if plan != old:
            self._headroom.end()
            self._apply(turn, plan, turn.model.switch)

    def _apply(self, turn: ComponentRun, plan: Plan, allocate: Callable[[Plan], None]) -> None:
        if not self._accord.confirm(turn.model, allocated=_fits(lambda: allocate(plan))):
            turn.model.drop_residents()
            plan = self._allotment.retreat(turn, plan)
            self._allocate_or_fail(turn.model, lambda: allocate(plan))
        self._allotment.adopt(plan, turn.model)
        self._ledger.predict(turn.sizer, plan)
        self._steps_under_plan = 0

    def _allocate_or_fail(self, model: StreamedModel, allocate: Callable[[], None]) -> None:
        """Ranks that shard fail together, so that none is left waiting in a gather."""
        allocated = False
        try:
            allocate()
            allocated = True
        finally:
            everywhere = self._accord.confirm(model, allocated=allocated)
        if not everywhere:
            raise torch.OutOfMemoryError("Another rank is out of memory for ChunkFlow's buffers.")

    def _room(self, phase: StageKey) -> int:
        needed = self._headroom.needed_bytes(phase)
        return 0 if needed is None else self._idle[phase] - needed

    def _make_room(self, phase: StageKey) -> None:
        held = sum(model.resident_bytes for model in self._models)
        self._idle[phase] = self._device.free_bytes() + held
        for model in self._models:
            model.shrink_residents(self._room(phase))
        self._headroom.begin(phase)


def _fits(allocate: Callable[[], None]) -> bool:
    try:
        allocate()
    except torch.OutOfMemoryError:
        logger.warning("ChunkFlow found less device memory than was free a moment ago.")
        return False
    return True
