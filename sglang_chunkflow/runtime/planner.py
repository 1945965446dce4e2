"""Turns the settings, measurements and free memory into plans. It allocates nothing."""

import logging
import math
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from sglang_chunkflow.fetch.model import ModelGroup
from sglang_chunkflow.planning import budget
from sglang_chunkflow.planning.admission import Admission, LinkTimes
from sglang_chunkflow.planning.forecast import Rates, forecast_ms
from sglang_chunkflow.planning.lru import get_or_add
from sglang_chunkflow.planning.residency import (
    BlockSizes,
    Plan,
    fit_plan,
    plan_share,
    smallest_plan,
)
from sglang_chunkflow.planning.residency_search import ResidencySearch
from sglang_chunkflow.runtime.activation_memory import ActivationMemory, StageKey
from sglang_chunkflow.runtime.request import ComponentRun, InputSize, RequestSize, RequestState
from sglang_chunkflow.runtime.step_timer import Step
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.units import format_size

logger = logging.getLogger(__name__)

# A merged adapter changes packed sizes by less, so switching adapters does not restart the timing.
_SAME_SIZE = 0.02
# A size that needed slices is tried whole again after this many requests, as memory may be back.
SLICED_REQUESTS = 32
# Encoders are worth the DiT's room if at least half of this many recent requests ran them.
_RECENT_REQUESTS = 8


@dataclass(frozen=True)
class _Weights:
    """A group's sizes since its latest update, and what follows from them."""

    sizes: BlockSizes
    # Whether the cap has room for `--chunkflow-resident`.
    share_fits: bool
    # Timings hold while this stays the same. It is the group's packed size when they began.
    timed_bytes: int


