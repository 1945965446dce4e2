"""Writes `sweeps.md` and its plots from saved results. `page.md` holds the fixed text."""

from collections.abc import Iterator
from pathlib import Path
from string import Template

from bench_options import ONE_GPU
from sglang_chunkflow.tools.ab.table import describe_failure
from sglang_chunkflow.tools.models.catalog import MODELS
from sweep import plots, tables, targets
from sweep.outcome import Results
from sweep.plots import Panel
from sweep.suite import EMULATED, OTHER_CHUNKS, SUITE, TITLES, TRANSPORTS, WHOLE
from sweep.tables import table

PAGE, PLOTS = "sweeps.md", "sweeps"
_NOTHING = "Not measured."
# Beyond the smallest workloads, a step is all compute.
_STALL_WORKLOADS = 2


def write(results: Results, folder: Path) -> Path:
    cases = [c for g in _groups() for c in results.of(g, TRANSPORTS)]
    swept = {group: results.of(group, TRANSPORTS) for group in TITLES}
    capped = {group: results.of(group, [ONE_GPU]) for group in _groups() if "-memory" in group}
    chunked = [case for case in cases if OTHER_CHUNKS[0] in case.point.extras]
    stalled = [c for g in TITLES for t in TRANSPORTS for c in results.of(g, [t])[:_STALL_WORKLOADS]]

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
    sections = {
        "setting": list(_setting(results)),
        "targets": [table(map(_target_row, targets.verdicts(results)))],
        "whole": [table(map(tables.memory_row, results.of(WHOLE, TRANSPORTS)))],
        "workload": [
            plot("workload", by_transport(), plots.workload),
            *(
                f"### {TITLES[group]}\n\n{table(map(tables.workload_row, found))}"
                for group, found in swept.items()
                if found
            ),
        ],
        "memory": [
            plot("memory", [memory_panels], plots.memory),
            table(tables.memory_row(case) for found in capped.values() for case in found),
        ],
        "chunks": [
            plot("chunks", [chunk_panels], plots.chunks),
            table(map(tables.chunk_row, chunked)),
        ],
        "stalls": [
            plot("stalls", by_transport(_STALL_WORKLOADS), plots.stalls),
            table(tables.stall_row(case) for case in cases if case in stalled),
        ],
        "bound": [
            table(tables.bound_row(c) for c in cases if (c.over_bound or 0) > targets.NEAR_BOUND)
        ],
        "diffusers": [table(tables.diffusers_row(c) for c in cases if c.record.diffusers)],
        "variants": [
            table(tables.variant_row(c) for c in cases if set(c.point.extras) - set(OTHER_CHUNKS))
        ],
        "startup": [table(tables.start_rows(results.startup)) if results.startup else ""],
        "choices": [table(map(tables.choice_row, cases))],
    }
    filled = {
        name: "\n\n".join(filter(None, parts)) or _NOTHING for name, parts in sections.items()
    }
    text = Template(Path(__file__).with_name("page.md").read_text()).substitute(filled)
    (folder / PAGE).write_text(text)
    return folder / PAGE


def _groups() -> list[str]:
    return list(dict.fromkeys(point.group for point in SUITE))


def _target_row(verdict: targets.Verdict) -> tables.Row:
    return {name.capitalize(): value for name, value in vars(verdict).items()}


def _setting(results: Results) -> Iterator[str]:
    """What ran where, and whatever makes a figure less than it seems."""
    saved = {record.point.name for record in results.records}
    yield f"{sum(point.name in saved for point in SUITE)} of {len(SUITE)} cases are saved."
    rows = []
    for record in sorted(results.records, key=lambda record: record.point.group):
        point, report = record.point, record.report
        ranks = [rank for arm in report.arms for rank in arm.ranks]
        ranks += [start.stats for start in record.starts]
        row = {
            "Group": point.group,
            "Model": f"{point.model}, {point.blocks} of {MODELS[point.model].blocks} blocks",
            "Device": ranks[0].device if ranks else "-",
            "Date": report.created[:10],
            "Software": ", ".join(f"{name} {number}" for name, number in report.packages.items()),
            "Server flags": " ".join(record.server_flags) or "-",
        }
        rows += [row] * (row not in rows)
    yield table(rows)
    if any(row["Device"] == "CPU" for row in rows):
        yield "**This ran on the CPU: outputs are checked, but timings and targets mean nothing.**"
    yield "\n".join(f"- {note}" for note in notes(results))


def notes(results: Results) -> Iterator[str]:
    for record in results.records:
        for failure in record.failures:
            yield f"`{record.point.name}`: {describe_failure(*failure)}"
    for name, case in results.cases.items():
        for figures in case.our_arms:
            troubles = {
                "gave another output than no offload": case.matches(figures) is False,
                "was still tuning while it was timed": figures.unsettled,
                "could not pin all its weights": case.link_ms(1) and figures.pageable_bytes,
                "needed the watchdog to open its gate": figures.gate_escapes,
            }
            yield from (f"`{name}`: {figures.arm.name} {t}." for t, had in troubles.items() if had)
