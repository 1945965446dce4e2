"""The page's plots, as SVG files that change only when the results do."""

from collections.abc import Callable, Sequence
from io import BytesIO
from typing import Any

import matplotlib.ticker
from matplotlib.figure import Figure

from cases.sweeps.arms import DEFAULTS, NO_OFFLOAD, PAPER, STOCK, chunk_arm
from cases.sweeps.outcome import Outcome
from cases.sweeps.suite import OTHER_CHUNKS, PAPER_CHUNK
from sglang_chunkflow.tools.ab.figures import Figures
from sglang_chunkflow.units import GIB

# A panel's title and cases. One without cases stays, so that a missing transport shows.
Panel = tuple[str, Sequence[Outcome]]
Draw = Callable[[Any, Sequence[Outcome]], None]

_ARMS = (NO_OFFLOAD, STOCK, PAPER, DEFAULTS)
_CHUNKS = sorted((PAPER_CHUNK, *OTHER_CHUNKS), key=lambda size: int(size.removesuffix("MiB")))
_STYLES = {
    NO_OFFLOAD: {"color": "#555555", "marker": ".", "linestyle": "--"},
    STOCK: {"color": "#d55e00", "marker": "s"},
    PAPER: {"color": "#009e73", "marker": "^"},
    DEFAULTS: {"color": "#0072b2", "marker": "o"},
}
_PARTS = {"compute": "#999999", "collectives": "#e69f00", "waiting for weights": "#0072b2"}
_PANEL_INCHES = (4.2, 3.2)


def figure(rows: Sequence[Sequence[Panel]], draw: Draw) -> Figure:
    columns = max(map(len, rows))
    size = (max(6.5, _PANEL_INCHES[0] * columns), _PANEL_INCHES[1] * len(rows) + 0.7)
    page, legend = Figure(figsize=size, layout="constrained"), {}
    for row, axes_row in zip(rows, page.subplots(len(rows), columns, squeeze=False), strict=True):
        for (title, cases), axes in zip(row, axes_row, strict=True):
            if not cases:
                axes.text(0.5, 0.5, f"{title}: not measured", ha="center")
                axes.set_axis_off()
                continue
            point, method = cases[0].point, cases[0].record.report.method
            axes.set_title(f"{title}\n{point.blocks} blocks, {point.transport} ({method})", size=10)
            axes.set_ylabel("ms a step")
            draw(axes, cases)
            axes.spines[["top", "right"]].set_visible(False)
            handles, labels = axes.get_legend_handles_labels()
            legend.update(zip(labels, handles, strict=True))
    page.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    page.suptitle("Random weights", size=9)
    return page


def svg(page: Figure) -> bytes:
    content = BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "chunkflow", "svg.fonttype": "none"}):
        page.savefig(content, format="svg", metadata={"Date": None, "Creator": None})
    return content.getvalue()


def _line(axes: Any, arm: str, points: Sequence[tuple[float, Figures | None]]) -> None:
    """Medians, with whiskers over the range."""
    known = [(x, figures.step_ms) for x, figures in points if figures]
    if known:
        xs, steps = zip(*known, strict=True)
        whiskers = [[s.median - s.low for s in steps], [s.high - s.median for s in steps]]
        medians = [step.median for step in steps]
        axes.errorbar(xs, medians, whiskers, label=arm, capsize=2, markersize=4, **_STYLES[arm])


def _label_workloads(axes: Any, cases: Sequence[Outcome]) -> None:
    labels = [case.point.workload for case in cases]
    axes.set_xticks(range(len(cases)), labels, size=8, rotation=20, ha="right")


def workload(axes: Any, cases: Sequence[Outcome]) -> None:
    for arm in _ARMS:
        _line(axes, arm, [(place, case.arms.get(arm)) for place, case in enumerate(cases)])
    axes.set_yscale("log")  # The arms part at the small end.
    axes.yaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(matplotlib.ticker.NullFormatter())
    _label_workloads(axes, cases)


def memory(axes: Any, cases: Sequence[Outcome]) -> None:
    for arm in _ARMS:
        found = [case.arms[arm] for case in cases if arm in case.arms]
        found = found[-1:] if arm == NO_OFFLOAD else found
        _line(axes, arm, [(figures.weight_bytes / GIB, figures) for figures in found])
    axes.set(xlabel="GPU memory for DiT weights, GiB", xlim=(0, None), ylim=(0, None))


def chunks(axes: Any, cases: Sequence[Outcome]) -> None:
    (case,) = cases
    _line(axes, PAPER, [(x, case.arms.get(chunk_arm(size))) for x, size in enumerate(_CHUNKS)])
    for arm in (NO_OFFLOAD, STOCK, DEFAULTS):
        if arm in case.arms:
            color = _STYLES[arm]["color"]
            axes.axhline(case.arms[arm].step_ms.median, label=arm, color=color, linestyle=":")
    axes.set_xticks(range(len(_CHUNKS)), _CHUNKS)
    axes.set(xlabel="chunk size", ylim=(0, None))


def stalls(axes: Any, cases: Sequence[Outcome]) -> None:
    ticks = {}
    for place, case in enumerate(cases):
        for offset, arm in enumerate(_ARMS):
            if split := case.stalls(arm):
                x, bottom = place * (len(_ARMS) + 1) + offset, 0.0
                ticks[x] = arm
                for (part, color), ms in zip(_PARTS.items(), split, strict=True):
                    axes.bar(x, ms, bottom=bottom, color=color, label=part)
                    bottom += ms
    axes.set_xticks(list(ticks), ticks.values(), size=8, rotation=40, ha="right")
    axes.set_xlabel("; then ".join(case.point.workload for case in cases), size=9)
