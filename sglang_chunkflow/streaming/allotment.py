"""Turns the settings and the device's free memory into a plan for a model's next run."""

import logging
from collections.abc import Sequence
from functools import partial

from sglang_chunkflow.device import readiness
from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.planning import budget
from sglang_chunkflow.planning.residency import Plan, fit_plan, smallest_overlapping_plan
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.streaming.model import StreamedModel
from sglang_chunkflow.streaming.pilot import Outlook, Pilot
from sglang_chunkflow.units import format_size

logger = logging.getLogger(__name__)


class Allotment:
    def __init__(
        self, device: Device, settings: Settings, models: Sequence[StreamedModel], pilot: Pilot
    ) -> None:
        # The DiTs' weights outside their blocks, which stay on the device.
        self.fixed_bytes = 0
        self.plan: Plan | None = None
        self._device, self._settings, self._models, self._pilot = device, settings, models, pilot
        self._link_bytes_per_s = readiness.GUESSED_LINK_BYTES_PER_S

    def prepare(self) -> None:
        """Refuse settings that cannot run. `auto` gives up packing where raw weights fit better."""
        room = self._settings, self.fixed_bytes, self._device.free_bytes()
        budget.check_room(*room, [model.sizes for model in self._models])
        for model in self._models:
            if self._settings.pack is None and budget.fits_better_raw(*room, model.sizes):
                logger.warning("ChunkFlow has no device memory to unpack in, so it packs nothing.")
                model.unpack()
        self._link_bytes_per_s = readiness.rough_link_bytes_per_s(self._device)
        first = self._models[0]
        self._adopt(self._options(first, budget.activation_bytes(0, 1), 0)[0], first)

    def plan_run(
        self, model: StreamedModel, hidden_bytes: int, branches: int, *, may_share: bool
    ) -> Plan:
        """Also starts the pilot, through which the ranks agree."""
        can_share = may_share and self._has_room_to_share(model, hidden_bytes, branches)
        activations = budget.activation_bytes(hidden_bytes, branches if can_share else 1)
        leanest, raw = self._options(model, activations, model.cache.wanted_bytes * branches)
        outlook = Outlook(
            model=self._models.index(model),
            hidden_bytes=hidden_bytes,
            branches=branches,
            can_share=can_share,
            link_ms=1e3 * leanest.wire_bytes / self._link_bytes_per_s,
            raw_link_ms=1e3 * raw.wire_bytes / self._link_bytes_per_s,
            caches=(leanest.cache_bytes > 0, raw.cache_bytes > 0),
        )
        self._pilot.start(outlook)
        if any(outlook.caches) and not self._pilot.all_ranks_cache:
            leanest, raw = self._options(model, activations, 0)
        plan = leanest if self._pilot.choices.packed_residents else raw
        self._adopt(plan, model)
        return plan

    def _has_room_to_share(self, model: StreamedModel, hidden_bytes: int, branches: int) -> bool:
        """Whether waiting branches fit beside the least that the weights need."""
        weights = smallest_overlapping_plan(model.sizes, self._settings.resident).device_bytes
        needed = weights + budget.activation_bytes(hidden_bytes, branches)
        if self._settings.lockstep or needed <= self._free(model):
            return True
        logger.info("ChunkFlow runs guidance branches in turn, as memory may not hold two.")
        return False

    def _options(
        self, model: StreamedModel, activation_bytes: int, cache_bytes: int
    ) -> tuple[Plan, Plan]:
        """The plan that sends the fewest bytes, and the best with raw residents."""
        settings, sizes, free = self._settings, model.sizes, self._free(model)
        room = budget.block_budget(settings, sizes, self.fixed_bytes, free, activation_bytes)
        fit = partial(fit_plan, sizes, settings.resident, room, cache_bytes=cache_bytes)
        leanest, raw = (
            fit(prefer_cache=bool(settings.text_cache), prefer_raw=raw) for raw in (False, True)
        )
        return leanest, raw

    def _free(self, model: StreamedModel) -> int:
        return self._device.free_bytes() + model.resident_bytes

    def _adopt(self, plan: Plan, model: StreamedModel) -> None:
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
