"""Writes `sweeps.md` and its plots from saved results. `page.md` holds the fixed text."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from string import Template
from textwrap import fill

from bench_options import ONE_GPU
from cases.sweeps import findings, plots, tables
from cases.sweeps.outcome import Outcome, Results
from cases.sweeps.plots import Panel
from cases.sweeps.suite import OTHER_CHUNKS, STARTUP, SUITE, TITLES
from harness.page import table
from harness.points import EMULATED, TRANSPORTS
from sglang_chunkflow.tools.models.catalog import MODELS

PAGE, PLOTS = "sweeps.md", "sweeps"
_NOTHING = "Not measured."
# Beyond the smallest workloads, a step is all compute.
_STALL_WORKLOADS = 2


def write(results: Results, folder: Path) -> Path:
    cases = [c for g in _groups() for c in results.of(g, TRANSPORTS)]
    swept = {group: results.of(group, TRANSPORTS) for group in TITLES}
    capped = {group: results.of(group, [ONE_GPU]) for group in _groups() if "-memory" in group}
    chunked = [case for case in cases if OTHER_CHUNKS[0] in case.point.extras]

    def by_transport(count: int | None = None) -> list[list[Panel]]:
        groups = (group for group in TITLES if swept[group])
        return [[(TITLES[g], results.of(g, [t])[:count]) for t in TRANSPORTS] for g in groups]

    def plot(name: str, rows: list[list[Panel]], draw: plots.Draw) -> str:
        path = folder / PLOTS / f"{name}.svg"
        if not any(found for row in rows for _, found in row):
            path.unlink(missing_ok=True)
            return ""
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(plots.svg(plots.figure(rows, draw)))
        return f"![Plot: {name}]({PLOTS}/{path.name})"

    memory_panels: list[Panel] = [
        (f"{TITLES[group.removesuffix('-memory')]}, {found[0].point.workload}", found)
        for group, found in capped.items()
        if found
    ]
    chunk_panels: list[Panel] = [
        (title, [case for case in chunked if case.point.transport == transport])
        for title in {f"{TITLES[case.point.group]}, {case.point.workload}" for case in chunked}
        for transport in EMULATED
    ]
    folder.mkdir(parents=True, exist_ok=True)
    requests = (
        list(found)
        for group in swept.values()
        for _, found in groupby(group, key=lambda case: case.point.workload)
    )
    sized = [case for found in capped.values() for case in found]
    sections = {
        "setting": list(_setting(results)),
        "workload": [
            plot("workload", by_transport(), plots.workload),
            table(map(tables.workload_row, requests)),
        ],
        "memory": [
            plot("memory", [memory_panels], plots.memory),
            table(map(tables.memory_row, sized)),
        ],
        "losses": list(findings.losses(cases)),
        "profiles": list(_profiles(cases)),
        "stalls": [plot("stalls", by_transport(_STALL_WORKLOADS), plots.stalls)],
        "chunks": [plot("chunks", [chunk_panels], plots.chunks)],
        "startup": [table(tables.start_rows(results.startup)) if results.startup else ""],
    }
    filled = {
        name: "\n\n".join(filter(None, parts)) or _NOTHING for name, parts in sections.items()
    }
    text = Template(Path(__file__).with_name("page.md").read_text()).substitute(filled)
    (folder / PAGE).write_text(text)
    return folder / PAGE


def _profiles(cases: Sequence[Outcome]) -> Iterator[str]:
    if far := findings.far_from_bound(cases):
        yield f"These {len(far)} of {len(cases)} cases are over {findings.NEAR_BOUND:.0%} above it:"
        yield table(map(tables.profile_row, far))
    elif cases:
        yield f"No case is over {findings.NEAR_BOUND:.0%} above it."


def _groups() -> list[str]:
    return list(dict.fromkeys(point.group for point in SUITE))


def _setting(results: Results) -> Iterator[str]:
    """What ran where, and whatever makes a figure less than it seems."""
    hosts, devices, depths = {}, set(), {}
    for record in results.records:
        point, report = record.point, record.report
        ranks = [rank for arm in report.arms for rank in arm.ranks]
        ranks += [start.stats for start in record.starts]
        devices.add(device := ranks[0].device if ranks else "no device")
        packages = f"**SGLang {report.packages['sglang']}** and torch {report.packages['torch']}"
        flags = f", with `{' '.join(record.server_flags)}`" if record.server_flags else ""
        what = "Start-up ran" if point.group == STARTUP else "Steps were timed"
        hosts[f"{what} on {report.created[:10]} on **{device}**, {packages}{flags}."] = None
        if point.blocks != (whole := MODELS[point.model].blocks):
            depths[point.group] = f"`{point.group}` {point.blocks} of {whole}"
    saved = {record.point.name for record in results.records}
    identical = sum(case.identical is True for case in results.cases.values())
    sentences = [
        *sorted(hosts, reverse=True),
        f"Blocks: {', '.join(sorted(depths.values()))}." if depths else "",
        f"{sum(point.name in saved for point in SUITE)} of {len(SUITE)} cases are saved.",
        f"ChunkFlow's outputs equal no offload's in {identical} of the {len(results.cases)} that "
        "time steps.",
    ]
    yield fill(" ".join(filter(None, sentences)), 100, break_on_hyphens=False)
    if "CPU" in devices:
        yield "**This ran on the CPU: outputs are checked, but timings mean nothing.**"
    yield "\n".join(f"- {note}" for note in findings.caveats(results))
