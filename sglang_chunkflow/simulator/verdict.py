"""Whether a request runs, and the simplest way to serve it that is about as fast as any."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sglang_chunkflow.simulator import stock
from sglang_chunkflow.simulator.options import Option
from sglang_chunkflow.simulator.prediction import CLOSE_ENOUGH
from sglang_chunkflow.simulator.request import Run, chunkflow_run

# A gain below this is within the simulator's error, and not worth a plugin.
AS_FAST = 1.03


@dataclass(frozen=True)
class Verdict:
    """The three ways to serve a request, each at its best."""

    no_offload: Run
    stock: Run
    chunkflow: Run

    @property
    def runs(self) -> tuple[Run, Run, Run]:
        """Simplest first."""
        return self.no_offload, self.stock, self.chunkflow

    @property
    def best(self) -> Run | None:
        return _first_fast(self.runs, AS_FAST)


def _first_fast(runs: Iterable[Run], slack: float) -> Run | None:
    fitting = [run for run in runs if not run.shortages]
    fastest_s = min((run.seconds for run in fitting), default=0)
    return next((run for run in fitting if run.seconds <= slack * fastest_s), None)


def judge(options: Sequence[Option], best: Option) -> Verdict:
    """The other ways may take any split, but no more memory than the user allows ChunkFlow."""
    memory_bytes, cap = best.predictor.memory_bytes, best.settings.memory
    if best.settings.resident is not None:
        cap = max(best.chosen.weight_bytes, stock.least_dit_bytes(best.scenario))
    caps, others = stock.Caps(cap, best.settings.host_memory), []
    for run_of in (stock.resident_run, stock.stock_run):
        runs = [run_of(option.scenario, memory_bytes, caps) for option in options]
        others.append(_first_fast(runs, CLOSE_ENOUGH) or min(runs, key=lambda run: run.gpu_bytes))
    return Verdict(others[0], others[1], chunkflow_run(best))
