"""Keeps plans within the cap, and timings valid, when updated weights pack better or worse."""

import logging
from dataclasses import dataclass

from sglang_chunkflow.fetch.model import StreamedModel
from sglang_chunkflow.planning import budget
from sglang_chunkflow.planning.residency import BlockSizes, smallest_plan
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.units import format_size

logger = logging.getLogger(__name__)

# A merged adapter changes packed sizes by less, so switching adapters does not restart the timing.
_SAME_SIZE = 0.02


@dataclass
class Revision:
    sizes: BlockSizes
    # The residency to plan for. `None` is as much as fits.
    share: float | None
    # Timings hold while this stays the same. It is the model's packed size when they began.
    timed_bytes: int


class Revisions:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._latest: dict[StreamedModel, Revision] = {}

    def of(self, model: StreamedModel, fixed_bytes: int) -> Revision:
        """The first call must find sizes that start-up has accepted."""
        old = self._latest.get(model)
        if old is not None and old.sizes is model.sizes:
            return old
        share = self._fit(model, fixed_bytes) if old else self._settings.resident
        nbytes = sum(bundle.wire for block in model.sizes for bundle in block)
        if old and abs(nbytes - old.timed_bytes) <= _SAME_SIZE * old.timed_bytes:
            nbytes = old.timed_bytes
        self._latest[model] = Revision(model.sizes, share, nbytes)
        return self._latest[model]

    def _fit(self, model: StreamedModel, fixed_bytes: int) -> float | None:
        """It never refuses: one raw block fits any cap, and the other ranks may be going ahead."""
        settings = self._settings
        if settings.memory is None:
            return settings.resident
        room = settings.memory - fixed_bytes
        if smallest_plan(model.sizes, 0).device_bytes > room or (
            settings.pack is None
            and budget.fits_better_raw(settings, fixed_bytes, room, model.sizes)
        ):
            logger.warning(
                "ChunkFlow has no room under --chunkflow-memory to unpack the updated weights "
                "in, so it packs nothing from now on."
            )
            model.unpack()
        needed = smallest_plan(model.sizes, settings.resident).device_bytes
        if needed <= room:
            return settings.resident
        logger.warning(
            "ChunkFlow keeps less than --chunkflow-resident asks for, as the updated weights pack "
            "less well. That share now needs --chunkflow-memory %s.",
            format_size(fixed_bytes + needed),
        )
        return None
