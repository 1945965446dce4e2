"""Turns the settings and the device's free memory into a plan for a model's next run."""

import logging
from collections.abc import Sequence

from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.planning import budget
from sglang_chunkflow.planning.residency import Plan, fit_plan, is_packed
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.streaming.model import StreamedModel
from sglang_chunkflow.units import format_size

logger = logging.getLogger(__name__)


class Allotment:
    def __init__(self, device: Device, settings: Settings) -> None:
        # The DiTs' weights outside their blocks, which stay on the device.
        self.fixed_bytes = 0
        self.plan: Plan | None = None
        self._device, self._settings = device, settings

    def check_room(self, models: Sequence[StreamedModel]) -> None:
        """Refuse settings that cannot run. `auto` gives up packing where raw weights fit better."""
        room = self._settings, self.fixed_bytes, self._device.free_bytes()
        packed = [model for model in models if is_packed(model.sizes)]
        if (
            packed
            and self._settings.pack is None
            and not budget.can_overlap(*room, [model.sizes for model in models])
        ):
            logger.warning(
                "ChunkFlow has too little device memory to unpack in, so it packs nothing."
            )
            for model in packed:
                model.unpack()
        budget.check_room(*room, [model.sizes for model in models])

    def options(self, model: StreamedModel, hidden_bytes: int, branches: int) -> tuple[Plan, Plan]:
        """The plan that sends the fewest bytes, and the best with raw residents."""
        settings = self._settings
        free = self._device.free_bytes() + model.resident_bytes
        activations = budget.activation_bytes(hidden_bytes, branches)
        room = budget.block_budget(settings, model.sizes, self.fixed_bytes, free, activations)
        leanest, raw = (
            fit_plan(
                model.sizes,
                settings.resident,
                room,
                cache_bytes=model.cache.wanted_bytes * branches,
                prefer_cache=bool(settings.text_cache),
                prefer_raw=prefer_raw,
            )
            for prefer_raw in (False, True)
        )
        return leanest, raw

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
