"""What `auto` saves, and the tables that it comes to."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from harness.page import Row, table
from sglang_chunkflow.runtime.step_timer import TRACE_EVERY
from sglang_chunkflow.tools.ab.figures import Spread
from sglang_chunkflow.tools.ab.table import spread
from sglang_chunkflow.units import GIB

FORMAT, VERSION = "chunkflow-auto", 1
NEAR, MORE_MEMORY, STATS_COST = 0.03, 0.1, 0.005


@dataclass
class Timed:
    """One residency, or `auto` where the share is `None`."""

    share: float | None
    weight_bytes: int = 0
    step_ms: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.step_ms)


@dataclass
class Choice:
    """What `auto` chose at one batch and cap, and then each residency set by hand."""

    batch: int
    cap_bytes: int | None
    settled: bool
    timed: list[Timed]


@dataclass
class Tracing:
    """Steps of one request, in which every other step has its parts timed."""

    batch: int
    share: float
    with_ms: list[float]
    without_ms: list[float]


@dataclass
class Saved:
    """The results file."""

    format: str
    version: int
    setting: str
    identical: bool = True
    # The denoising stage of each request of a new size, in order.
    resident_ms: list[float] = field(default_factory=list)
    bare_ms: list[float] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    tracing: list[Tracing] = field(default_factory=list)


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def _ms(values: Sequence[float]) -> str:
    return spread(Spread.of(values), 1)


def _spare_row(saved: Saved) -> Iterator[Row]:
    if len(saved.bare_ms) > 1:
        resident, (first, *later) = saved.resident_ms[1:], saved.bare_ms
        over = [ms / statistics.median(resident) - 1 for ms in later]
        yield {
            "No offload ms": _ms(resident),
            "First request ms": f"{first:.1f}",
            "Later requests ms": _ms(later),
            "Each over no offload": ", ".join(f"{each:+.1%}" for each in over),
            f"All within {NEAR:.0%}": _verdict(max(over) <= NEAR),
        }


def _choice_row(choice: Choice) -> Row:
    auto, *by_hand = choice.timed
    by_hand = [t for t in by_hand if t.weight_bytes <= (choice.cap_bytes or t.weight_bytes)]
    best = min(by_hand, key=lambda timed: timed.median)
    as_fast = [timed for timed in by_hand if timed.median <= auto.median] or [best]
    least = min(as_fast, key=lambda timed: timed.weight_bytes)
    slower, more = auto.median / best.median - 1, auto.weight_bytes / least.weight_bytes - 1

    def cell(timed: Timed) -> str:
        return f"{_ms(timed.step_ms)} ms in {timed.weight_bytes / GIB:.2f} GiB"

    return {
        "Batch": str(choice.batch),
        "Cap": f"{choice.cap_bytes / GIB:.2f} GiB" if choice.cap_bytes else "none",
        "`auto`": cell(auto) + ("" if choice.settled else ", still tuning"),
        "Fastest by hand": f"{best.share:g}: {cell(best)}",
        "Least by hand as fast as `auto`": f"{least.share:g}: {cell(least)}",
        f"Within {NEAR:.0%}": f"{slower:+.1%}, {_verdict(slower <= NEAR)}",
        f"Memory within {MORE_MEMORY:.0%}": f"{more:+.1%}, {_verdict(more <= MORE_MEMORY)}",
    }


def _tracing_row(tracing: Tracing) -> Row:
    cost = statistics.median(tracing.with_ms) / statistics.median(tracing.without_ms) - 1
    mean = cost / TRACE_EVERY
    return {
        "Batch": str(tracing.batch),
        "Resident": f"{tracing.share:g}",
        "Step without marks ms": spread(Spread.of(tracing.without_ms), 2),
        "With marks ms": spread(Spread.of(tracing.with_ms), 2),
        "Cost to that step": f"{cost:+.2%}",
        f"At one step in {TRACE_EVERY}": f"{mean:+.2%}, {_verdict(mean < STATS_COST)}",
    }


def section(saved: Saved | None) -> str:
    if saved is None:
        return "Not measured."
    outputs = "identical to" if saved.identical else "**DIFFERENT** from"
    tables = {
        "With memory to spare: the whole denoising stage of four-step requests at batch 1": table(
            _spare_row(saved)
        ),
        "Against residencies set by hand": table(map(_choice_row, saved.choices)),
        "The cost of the statistics": table(map(_tracing_row, saved.tracing)),
    }
    parts = [f"{saved.setting}. Outputs were {outputs} no offload's."]
    parts += [f"{title}:\n\n{text or 'Not measured.'}" for title, text in tables.items()]
    return "\n\n".join(parts)
