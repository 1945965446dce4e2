"""How much device memory all but residents and the DiT's buffers takes, by stage and size."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sglang_chunkflow.device.peaks import Peaks
from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.planning import budget
from sglang_chunkflow.planning.lru import MAX_SIZES, get_or_add

_STAGES_A_REQUEST = 3
_READER = "stages"
# A failure may have been another process's doing, so this many successes in a row take one back.
SUCCESSES_PER_FAILURE = 32


@dataclass(frozen=True)
class StageKey:
    """A part of a request: before denoising, during it, or after. Sizes compare within a kind."""

    kind: Hashable
    size: budget.Size
    # SGLang skips encoders whose inputs it has cached, and the peak then says too little.
    may_be_skipped: bool = False


class StagePeaks:
    """One request's measurements: the most that each stage allocated beyond what it began with."""

    def __init__(self, device: Device, peaks: Peaks, *, is_on: bool) -> None:
        self.is_on = is_on
        self.taken: dict[StageKey, int] = {}
        self.begun: set[StageKey] = set()
        self._device, self._peaks = device, peaks
        self._stage: StageKey | None = None
        self._baseline = 0

    def begin(self, stage: StageKey, *, due_bytes: int = 0) -> None:
        """Call it once the weights are allocated, but for `due_bytes` of them."""
        if self.is_on:
            self._peaks.take(_READER)
            self._stage, self._baseline = stage, self._device.allocated_bytes() + due_bytes
            self.begun.add(stage)

    def sample(self) -> None:
        if self._stage is not None:
            peak = self._peaks.take(_READER) - self._baseline
            self.taken[self._stage] = max(self.taken.get(self._stage, 0), peak)

    def end(self) -> None:
        self.sample()
        self._stage = None

    def skip(self) -> None:
        self._stage = None

    @contextmanager
    def moving_weights(self) -> Iterator[None]:
        """What is allocated and freed meanwhile is not the stage's."""
        self.sample()
        before = self._device.allocated_bytes()
        yield
        if self._stage is not None:
            self._baseline += self._device.allocated_bytes() - before
            self._peaks.take(_READER)


@dataclass
class _Need:
    """What is known of one stage at one size."""

    nbytes: int | None = None
    # How often a request with this stage ran out of memory while its measurement was trusted.
    failures: int = 0
    successes: int = 0
    is_in_doubt: bool = False
    # Whether encoders are known to have run in a request that was measured.
    has_encoded: bool = False


class ActivationMemory:
    """What stages have needed on this rank. A request's own measurements count at once."""

    def __init__(self) -> None:
        self._needs: dict[StageKey, _Need] = {}

    def needed_bytes(self, stage: StageKey, request: StagePeaks) -> int | None:
        """The room to leave as it begins. `None` means all there is, as nothing is known."""
        own = self._needs.get(stage, _Need())
        if own.is_in_doubt:
            return None
        sizes: dict[budget.Size, int] = {}
        known = ((seen, need.nbytes) for seen, need in self._needs.items())
        for seen, nbytes in (*known, *request.taken.items()):
            if seen.kind == stage.kind and nbytes is not None:
                sizes[seen.size] = max(nbytes, sizes.get(seen.size, 0))
        if stage.may_be_skipped and not own.has_encoded:
            sizes = dict.fromkeys(sizes, max(sizes.values(), default=0))
        return budget.needed_bytes(sizes, stage.size, own.failures)

    def estimate_bytes(self, stage: StageKey, measures: int | None = None) -> int | None:
        """What it would take, by smaller sizes of its kind. Only the first `measures` count."""
        needs = ((s, need.nbytes) for s, need in self._needs.items() if s.kind == stage.kind)
        sizes = {seen.size[:measures]: nbytes for seen, nbytes in needs if nbytes}
        return budget.scaled_bytes(sizes, stage.size[:measures])

    def has_seen(self, stage: StageKey) -> bool:
        return stage in self._needs

    def has_failed(self, stage: StageKey) -> bool:
        return stage in self._needs and self._needs[stage].failures > 0

    def learn(self, request: StagePeaks, *, has_encoded: bool = False) -> None:
        """From one that finished. Any other stopped short of its peaks."""
        for stage, nbytes in request.taken.items():
            need = self._need(stage)
            need.nbytes, need.is_in_doubt = max(nbytes, need.nbytes or 0), False
            need.successes += 1
            need.has_encoded |= has_encoded
            if need.failures and need.successes % SUCCESSES_PER_FAILURE == 0:
                need.failures -= 1

    def learn_skippable(self, request: StagePeaks) -> None:
        """From one that failed later on. It has filled SGLang's cache, so a repeat shows less."""
        for stage, nbytes in request.taken.items():
            if stage.may_be_skipped:
                need = self._need(stage)
                need.nbytes = max(nbytes, need.nbytes or 0)

    def doubt(self, request: StagePeaks) -> None:
        """It ran out of memory, so its stages get all the room until they are measured again."""
        for stage in request.begun:
            need = self._need(stage)
            need.failures += not need.is_in_doubt  # In doubt, it had all the room already.
            need.successes, need.is_in_doubt = 0, True

    def _need(self, stage: StageKey) -> _Need:
        return get_or_add(self._needs, stage, _Need(), _STAGES_A_REQUEST * MAX_SIZES)
