"""The rows of the page's tables, and a case's summary during a run."""

from collections.abc import Sequence

from bench_options import ONE_GPU
from cases.sweeps.arms import DEFAULTS, NO_OFFLOAD, PAPER, STOCK
from cases.sweeps.outcome import Outcome
from cases.sweeps.store import Record, Start
from harness.page import Row
from harness.points import EMULATED
from sglang_chunkflow.tools.ab.figures import Spread
from sglang_chunkflow.tools.ab.table import MATCHES, choices, spread
from sglang_chunkflow.units import GIB

_COLUMNS = {NO_OFFLOAD: "No offload", STOCK: "Stock", DEFAULTS: "ChunkFlow"}
# A step that spends this share of its time waiting is limited by the link.
_WAITING = 0.1


def _steps(case: Outcome | None) -> Row:
    arms = case.arms if case else {}
    return {
        f"{title} ms": f"{arms[arm].step_ms.median:.0f}" if arm in arms else "-"
        for arm, title in _COLUMNS.items()
    }


def _gain(case: Outcome | None, arm: str = DEFAULTS) -> str:
    gain = case and case.gain(arm)
    return f"{gain:.2f}x" if gain else "-"


def workload_row(cases: Sequence[Outcome]) -> Row:
    """One request, over each transport that it is saved for."""
    point, by_transport = cases[0].point, {case.point.transport: case for case in cases}
    alone = by_transport.get(ONE_GPU)
    return {
        "Case": f"`{point.name.rpartition('/')[0]}`" + "*" * point.in_paper,
        **_steps(alone),
        "Gain": _gain(alone),
        **{f"Two ranks, {name}": _gain(by_transport.get(name)) for name in EMULATED},
    }


def memory_row(case: Outcome) -> Row:
    weights = {
        f"{_COLUMNS[arm]} GiB": f"{case.arms[arm].weight_bytes / GIB:.2f}"
        if arm in case.arms
        else "-"
        for arm in (STOCK, DEFAULTS)
    }
    return {"Case": f"`{case.point.name}`", **weights, **_steps(case), "Gain": _gain(case)}


def profile_row(case: Outcome) -> Row:
    """Where ChunkFlow's step goes, by the marks that the server made in its last request."""
    ours, step_ms = case.ours, case.ours.step_ms.median
    row = {
        "Case": f"`{case.point.name}`",
        "Step ms": f"{step_ms:.1f}",
        "Over the bound": f"{case.over_bound:.0%}",
    }
    if (parts := ours.latest.last_request) is None:
        return row
    is_waiting = parts.wait_ms > _WAITING * parts.total_ms
    rate = ours.wire_bytes / (step_ms - case.paused_ms(ours)) / 1e6
    slower_ms = ours.collective_ms.median - case.resident.collective_ms.median
    return row | {
        "Waiting ms": f"{parts.wait_ms / parts.steps:.1f}",
        "Unpacking ms": f"{parts.unpack_ms / parts.steps:.1f}",
        "Slower collectives ms": f"{slower_ms:.1f}" if case.point.emulated else "-",
        "Mean GB/s": f"{rate:.0f} of {case.link_bytes_per_s.high / 1e9:.0f}" if is_waiting else "-",
        "Likely limit": "link" if is_waiting else "pauses" if ours.yielding else "launches",
    }


def start_rows(record: Record) -> list[Row]:
    def row(name: str, starts: list[Start]) -> Row:
        return {
            "Arm": name,
            "Start-up s (range)": spread(Spread.of(s.seconds for s in starts), 1),
            "Peak host GiB": f"{max(s.peak_host_bytes for s in starts) / GIB:.1f}",
        }

    names = dict.fromkeys(start.arm for start in record.starts)
    return [row(name, [start for start in record.starts if start.arm == name]) for name in names]


def summary(case: Outcome) -> str:
    """One line, for whoever watches a run."""
    arms = {name: figures for name, figures in case.arms.items() if not name.startswith("stock (")}
    parts = [f"{name} {spread(figures.step_ms, 1)} ms" for name, figures in arms.items()]
    parts += [f"gain {_gain(case)}", f"paper's gain {_gain(case, PAPER)}"]
    parts += [f"outputs {MATCHES[case.identical]}"]
    return "; ".join([*parts, choices(case.ours.latest)] if case.ours else parts)
