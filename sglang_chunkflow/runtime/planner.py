"""Turns the settings, the device's free memory and the timings into a plan for a model's run."""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.fetch.model import StreamedModel
from sglang_chunkflow.planning import budget
from sglang_chunkflow.planning.lru import get_or_add
from sglang_chunkflow.planning.residency import (
    Plan,
    fit_plan,
    plan_share,
    smallest_overlapping_plan,
)
from sglang_chunkflow.planning.residency_search import ResidencySearch
from sglang_chunkflow.runtime.activation_memory import ActivationMemory, StageKey
from sglang_chunkflow.runtime.revisions import Revisions
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.units import format_size

logger = logging.getLogger(__name__)


@dataclass
class ComponentRun:
    """One model's denoising within a request."""

    model: StreamedModel
    number: int
    hidden_bytes: int
    branches: int
    can_share: bool
    # What was free as it began, with what the model already held.
    reach_bytes: int
    cache_bytes: int
    sizer: ResidencySearch

    @property
    def phase(self) -> StageKey:
        kind = self.number, self.model.variant, self.branches, self.can_share
        return StageKey(kind, (self.hidden_bytes,))


class Planner:
    def __init__(
        self,
        device: Device,
        settings: Settings,
        models: Sequence[StreamedModel],
        headroom: ActivationMemory,
    ) -> None:
        # The DiTs' weights outside their blocks, which stay on the device.
        self.fixed_bytes = 0
        # What the exchange's caches take of the cap. Free memory counts them as activations.
        self.reserved_bytes = 0
        self.plan: Plan | None = None
        self._device, self._settings, self._models = device, settings, models
        self._headroom = headroom
        self._sizers: dict[Hashable, ResidencySearch] = {}
        self._revisions = Revisions(settings)

    def prepare(self) -> None:
        """Refuse settings that cannot run. `auto` gives up packing where raw weights fit better."""
        room = self._settings, self.fixed_bytes, self._device.free_bytes()
        budget.check_room(*room, [model.sizes for model in self._models])
        for model in self._models:
            if self._settings.pack is None and budget.fits_better_raw(*room, model.sizes):
                logger.warning("ChunkFlow has no device memory to unpack in, so it packs nothing.")
                model.unpack()
            self._revisions.of(model, self.fixed_bytes)
        first = self._models[0]
        nbytes = self._budget(first, room[2], budget.activation_bytes(0, 1))
        self.adopt(fit_plan(first.sizes, self._settings.resident, nbytes), first)

    def begin_turn(
        self, model: StreamedModel, hidden_bytes: int, branches: int, *, may_share: bool
    ) -> ComponentRun:
        work = self._revisions.of(model, self.fixed_bytes).timed_bytes, model.variant
        number, reach = self._models.index(model), self._device.free_bytes() + model.resident_bytes
        can_share = may_share and self._has_room_to_share(model, hidden_bytes, branches, reach)
        move = self._settings.resident is None and self._device.has_timings
        key = number, work, hidden_bytes, branches, can_share
        sizer = get_or_add(self._sizers, key, ResidencySearch(move=move))
        cache_bytes = model.cache.wanted_bytes * branches
        return ComponentRun(
            model, number, hidden_bytes, branches, can_share, reach, cache_bytes, sizer
        )

    def is_probing(self, turn: ComponentRun) -> bool:
        """`auto` leaves generous room until it has seen what a step of this size needs."""
        return self._settings.resident is None and not self._headroom.has_seen(turn.phase)

    def choose(self, turn: ComponentRun, *, keep_cache: bool = False) -> Plan:
        revision = self._revisions.of(turn.model, self.fixed_bytes)
        settings, sizes = self._settings, revision.sizes
        needed = self._headroom.needed_bytes(turn.phase)
        activations = needed or budget.activation_bytes(
            turn.hidden_bytes, turn.branches if turn.can_share else 1
        )
        room = self._budget(turn.model, turn.reach_bytes, activations)
        share = 0 if needed is None and settings.resident is None else revision.share
        prefer_cache = keep_cache or bool(settings.text_cache)
        plan = fit_plan(sizes, share, room, cache_bytes=turn.cache_bytes, prefer_cache=prefer_cache)
        return turn.sizer.choose(sizes, room, plan) if share is None else plan

    def retreat(self, turn: ComponentRun, plan: Plan) -> Plan:
        """For a plan that could not be allocated: the same without what `auto` had added."""
        share = self._settings.resident or 0
        smaller = plan_share(turn.model.sizes, share, plan.packed_residents, plan.cache_bytes)
        turn.reach_bytes = smaller.device_bytes
        return min(plan, smaller, key=lambda plan: plan.device_bytes)

    def adopt(self, plan: Plan, model: StreamedModel) -> None:
        if plan == self.plan:
            return
        self.plan = plan
        remarks = []
        if not plan.overlaps:
            remarks.append(" They hold one block, so copies cannot overlap compute.")
        if model.cache.wanted_bytes and not plan.cache_bytes:
            remarks.append(" The text cache is off for want of memory.")
        is_setback = not plan.overlaps or (remarks and self._settings.text_cache)
        logger.log(
            logging.WARNING if is_setback else logging.INFO,
            "ChunkFlow keeps %s of block weights on the device%s, and fetches %s a pass through "
            "%s of buffers.%s",
            format_size(plan.resident_bytes),
            ", packed" if plan.packed_residents else "",
            format_size(plan.wire_bytes),
            format_size(plan.buffer_bytes),
            "".join(remarks),
        )

    def _budget(self, model: StreamedModel, reach_bytes: int, activations: int) -> int:
        settings, fixed = self._settings, self.fixed_bytes + self.reserved_bytes
        return budget.block_budget(settings, model.sizes, fixed, reach_bytes, activations)

    def _has_room_to_share(
        self, model: StreamedModel, hidden_bytes: int, branches: int, reach_bytes: int
    ) -> bool:
        """Whether waiting branches fit beside the least that the weights need."""
        weights = smallest_overlapping_plan(model.sizes, self._settings.resident).device_bytes
        needed = weights + budget.activation_bytes(hidden_bytes, branches)
        if self._settings.lockstep or needed <= reach_bytes:
            return True
        logger.info("ChunkFlow runs guidance branches in turn, as memory may not hold two.")
        return False
