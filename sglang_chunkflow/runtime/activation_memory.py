"""Measures how much device memory everything but the DiT's weights takes, by size of request."""

from collections.abc import Hashable
from dataclasses import dataclass

from sglang_chunkflow.device.peaks import Peaks
from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.planning import budget
from sglang_chunkflow.planning.lru import MAX_SIZES, get_or_add

_PHASES_A_REQUEST = 3


@dataclass(frozen=True)
class StageKey:
    """A part of a request: before denoising, during it, or after. Sizes compare within a kind."""

    kind: Hashable
    size: budget.Size


class ActivationMemory:
    def __init__(self, device: Device, peaks: Peaks) -> None:
        # SGLang reads and resets the peak counter itself while it warms up.
        self.is_measuring = True
        self._device, self._peaks = device, peaks
        self._taken: dict[StageKey, int] = {}
        self._trusted: dict[StageKey, int] = {}
        self._phase: StageKey | None = None
        self._baseline = 0

    def needed_bytes(self, phase: StageKey) -> int | None:
        """Beyond what is allocated as the phase begins. `None` until one of its kind has run."""
        sizes = {seen.size: n for seen, n in self._taken.items() if seen.kind == phase.kind}
        return budget.needed_bytes(sizes, phase.size)

    def has_seen(self, phase: StageKey) -> bool:
        return phase in self._taken

    def begin(self, phase: StageKey, *, reserved_bytes: int = 0) -> None:
        """Call it once the weights are allocated, but for `reserved_bytes` that are still due."""
        if self.is_measuring:
            self._peaks.take(self)
            self._phase, self._baseline = phase, self._device.allocated_bytes() + reserved_bytes

    def end(self) -> None:
        phase, self._phase = self._phase, None
        if phase is not None:
            most = get_or_add(self._taken, phase, 0, _PHASES_A_REQUEST * MAX_SIZES)
            self._taken[phase] = max(most, self._peaks.take(self) - self._baseline)

    def skip(self) -> None:
        self._phase = None

    def commit(self) -> None:
        self.end()
        self._trusted = dict(self._taken)

    def discard(self, *, out_of_memory: bool) -> None:
        """A request that failed stopped short of its peak, or showed the figures to be wrong."""
        if out_of_memory:
            self._trusted = {}
        self._phase, self._taken = None, dict(self._trusted)
