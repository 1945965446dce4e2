"""The project's targets, each judged from the saved cases."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from bench_options import COPY_ENGINE, KERNEL, ONE_GPU
from sweep.arms import DEFAULTS, STOCK
from sweep.outcome import Outcome, Results
from sweep.store import Record
from sweep.suite import PACK_OFF, STARTUP, SUITE, TITLES, WHOLE, YIELD_OFF, YIELD_ON, Point

MET, MISSED, PARTLY, UNMEASURED = "met", "missed", "met so far", "not measured"
ELSEWHERE = "not measured here"
NEAR_BOUND = 0.03

_CASES = [point for point in SUITE if point.group != STARTUP]
_WAN_AT_3900 = "832x480x17"


@dataclass(frozen=True)
class Verdict:
    case: str
    target: str
    figure: str = "-"
    status: str = UNMEASURED


def _sweep(group: str, transport: str) -> list[Point]:
    return [p for p in _CASES if (p.group, p.transport) == (group, transport)]


def _label(point: Point) -> str:
    return f"`{point.name}`, {'emulated' if point.emulated else 'measured'}"


def _gain(
    results: Results, title: str, points: Sequence[Point], least: float, near: float | None = None
) -> Verdict:
    """The best of `points` gains `least`, or else comes within `near` of no offload."""
    target = f"{least:g}x over best stock"
    target += f", or within {near:.0%} of no offload" if near else ""
    cases = (results.cases[p.name] for p in points if p.name in results.cases)
    gains = [(gain, case) for case in cases if (gain := case.gain())]
    if not gains:
        return Verdict(title, target)
    gain, best = max(gains, key=lambda pair: pair[0])
    figure, met = f"{gain:.2f}x", gain >= least
    if near and (overhead := best.overhead()) is not None:
        figure, met = f"{figure}; {overhead:+.1%} over no offload", met or overhead <= near
    figure += f" ({_label(best.point)})"
    if best.point.transport == COPY_ENGINE:
        twin = results.cases.get(best.point.name.replace("copy-engine", KERNEL))
        kernel = twin and twin.gain()
        figure += f"; by kernel {kernel:.2f}x" if kernel else "; by kernel not measured"
    papers = [gain for gain, case in gains if case.point.in_paper]
    if papers and not best.point.in_paper:
        figure += f"; {max(papers):.2f}x at the best of the paper's sizes"
    if len(gains) < len(points):
        figure += f"; {len(gains)} of {len(points)} cases"
        return Verdict(title, target, figure, MET if met else UNMEASURED)
    return Verdict(title, target, figure, MET if met else MISSED)


def _every(
    results: Results,
    title: str,
    target: str,
    points: Sequence[Point],
    excess: Callable[[Outcome], float | None],
    most: float,
) -> Verdict:
    """`excess` is at most `most` in each of `points`."""
    cases = (results.cases[p.name] for p in points if p.name in results.cases)
    found = [(value, case.point) for case in cases if (value := excess(case)) is not None]
    if not found:
        return Verdict(title, target)
    worst, where = max(found, key=lambda pair: pair[0])
    held = sum(value <= most for value, _ in found)
    figure = f"holds in {held} of {len(found)}; worst {worst:+.1%} ({_label(where)})"
    status = MISSED if held < len(found) else MET if len(found) == len(points) else PARTLY
    return Verdict(title, target, figure, status)


def _over_better_yield(case: Outcome) -> float | None:
    on, off = case.ratio(DEFAULTS, YIELD_ON), case.ratio(DEFAULTS, YIELD_OFF)
    return max(on, off) - 1 if on and off else None


def _over_compute(arm: str, case: Outcome) -> float | None:
    return case.overhead(arm) if case.compute_bound else None


def _beyond_noise(case: Outcome) -> float | None:
    if case.ours is None or STOCK not in case.arms:
        return None
    return case.ours.step_ms.median / case.arms[STOCK].step_ms.high - 1


def _speed(results: Results) -> Iterator[Verdict]:
    for group, least in (("flux", 1.33), ("hunyuan", 1.33), ("wan-5b", 2.6), ("wan-14b", 3)):
        first = _sweep(WHOLE if group == "wan-5b" else group, ONE_GPU)[0]
        near = 0.05 if first.branches > 1 else None
        yield _gain(results, f"Link-bound, one GPU, {TITLES[group]}", [first], least, near)
    for point in (point for point in _CASES if point.memory == 0.5):
        title = f"Memory for half the weights, {TITLES[point.group.removesuffix('-memory')]}"
        yield _gain(results, title, [point], 1.8, 0.05)
    ways = ((COPY_ENGINE, "best point", None, 1.55, 2.5), (KERNEL, "link-bound", 1, 1.25, 2))
    for transport, which, count, least, on_wan in ways:
        for group in ("flux", "hunyuan", "wan-5b"):
            title = f"Two ranks, {transport}, {TITLES[group]}, {which}"
            yield _gain(results, title, _sweep(group, transport)[:count], least)
        points = [p for p in _sweep("wan-14b", transport) if p.workload == _WAN_AT_3900]
        title = f"Two ranks, {transport}, Wan 14B, 3,900 tokens a rank"
        yield _gain(results, title, points, on_wan)


def _limits(results: Results) -> Iterator[Verdict]:
    points = [point for point in _CASES if YIELD_ON in point.extras]
    target = "within 2% of the better of yield on and off"
    yield _every(results, "Two ranks, kernel, `auto`", target, points, _over_better_yield, 0.02)
    link_bound = {name for name, case in results.cases.items() if case.compute_bound is False}
    points = [point for point in _CASES if point.name not in link_bound]
    for title, arm, most in (("", DEFAULTS, 0.03), (", packing off", PACK_OFF, 0.01)):
        target = f"within {most:.0%} of no offload"
        chosen = [point for point in points if arm in (DEFAULTS, *point.extras)]
        excess = partial(_over_compute, arm)
        yield _every(results, f"Compute-bound{title}", target, chosen, excess, most)
    points = [c.point for c in results.cases.values() if c.ours and c.compute_sets_bound(c.ours)]
    title, target = "Wherever no offload sets the bound", "within 3% of no offload"
    yield _every(results, title, target, points, Outcome.overhead, 0.03)
    target = f"within {NEAR_BOUND:.0%} of the bound, or [explained](#above-the-bound)"
    yield _every(results, "Every case", target, _CASES, lambda case: case.over_bound, NEAR_BOUND)
    target = "median step no longer than best stock's longest"
    yield _every(results, "Every case", target, _CASES, _beyond_noise, 0)
    known = [case.identical for case in results.cases.values() if case.identical is not None]
    title, target = "Every arm of ours", "output identical to no offload"
    status = MISSED if not all(known) else MET if len(known) >= len(_CASES) else PARTLY
    figure = f"holds in {sum(known)} of {len(known)}"
    yield Verdict(title, target, figure, status) if known else Verdict(title, target)


def _start(record: Record | None) -> Iterator[Verdict]:
    limits = {
        "Host memory for DiT weights": 0.8,
        "Peak host memory while loading": 1,
        "Start-up time": 1.1,
    }
    starts = record.starts if record else []
    ours = [start for start in starts if start.arm == DEFAULTS]
    stock = [start for start in starts if start.arm != DEFAULTS]
    if not ours or not stock:
        yield from (Verdict(name, f"at most {most:g} of stock's") for name, most in limits.items())
        return
    # From the processes' memory, which would show a raw copy that ChunkFlow forgot to count.
    raw = sum(entry.nbytes for entry in stock[0].stats.block_lists)
    saved = min(s.host_bytes for s in stock) - min(s.host_bytes for s in ours)
    ratios = (
        1 - saved / raw,
        max(s.peak_host_bytes for s in ours) / max(s.peak_host_bytes for s in stock),
        # The quickest of each, as whichever starts first finds the caches cold.
        min(s.seconds for s in ours) / min(s.seconds for s in stock),
    )
    for (name, most), ratio in zip(limits.items(), ratios, strict=True):
        status = MET if ratio <= most else MISSED
        yield Verdict(name, f"at most {most:g} of stock's", f"{ratio:.3f} (measured)", status)


def verdicts(results: Results) -> list[Verdict]:
    elsewhere = "see [packing](packing.md)"
    return [
        *_speed(results),
        *_limits(results),
        *_start(results.startup),
        Verdict("Packed size, trained BF16 weights", "at most 0.72 of raw", elsewhere, ELSEWHERE),
        Verdict(
            "Unpack kernel", "at least 70% of the card's memory bandwidth", elsewhere, ELSEWHERE
        ),
    ]
