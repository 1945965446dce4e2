"""Times the steps that a tuner asks for, and holds the choices that apply right now."""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from sglang_chunkflow.device.protocol import Device, Timestamp
from sglang_chunkflow.planning.lru import get_or_add
from sglang_chunkflow.planning.trials import TransferOptions, Trials, Workload, first_options
from sglang_chunkflow.settings import Settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankProposal:
    """What one rank sees at the start of a run."""

    model: int
    hidden_bytes: int
    branches: int
    can_share: bool
    link_ms: float
    # Whether its plan copies or unpacks anything, and has room for the cache.
    fetches: bool = True
    caches: bool = False
    # Its residency is not settled, so a trial would time two changes at once.
    sizing: bool = False
    # The previous run's trial steps. `None` for one that skipped blocks.
    step_ms: Sequence[float | None] = ()


# Gives every rank that runs blocks together all of their outlooks.
Gather = Callable[[RankProposal], list[RankProposal]]


class Autotuner:
    def __init__(self, device: Device, settings: Settings, gather: Gather, *, gated: bool) -> None:
        self.choices = self._usual = self._first = first_options(settings, gated=gated)
        self._device, self._settings, self._gather = device, settings, gather
        self._tuners: dict[Hashable, Trials] = {}
        self._tuner: Trials | None = None
        self._script: list[TransferOptions] = []
        # Each step's end, and how many blocks it called.
        self._marks: list[tuple[Timestamp, int]] = []
        self._running = False
        self.all_ranks_cache = self.is_alone = False

    @property
    def is_tuning(self) -> bool:
        return bool(self._script)

    @property
    def is_trying(self) -> bool:
        """Whether this step runs under other choices than the best."""
        return self.choices != self._usual

    def start(self, own: RankProposal) -> None:
        """Every rank must call this at the same block. The slowest rank's figures count."""
        if self.is_alone:
            return self._start_alone(own)
        ranks = self._gather(replace(own, step_ms=self._timings()))
        if self._tuner is not None:
            steps = zip(self._script, zip(*(r.step_ms for r in ranks), strict=False), strict=False)
            self._tuner.learn((c, max(ms)) for c, ms in steps if None not in ms)
        workload = Workload(max(rank.link_ms for rank in ranks), own.branches)
        sizing = any(rank.sizing for rank in ranks)
        # With every weight resident there is no fetch to share.
        is_wanted = self._settings.lockstep or sizing or any(rank.fetches for rank in ranks)
        share = is_wanted and all(rank.can_share for rank in ranks)
        key = own.model, max(rank.hidden_bytes for rank in ranks), own.branches, share
        self._tuner = tuner = self._tuner_for(key, share)
        was_best = tuner.best
        self._script = tuner.script(workload) if self._device.has_timings and not sizing else []
        if tuner.best != was_best:
            logger.info("ChunkFlow timed this size of request, and now uses %s.", tuner.best)
        self.choices = self._usual = tuner.best
        # Under tensor parallelism, filling the cache takes a collective that a full one skips.
        self.all_ranks_cache = all(rank.caches for rank in ranks)
        self._marks, self._running = [], True

    def end_step(self, calls: int) -> None:
        done = len(self._marks)
        if self._running and self._script and done <= len(self._script):
            self._marks.append((self._device.timestamp(), calls))
            self.choices = self._script[done] if done < len(self._script) else self._usual

    def stop(self) -> None:
        self.choices, self._running = self._usual, False

    def _start_alone(self, own: RankProposal) -> None:
        """Without trials, so that this rank's tuners stay the same as the others'."""
        share = self._first.lockstep and own.can_share
        self.choices = self._usual = replace(self._first, lockstep=share)
        self.all_ranks_cache, self._running = own.caches, False

    def _tuner_for(self, key: Hashable, share: bool) -> Trials:
        first = replace(self._first, lockstep=self._first.lockstep and share)
        return get_or_add(self._tuners, key, Trials(self._settings, first))

    def _timings(self) -> list[float | None]:
        """The step that opened the run is not among them, as it also loads and compiles."""
        marks = self._marks
        return [
            self._device.elapsed_ms(start, end) if calls == marks[0][1] else None
            for (start, _), (end, calls) in pairwise(marks)
        ]
