"""What one saved case comes to."""

from collections.abc import Iterable, Mapping

from cases.sweeps.arms import DEFAULTS, DIFFUSERS, DIFFUSERS_RESIDENT, NO_OFFLOAD, STOCK
from cases.sweeps.store import Record
from cases.sweeps.suite import STARTUP
from sglang_chunkflow.tools.ab.figures import CaseResult, Figures, figures_of


class Outcome(CaseResult):
    """One case's figures, by the name of each arm."""

    def __init__(self, record: Record) -> None:
        super().__init__(record.report, 0)
        self.record, self.point = record, record.point
        diffusers = [figures_of(arm, arm.cases[0]) for arm in record.diffusers if not arm.failure]
        self.arms = {figures.arm.name: figures for figures in (*self.finished, *diffusers)}
        self.ours = self.arms.get(DEFAULTS)
        if any(arm.kind == "stock" for arm, _ in self.failed):
            self.stock = None  # The one that failed may have been the best.
        if self.stock:
            self.arms[STOCK] = self.stock

    @property
    def our_arms(self) -> list[Figures]:
        return [figures for figures in self.finished if figures.arm.kind == "chunkflow"]

    def ratio(self, arm: str, base: str) -> float | None:
        """`arm`'s median step over `base`'s."""
        if arm not in self.arms or base not in self.arms:
            return None
        return self.arms[arm].step_ms.median / self.arms[base].step_ms.median

    def gain(self, arm: str = DEFAULTS) -> float | None:
        return self.ratio(STOCK, arm)

    def overhead(self, arm: str = DEFAULTS) -> float | None:
        ratio = self.ratio(arm, DIFFUSERS_RESIDENT if arm == DIFFUSERS else NO_OFFLOAD)
        return None if ratio is None else ratio - 1

    @property
    def over_bound(self) -> float | None:
        bound = self.bound_ms(self.ours) if self.ours and self.resident else None
        return self.ours.step_ms.median / bound - 1 if self.ours and bound else None

    @property
    def identical(self) -> bool | None:
        """Whether every arm of ours gave no offload's output."""
        verdicts = [self.matches(figures) for figures in self.our_arms]
        if False in verdicts:
            return False
        unfinished = any(arm.kind == "chunkflow" for arm, _ in self.failed)
        return None if None in verdicts or unfinished else True

    def stalls(self, arm: str) -> tuple[float, float, float] | None:
        """A step's milliseconds of compute, of collectives, and of all that offload adds."""
        if self.resident is None or arm not in self.arms:
            return None
        step, collectives = self.arms[arm].step_ms.median, self.arms[arm].collective_ms.median
        alone = self.resident.step_ms.median - self.resident.collective_ms.median
        compute = min(alone, step - collectives)
        return compute, collectives, step - collectives - compute


class Results:
    """Every saved case, with the start-up case apart."""

    def __init__(self, records: Mapping[str, Record]) -> None:
        self.records = list(records.values())
        self.startup = next((r for r in self.records if r.point.group == STARTUP), None)
        self.cases = {name: Outcome(r) for name, r in records.items() if r is not self.startup}

    def of(self, group: str, transports: Iterable[str]) -> list[Outcome]:
        """From the smallest workload and memory up, and in the order of `transports` within."""
        order = list(transports)
        found = [c for c in self.cases.values() if c.point.group == group]
        return sorted(
            (case for case in found if case.point.transport in order),
            key=lambda c: (c.point.tokens, c.point.memory, order.index(c.point.transport)),
        )