class Planner:
    """All that a rank has learnt about memory and speed, and the plans that follow from it."""

    def __init__(self, settings: Settings, link_bytes_per_s: float, *, has_timings: bool) -> None:
        self.settings = settings
        # The DiTs' weights outside their blocks, which stay on the device.
        self.fixed_bytes = 0
        # What the exchange's caches take of the cap. Free memory counts them as activations.
        self.reserved_bytes = 0
        # The most that the link has been seen to carry.
        self.link_bytes_per_s = link_bytes_per_s
        self.activations, self.admission = ActivationMemory(), Admission(settings)
        self.searches: dict[tuple[Hashable, tuple[int, int]], ResidencySearch] = {}
        self._has_timings = has_timings
        self._rates: Rates | None = None
        # Whether encoders are to have residents, and their bytes if they are worth the DiT's room.
        self._keeps_encoders, self._encoder_bytes = False, 0
        self._have_encoded: deque[bool] = deque(maxlen=_RECENT_REQUESTS)
        self._weights: dict[ModelGroup, _Weights] = {}
        # How many more requests of a size start in slices. It is the same on every rank.
        self._sliced: Counter[RequestSize] = Counter()

    def check(self, groups: Sequence[ModelGroup], free_bytes: int) -> None:
        """At start-up: refuse settings that no request could run with."""
        budget.check_room(self.settings, self.fixed_bytes, free_bytes, [g.sizes for g in groups])

    def must_unpack(self, group: ModelGroup, free_bytes: int | None = None) -> bool:
        """At start-up, or without `free_bytes` once an update or a second DiT has changed sizes."""
        settings, room = self.settings, free_bytes
        if room is None:
            known = self._weights.get(group)
            if settings.memory is None or (known and known.sizes is group.sizes):
                return False
            room = settings.memory - self.fixed_bytes
            if smallest_plan(group.sizes, 0).device_bytes > room:
                return True  # One raw block fits any cap that start-up accepted.
        return budget.gives_up_packing(settings, self.fixed_bytes, room, group.sizes)

    def first_plan(self, group: ModelGroup, free_bytes: int) -> Plan:
        """What a small request would get, for the stats until there is one."""
        room = self._budget(group, free_bytes, budget.activation_bytes(0, 1))
        return fit_plan(group.sizes, self._share(group), room)

    def starts_sliced(self, size: RequestSize) -> bool:
        """Ask once for each request."""
        if self.settings.slicing is not None:
            return self.settings.slicing
        needed_slices = size in self._sliced
        self._sliced -= Counter([size])
        return needed_slices

    def remember_slices(self, size: RequestSize) -> None:
        self._sliced[size] = SLICED_REQUESTS

    def new_run(
        self, request: RequestState, group: ModelGroup, size: InputSize, reach_bytes: int
    ) -> ComponentRun:
        """One that follows an open run keeps its lockstep, on which the ranks have agreed."""
        is_auto, is_free = self.settings.resident is None, not request.at_minimum
        run = ComponentRun(
            group,
            size,
            request.branches,
            can_share=False,
            is_sliced=request.is_sliced,
            reach_bytes=reach_bytes,
            cache_bytes=group.wanted_cache_bytes * request.branches,
            # Each resident may save a read from disk, which the forecast knows nothing of.
            search=ResidencySearch(move=is_auto and self._has_timings and not group.is_on_disk),
        )
        if request.members:
            # They come and go too soon for a search, so it takes all that fits.
            run.is_shared, run.search = True, ResidencySearch(move=False)
            run.can_share = self._may_share(request, run)
            return run
        if request.run is not None:
            run.can_share = request.run.can_share
        elif is_free and request.lockstep is not None:
            run.can_share = self._may_share(request, run)
            if not run.can_share:
                logger.info("ChunkFlow runs guidance branches in turn, as memory may not hold two.")
        run.is_probing = is_auto and is_free and not self.activations.has_seen(run.stage)
        kind = group.key, run.stage.kind, self._weights_of(group).timed_bytes, run.can_share
        run.search = get_or_add(self.searches, (kind, size.key), run.search)
        if request.peaks.is_on and is_free:
            run.search.borrow(
                (size.hidden_bytes / hidden_bytes, other)
                for (other_kind, (hidden_bytes, _)), other in self.searches.items()
                if other_kind == kind and hidden_bytes
            )
            run.search.start_run()
        run.was_searching = run.search.is_moving
        return run

    def plan(self, request: RequestState, run: ComponentRun) -> Plan:
        """For a run that is about to open."""
        if request.keeps_no_residents:
            return smallest_plan(run.group.sizes, 0)
        return self._fit(request, run, run.cache_bytes, bool(self.settings.text_cache))

    def replan(self, request: RequestState, run: ComponentRun, old: Plan) -> Plan:
        """For one that is under way. The text cache stays, because the ranks have agreed on it."""
        if request.keeps_no_residents:
            return replace(smallest_plan(run.group.sizes, 0), cache_bytes=old.cache_bytes)
        plan = self._fit(request, run, old.cache_bytes, prefer_cache=True)
        return plan if plan.cache_bytes == old.cache_bytes else self.retreat(run, old)

    def retreat(self, run: ComponentRun, plan: Plan) -> Plan:
        """The same plan without what `auto` had added."""
        share = self._share(run.group) or 0
        smaller = plan_share(run.group.sizes, share, plan.packed_residents, plan.cache_bytes)
        return min(plan, smaller, key=lambda plan: plan.device_bytes)

    def next_plan(self, request: RequestState, run: ComponentRun) -> Plan:
        """What the same run would open with in another such request."""
        plan = self._fit(request, run, run.cache_bytes, bool(self.settings.text_cache))
        return min(run.imposed or plan, plan, key=lambda plan: plan.device_bytes)

    def room_beside(self, request: RequestState, run: ComponentRun, plan: Plan) -> int:
        """For the residents of other groups, while this run is open."""
        needed = self.activations.needed_bytes(run.stage, request.peaks)
        if needed is None or request.keeps_no_residents:
            return 0
        room = budget.spare_room(self.settings, self._held_bytes, run.reach_bytes, needed)
        return max(0, room - plan.device_bytes)

    def idle_room(self, request: RequestState, stage: StageKey) -> int:
        """For all residents, in a stage before or after denoising."""
        needed = self.activations.needed_bytes(stage, request.peaks)
        if needed is None or request.keeps_no_residents:
            return 0
        return budget.spare_room(self.settings, self.fixed_bytes, request.idle_reach[stage], needed)

    def encoder_room(self, request: RequestState) -> int:
        """For all residents until the encoders have run, if those are to have any."""
        return self.idle_room(request, request.first_stage) if self._keeps_encoders else 0

    def may_trade(self, group: ModelGroup) -> bool:
        """Whether the group and the encoders could have each other's room."""
        return budget.may_fill_memory(self.settings) and not group.is_on_disk

    def weigh_encoders(self, request: RequestState, wire_bytes: int, *, is_on_disk: bool) -> None:
        """Against the steps of a request that has ended."""
        denoise_ms = sum(s.times.step_ms / s.requests for s in request.timer.steps if s.times)
        fetch_ms = math.inf if is_on_disk else 1e3 * wire_bytes / self.link_bytes_per_s
        keeps = budget.keeps_encoders(self.settings, fetch_ms, denoise_ms * self._has_timings)
        self._have_encoded.append(request.has_encoded)
        is_used = 2 * sum(self._have_encoded) >= len(self._have_encoded)
        self._keeps_encoders, self._encoder_bytes = keeps, wire_bytes if keeps and is_used else 0

    def estimate_bytes(self, request: RequestState) -> int | None:
        """The least memory in reach with which its latest stage would run."""
        if not (request.runs and request.is_denoising):
            return self.activations.estimate_bytes(request.latest_stage)
        run = request.runs[-1]
        activations = self.activations.estimate_bytes(run.stage, measures=1)  # The hidden states.
        if activations is None and run.is_sliced:
            activations = budget.SLICED_PER_HIDDEN_STATE * run.size.hidden_bytes
        return activations and activations + smallest_plan(run.group.sizes, 0).device_bytes

    def predict_ms(self, run: ComponentRun, plan: Plan) -> float | None:
        return forecast_ms(plan, run.search.latest_rates) if run.search.latest_rates else None

    def learn(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if step.marks is None or (times := step.times) is None:
                continue
            rates = (self._rates or Rates(self.link_bytes_per_s / 1e3)).with_speeds_of(times)
            self._rates = rates
            if self._has_timings and times.copied_bytes and not step.traffic.gathered:
                self.link_bytes_per_s = max(self.link_bytes_per_s, 1e3 * rates.link_bytes_per_ms)
            if step.conditions:
                search, plan, passes, room = step.conditions
                search.learn(plan, times, rates.with_work_of(times, passes))
                if self._has_timings and step.pixels:
                    beside = () if room is None else (self._encoder_bytes, room)
                    link = LinkTimes.of(self.link_bytes_per_s, passes * plan.wire_bytes, *beside)
                    self.admission.learn(times, step.pixels, link)

    @property
    def _held_bytes(self) -> int:
        return self.fixed_bytes + self.reserved_bytes

    def _fit(
        self, request: RequestState, run: ComponentRun, cache_bytes: int, prefer_cache: bool
    ) -> Plan:
        sizes = run.group.sizes
        needed = self.activations.needed_bytes(run.stage, request.peaks)
        guess = budget.activation_bytes(run.size.hidden_bytes, run.branches if run.can_share else 1)
        room = self._budget(run.group, run.reach_bytes, needed or guess)
        # A shared step can afford to trust the guess, as its requests can still run in turn.
        is_unknown = needed is None and (not run.is_shared or self.activations.has_seen(run.stage))
        share = 0 if is_unknown and self.settings.resident is None else self._share(run.group)
        plan = fit_plan(sizes, share, room, cache_bytes=cache_bytes, prefer_cache=prefer_cache)
        if share is not None:
            return plan
        if run.is_shared and needed and (given := self._room_to_give(request, run, plan, room)):
            room = self._budget(run.group, run.reach_bytes - given, needed)
            return fit_plan(sizes, None, room, cache_bytes=cache_bytes, prefer_cache=prefer_cache)
        return run.search.choose(sizes, room, plan)

    def _room_to_give(
        self, request: RequestState, run: ComponentRun, fullest: Plan, room: int
    ) -> int:
        if not self.may_trade(run.group):
            return 0
        rate, spare = self.link_bytes_per_s, room - fullest.device_bytes
        link = LinkTimes.of(rate, fullest.wire_bytes, self._encoder_bytes, spare)
        return math.ceil(self.admission.encoders_room_ms(request.size.pixels, link) * rate / 1e3)

    def _budget(self, group: ModelGroup, reach_bytes: int, activations: int) -> int:
        held = self._held_bytes
        return budget.block_budget(self.settings, group.sizes, held, reach_bytes, activations)

    def _may_share(self, request: RequestState, run: ComponentRun) -> bool:
        activations = budget.activation_bytes(run.size.hidden_bytes, run.branches)
        if self.activations.has_failed(run.stage):  # The estimate has been too low for it.
            measured = self.activations.needed_bytes(run.stage, request.peaks) or 0
            waiting = budget.waiting_bytes(run.size.hidden_bytes, run.branches)
            activations = max(activations, measured + waiting)
        return budget.has_room_to_share(
            self.settings, run.group.sizes, run.reach_bytes, activations
        )

    def _share(self, group: ModelGroup) -> float | None:
        """The residency to plan for. `None` is as much as fits."""
        return self.settings.resident if self._weights_of(group).share_fits else None

    def _weights_of(self, group: ModelGroup) -> _Weights:
        old = self._weights.get(group)
        if old is None or old.sizes is not group.sizes:
            nbytes = sum(bundle.wire for block in group.sizes for bundle in block)
            if old and abs(nbytes - old.timed_bytes) <= _SAME_SIZE * old.timed_bytes:
                nbytes = old.timed_bytes
            self._weights[group] = _Weights(group.sizes, self._share_fits(group), nbytes)
        return self._weights[group]

    def _share_fits(self, group: ModelGroup) -> bool:
        """It never refuses, since the other ranks may be going ahead."""
        settings = self.settings
        needed = self.fixed_bytes + smallest_plan(group.sizes, settings.resident).device_bytes
        if settings.memory is None or needed <= settings.memory:
            return True
        cause = (
            "its DiTs run together" if group.models[1:] else "the updated weights pack less well"
        )
        logger.warning(
            "ChunkFlow keeps less than --chunkflow-resident asks for, as %s. That share needs "
            "--chunkflow-memory %s.",
            cause,
            format_size(needed),
        )
        return False
