"""A report as text. The tables are valid Markdown."""

import statistics
import textwrap
from collections.abc import Iterator, Sequence

from sglang_chunkflow.stats import RankStats
from sglang_chunkflow.tools.ab.figures import (
    CaseResult,
    Figures,
    Spread,
    case_results,
    percentile_95,
    ran_on_cpu,
)
from sglang_chunkflow.tools.ab.report import Arm, Failure, Report
from sglang_chunkflow.tools.ab.verdict import verdict, why_unchecked
from sglang_chunkflow.tools.text import grid, printable
from sglang_chunkflow.units import GIB, format_size

HEADER = (
    "Arm",
    "Step ms (range)",
    "Request s (range)",
    "Over bound",
    "Weights GiB",
    "Denoise GiB",
    "Request GiB",
    "Host GiB",
    "Output",
)
LOAD_HEADER = ("Arm", "Clients", "Requests a minute", "Median s", "p95 s")
WIDTH = 100
# The terminal has room for `HEADER` only as two tables, and only with names this short.
_TIME_COLUMNS, _MEMORY_COLUMNS, _NAME_WIDTH = (1, 2, 3, 8), (4, 5, 6, 7), 18
MATCHES = {True: "identical", False: "DIFFERS", None: "unchecked"}
CPU_NOTE = "This ran on the CPU, and timings mean nothing there."


def spread(value: Spread, digits: int) -> str:
    return f"{value.median:.{digits}f} ({value.low:.{digits}f}-{value.high:.{digits}f})"


def row(result: CaseResult, figures: Figures) -> list[str]:
    bound = result.bound_ms(figures)
    memory = (
        figures.weight_bytes,
        figures.denoise_peak_bytes,
        figures.request_peak_bytes,
        figures.host_bytes,
    )
    output = "reference" if figures is result.reference else MATCHES[result.matches(figures)]
    return [
        printable(figures.arm.name),
        spread(figures.step_ms, 1 if figures.step_ms.high < 10_000 else 0),
        spread(figures.request_s, 2 if figures.request_s.high < 1000 else 0),
        f"{figures.step_ms.median / bound - 1:+.1%}" if bound else "-",
        *(f"{nbytes / GIB:.2f}" if nbytes else "-" for nbytes in memory),
        output if figures.finite else "NOT FINITE",
    ]


def load_row(figures: Figures) -> list[str]:
    load = figures.load
    assert load is not None
    return [
        printable(figures.arm.name),
        str(load.clients),
        f"{60 / figures.seconds_each:.2f}",
        f"{statistics.median(load.request_s):.2f}",
        f"{percentile_95(load.request_s):.2f}",
    ]


def describe_failure(arm: Arm, failure: Failure) -> str:
    outcome = "ran out of memory" if failure.out_of_memory else "failed"
    return printable(f"{arm.name} {outcome}: {failure.message[:300]}")


def choices(rank: RankStats) -> str:
    """What ChunkFlow ran with, whether a flag or `auto` decided it."""
    packed = f"packed to {rank.stored_bytes / rank.raw_host_bytes:.2f}" if rank.packed else "raw"
    residents = "packed" if rank.packed_residents else "raw"
    parts = (
        f"weights {packed}",
        rank.resident_bytes and f"{format_size(rank.resident_bytes)} resident {residents}",
        f"lockstep {'on' if rank.lockstep else 'off'}",
        rank.cache_bytes and f"{format_size(rank.cache_bytes)} text cache",
        rank.shards > 1 and f"fetches split {rank.shards} ways",
        f"yield {'on' if rank.yielding else 'off'}",
        f"{format_size(rank.chunk_bytes)} chunks" if rank.chunk_bytes else "whole copies",
    )
    return ", ".join(part for part in parts if part)


