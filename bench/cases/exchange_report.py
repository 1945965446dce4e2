"""Prints the tables of a report that `exchange` saved."""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path
from statistics import median

from harness import RESULTS, results
from sglang_chunkflow.stats import ExchangeStats
from sglang_chunkflow.tools.ab.figures import Spread
from sglang_chunkflow.tools.ab.table import spread
from sglang_chunkflow.tools.text import grid

FORMAT, VERSION = "chunkflow-exchange", 1
STOCK = "none"
ARMS = (STOCK, "v-first", "v-major", "v-first+v-major")

_TIMES = ("Case", "Transport", "Exchange", "Step ms (range)", "Exposed ms", "Saved", "Net", "Bytes")
_SPLITS = ("Fused GEMM (rows x in x out)", "Values changed by splitting", "Largest change")
_LEGEND = """\
Exposed: the time a step waits in collectives. Saved: how much of stock's is gone.
Net: the step time gained, as a share of stock's exposed time, so with all overheads counted.
Bytes: of the input exchange, against stock's."""


@dataclass
class Sample:
    """One request. Its times are means over all steps, as v-major's steps differ."""

    device: str
    case: str
    transport: str
    arm: str
    step_ms: float
    exposed_ms: float
    exchange: ExchangeStats | None


@dataclass
class Saved:
    """The report's file."""

    format: str
    version: int
    server_flags: list[str]
    samples: list[Sample] = field(default_factory=list)


def load(path: Path) -> Saved:
    return results.load(path, Saved, FORMAT, VERSION)


def _medians(samples: Sequence[Sample]) -> tuple[float, float]:
    return median(s.step_ms for s in samples), median(s.exposed_ms for s in samples)


def _row(samples: Sequence[Sample], stock: Sequence[Sample]) -> list[str]:
    first, steps = samples[0], [sample.step_ms for sample in samples]
    (step, exposed), (stock_step, stock_exposed) = _medians(samples), _medians(stock)
    cells = [first.case, first.transport, first.arm]
    cells += [spread(Spread.of(steps), 1), f"{exposed:.1f}"]
    if first.exchange is None:
        return [*cells, "", "", ""]
    sent = first.exchange.sent_bytes / first.exchange.full_bytes
    shares = 1 - exposed / stock_exposed, (stock_step - step) / stock_exposed, sent
    return cells + [f"{share:.0%}" for share in shares]


def render(saved: Saved) -> str:
    cells = defaultdict(list)
    for sample in saved.samples:
        cells[sample.case, sample.transport, sample.arm].append(sample)
    times = [_row(samples, cells[*key[:2], STOCK]) for key, samples in list(cells.items())]
    trials = dict.fromkeys(
        astuple(trial) for s in saved.samples if s.exchange for trial in s.exchange.gemm_splits
    )
    splits = [
        [f"{rows}x{inputs}x{outputs}", f"{100 * share:.3g}%", f"{largest:.3g}"]
        for rows, inputs, outputs, share, largest in trials
    ]
    device = saved.samples[0].device
    heading = f"Emulated on {device}, with random weights. {' '.join(saved.server_flags)}".strip()
    if device == "CPU":
        heading += " A CPU overlaps nothing, so its times mean nothing."
    parts = heading, grid([_TIMES, *times]), _LEGEND, grid([_SPLITS, *splits])
    return "\n\n".join(parts)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default, note = RESULTS / "exchange.json", "default: bench/results/exchange.json"
    parser.add_argument("report", type=Path, nargs="?", default=default, help=note)


def run(args: argparse.Namespace) -> int:
    saved = load(args.report)
    print(render(saved) if saved.samples else f"{args.report} holds no samples.")
    return 0
