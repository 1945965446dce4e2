"""The page's tables. Each is empty where none of its cases is saved."""

from collections.abc import Iterable, Sequence

from sglang_chunkflow.tools.ab.figures import Spread
from sglang_chunkflow.tools.ab.table import MATCHES, choices, grid, spread
from sglang_chunkflow.units import GIB
from sweep.arms import DEFAULTS, DIFFUSERS, DIFFUSERS_RESIDENT, NO_OFFLOAD, PAPER, STOCK, chunk_arm
from sweep.outcome import Outcome
from sweep.store import Record, Start
from sweep.suite import OTHER_CHUNKS, PACK_OFF, PAPER_CHUNK, YIELD_OFF, YIELD_ON

MAIN_ARMS = (NO_OFFLOAD, STOCK, PAPER, DEFAULTS)
CHUNKS = sorted((PAPER_CHUNK, *OTHER_CHUNKS), key=lambda size: int(size.removesuffix("MiB")))

Row = dict[str, str]


def table(rows: Iterable[Row]) -> str:
    rows = list(rows)
    return grid([list(rows[0]), *(list(row.values()) for row in rows)]) if rows else ""


def method(case: Outcome) -> str:
    return f"{case.point.transport} ({case.record.report.method})"


def _steps(case: Outcome, arms: Sequence[str]) -> Row:
    return {
        f"{arm} ms": spread(case.arms[arm].step_ms, 1) if arm in case.arms else "-" for arm in arms
    }


def _times(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:+.1%}"


def _named(case: Outcome) -> Row:
    return {"Case": f"`{case.point.name}`", "Method": case.record.report.method}


def _verdict(case: Outcome) -> Row:
    return {
        "Paper's gain": _times(case.gain(PAPER)),
        "ChunkFlow's gain": _times(case.gain()),
        "Over no offload": _percent(case.overhead()),
        "Over bound": _percent(case.over_bound),
        "Outputs": MATCHES[case.identical],
    }


def workload_row(case: Outcome) -> Row:
    point = case.point
    return {
        "Request": point.workload + "*" * point.in_paper,
        "Tokens a rank": f"{point.tokens // (2 if point.emulated else 1):,}",
        "Transport": method(case),
        **_steps(case, MAIN_ARMS),
        **_verdict(case),
    }


def _weights(case: Outcome, arms: Sequence[str]) -> Row:
    return {
        f"{arm} GiB": f"{case.arms[arm].weight_bytes / GIB:.2f}" if arm in case.arms else "-"
        for arm in arms
    }


def memory_row(case: Outcome) -> Row:
    return _named(case) | _weights(case, MAIN_ARMS) | _steps(case, MAIN_ARMS) | _verdict(case)


def diffusers_row(case: Outcome) -> Row:
    arms = {"diffusers'": DIFFUSERS, "Best stock's": STOCK, "ChunkFlow's": DEFAULTS}
    slowdowns = {f"{name} slowdown": _percent(case.overhead(arm)) for name, arm in arms.items()}
    return _named(case) | _steps(case, (DIFFUSERS_RESIDENT, DIFFUSERS)) | slowdowns


def chunk_row(case: Outcome) -> Row:
    times = _steps(case, [chunk_arm(size) for size in CHUNKS]).values()
    sizes = {f"{size} ms": cell for size, cell in zip(CHUNKS, times, strict=True)}
    return _named(case) | sizes | _steps(case, (STOCK,))


def variant_row(case: Outcome) -> Row:
    return _named(case) | _steps(case, (NO_OFFLOAD, DEFAULTS, PACK_OFF, YIELD_ON, YIELD_OFF))


def stall_row(case: Outcome) -> Row:
    parts = {arm: case.stalls(arm) for arm in MAIN_ARMS}
    return _named(case) | {
        f"{arm} ms": " + ".join(f"{ms:.1f}" for ms in split) if split else "-"
        for arm, split in parts.items()
    }


def bound_row(case: Outcome) -> Row:
    ours, resident, request = case.ours, case.resident, case.ours.latest.last_request
    bound, by_link = case.bound_ms(ours), not case.compute_sets_bound(ours)
    collectives = f"{ours.collective_ms.median:.1f} ({resident.collective_ms.median:.1f})"

    def each_step(part: str) -> str:
        return f"{getattr(request, part) / request.steps:.1f}" if request else "-"

    return _named(case) | {
        "Step ms": f"{ours.step_ms.median:.1f}",
        "Bound ms": f"{bound:.1f}",
        "Set by": "link" if by_link else "no offload",
        "Over bound": _percent(case.over_bound),
        "Stock over its own bytes": _percent(case.stock_over_link if by_link else None),
        "Yields": "yes" if ours.yielding else "no",
        "Collectives ms (no offload's)": collectives if case.point.emulated else "-",
        "Unpacking ms": each_step("unpack_ms"),
        "Waiting ms": each_step("wait_ms"),
    }


def choice_row(case: Outcome) -> Row:
    ours, link = case.ours, case.link_bytes_per_s
    return _named(case) | {
        "ChunkFlow ran with": choices(ours.latest) if ours else "-",
        "Wire GB": f"{ours.wire_bytes / 1e9:.2f}" if ours else "-",
        "Link GB/s": f"{link.low / 1e9:.1f}-{link.high / 1e9:.1f}" if link.high else "-",
        "Best stock": case.stock.arm.name if case.stock else "-",
        **_weights(case, (STOCK, DEFAULTS)),
    }


def summary(case: Outcome) -> str:
    """One line, for whoever watches a run."""
    cells = _steps(case, [*dict.fromkeys((*MAIN_ARMS, *case.arms))]) | _verdict(case)
    ran_with = [choices(case.ours.latest)] if case.ours else []
    shown = (f"{name} {cell}" for name, cell in cells.items() if not name.startswith("stock ("))
    return "; ".join([*shown, *ran_with])


def start_rows(record: Record) -> list[Row]:
    def row(name: str, starts: list[Start]) -> Row:
        counted = starts[-1].stats.host_bytes
        return {
            "Arm": name,
            "Method": record.report.method,
            "Start-up s": spread(Spread.of(s.seconds for s in starts), 1),
            "Peak host GiB": spread(Spread.of(s.peak_host_bytes / GIB for s in starts), 2),
            "Host GiB when ready": spread(Spread.of(s.host_bytes / GIB for s in starts), 2),
            "DiT GiB by its own count": f"{counted / GIB:.2f}" if counted else "-",
        }

    names = dict.fromkeys(start.arm for start in record.starts)
    return [row(name, [start for start in record.starts if start.arm == name]) for name in names]