def notes_on(result: CaseResult, on_cpu: bool) -> list[str]:
    ours, stock, resident = result.ours, result.stock, result.resident
    notes = [describe_failure(arm, failure) for arm, failure in result.failed]
    if ours is None:
        return notes
    if unchecked := why_unchecked(result):
        notes.append(unchecked)
    elif result.reference and resident is None:
        notes.append("The reference is a plain load, which copies each block and then runs it.")
    if resident is None and not on_cpu:
        notes.append("As no offload's step is unknown, the bound is the link's.")
    if ours.latest.raw_host_bytes:  # Earlier reports do not say.
        notes.append(f"ChunkFlow chose: {choices(ours.latest)}.")
    if ours.unsettled:
        notes.append("ChunkFlow was still tuning after its warm-up, so its times include trials.")
    if not ours.streamed_bytes:
        notes.append("The whole DiT fitted, so nothing streamed. Try --chunkflow-resident 0.")
    if ours.pageable_bytes and not on_cpu:
        notes.append(f"ChunkFlow could not pin {format_size(ours.pageable_bytes)} of its weights.")
    if ours.gate_escapes:
        notes.append(f"The watchdog had to open the gate {ours.gate_escapes} times once warm.")
    if (link_ms := result.link_ms(ours.wire_bytes)) is not None:
        link = result.link_bytes_per_s
        terms = (
            f"{ours.wire_bytes / 1e9:.2f} GB at {link.high / 1e9:.1f} GB/s; "
            f"its slowest reading was {link.low / 1e9:.1f}"
        )
        paused = f" plus {result.paused_ms(ours):.1f} ms paused" if ours.yielding else ""
        notes.append(
            f"Bound: {result.bound_ms(ours):.1f} ms a step, set by "
            f"{'compute' if result.compute_sets_bound(ours) else 'the link'}. "
            f"The link takes {link_ms:.1f} ms ({terms}){paused}."
        )
    if stock and ours.step_ms.median and ours.request_s.median and not on_cpu:
        quickest = min(f.request_s.median for f in result.finished if f.arm.kind == "stock")
        notes.append(
            f"ChunkFlow against the best stock: {stock.step_ms.median / ours.step_ms.median:.2f}x "
            f"a step, {quickest / ours.request_s.median:.2f}x a request."
        )
    return notes


def provenance(report: Report) -> str:
    """How the figures came about. It goes wherever they do."""
    ranks = [rank for arm in report.arms for rank in arm.ranks]
    weights = "random weights; " if report.random_weights else ""
    devices = f"{len({rank.rank for rank in ranks})} x {ranks[0].device}" if ranks else "nothing"
    return printable(f"{weights}{report.method} on {devices}")


def heading(report: Report) -> str:
    return f"{printable(report.model)}{',' if report.random_weights else ';'} {provenance(report)}"


def _wrapped(*lines: str) -> str:
    return "\n".join(textwrap.fill(line, WIDTH, break_on_hyphens=False) for line in lines)


def _tables(result: CaseResult) -> Iterator[str]:
    arms = result.finished
    names = [printable(figures.arm.name) for figures in arms]
    long = [index for index, name in enumerate(names) if len(name) > _NAME_WIDTH]
    short = {index: f"{arms[index].arm.kind} [{n}]" for n, index in enumerate(long, start=1)}

    def table(header: Sequence[str], rows: dict[int, list[str]], columns: Sequence[int]) -> str:
        lines = [header, *([short.get(i, cells[0]), *cells[1:]] for i, cells in rows.items())]
        return grid([[line[column] for column in (0, *columns)] for line in lines]) if rows else ""

    rows = {index: row(result, figures) for index, figures in enumerate(arms)}
    yield table(HEADER, rows, _TIME_COLUMNS)
    yield table(HEADER, rows, _MEMORY_COLUMNS)
    loaded = {index: load_row(figures) for index, figures in enumerate(arms) if figures.load}
    yield table(LOAD_HEADER, loaded, range(1, len(LOAD_HEADER)))
    yield _wrapped(*(f"[{n}] is {names[index]}." for n, index in enumerate(long, start=1)))


def render(report: Report) -> str:
    on_cpu = ran_on_cpu(report)
    parts = [_wrapped(verdict(report)), _wrapped(heading(report))]
    results = case_results(report)
    for result in results:
        parts.append(f"{result.request.shape}, {result.request.steps} steps")
        parts += [*_tables(result), _wrapped(*notes_on(result, on_cpu))]
    if not results:
        parts += [_wrapped(describe_failure(a, a.failure)) for a in report.arms if a.failure]
    if on_cpu:
        parts.append(CPU_NOTE)
    return "\n\n".join(filter(None, parts))
