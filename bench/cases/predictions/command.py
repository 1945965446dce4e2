"""Compares predicted with measured step times over the saved sweep cases. It needs no GPU."""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cases.predictions.calibration import CALIBRATION, chunkflow_step
from cases.predictions.fit import Fit, fit
from cases.sweeps import store
from cases.sweeps.outcome import Outcome, Results
from harness.page import add_render_options, rewrite, table
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.simulator.hardware import find_card
from sglang_chunkflow.tools.models.catalog import MODELS

CASES, FAMILIES, MEDIAN, WORST = 24, 3, 0.05, 0.12


@dataclass(frozen=True)
class Judged:
    """A held-out case, and its step as simulated with fitted and with preset rates."""

    case: Outcome
    fitted_ms: float
    preset_ms: float

    def error(self, predicted_ms: float) -> float:
        return predicted_ms / self.case.ours.step_ms.median - 1


@dataclass(frozen=True)
class Comparison:
    """Each card's fit with the cases behind it, and the cases that it is judged on."""

    fits: list[tuple[Fit, list[Outcome]]]
    judged: list[Judged]
    # Why, by case.
    left_out: dict[str, str]

    @property
    def errors(self) -> list[float]:
        return [abs(row.error(row.fitted_ms)) for row in self.judged]

    @property
    def verdict(self) -> str:
        families = {row.case.point.family for row in self.judged}
        if self.errors and max(self.errors) > WORST:
            return "missed"
        if len(self.judged) < CASES or len(families) < FAMILIES:
            return "too few cases to tell"
        return "met" if statistics.median(self.errors) <= MEDIAN else "missed"


def _flaw(case: Outcome) -> str | None:
    if MODELS[case.point.model].is_tiny:
        return "a tiny model"
    if case.ours is None or (case.resident is None and case.point.name in CALIBRATION):
        return "an arm failed"
    return None if case.link_bytes_per_s.median else "no reading of the link"


def compare(results: Results) -> Comparison:
    by_card: dict[str, list[Outcome]] = defaultdict(list)
    left_out, fits, judged = {}, [], []
    ordered = sorted(
        results.cases.values(), key=lambda c: (c.point.group, c.point.tokens, c.point.name)
    )
    for case in ordered:
        if flaw := _flaw(case):
            left_out[case.point.name] = flaw
        else:
            by_card[case.ours.latest.device].append(case)
    for name, cases in by_card.items():
        found = fit(find_card(name), cases)
        fits.append((found, [case for case in cases if case.point.name in CALIBRATION]))
        for case in (case for case in cases if case.point.name not in CALIBRATION):
            steps = (chunkflow_step(case, h) for h in (found.hardware(case.point), found.card))
            judged.append(Judged(case, *(1e3 * step.seconds for step in steps)))
    return Comparison(fits, judged, left_out)


def _summary(found: Comparison) -> str:
    target = (
        f"The target is a median error of at most {MEDIAN:.0%} and a worst of {WORST:.0%}, over at "
        f"least {CASES} cases of three families"
    )
    if not found.judged:
        return f"**No held-out case is measured yet.**\n{target}."
    unfitted = [abs(row.error(row.preset_ms)) for row in found.judged]
    return (
        f"Over {len(found.judged)} held-out cases, the median error is "
        f"**{statistics.median(found.errors):.1%}** and the worst **{max(found.errors):.1%}**.\n"
        f"{target}: **{found.verdict}**.\n"
        f"With the preset's rates in place of fitted ones, as in `chunkflow plan --link`, "
        f"they are {statistics.median(unfitted):.1%} and {max(unfitted):.1%}."
    )


def _row(row: Judged) -> dict[str, str]:
    return {
        "Case": f"`{row.case.point.name}`",
        "Method": row.case.record.report.method,
        "Step ms": f"{row.case.ours.step_ms.median:.1f}",
        "Simulated ms": f"{row.fitted_ms:.1f}",
        "Error": f"{row.error(row.fitted_ms):+.1%}",
        "Preset's error": f"{row.error(row.preset_ms):+.1%}",
    }


def _rates(found: Fit, cases: Sequence[Outcome]) -> list[dict[str, str]]:
    models = {case.point.model: found.hardware(case.point) for case in cases}
    return [
        {
            "Fitted for": f"{model} on {rates.name}",
            "GEMM TFLOP/s": f"{rates.gemm_flops_per_s / 1e12:.0f}",
            "Attention TFLOP/s": f"{rates.attention_flops_per_s / 1e12:.0f}",
            "Elementwise GB/s": f"{rates.elementwise_bytes_per_s / 1e9:.0f}",
            "Exchange share": f"{rates.exchange_share:.2f}",
            "Launch, fetch, collective ms": ", ".join(
                f"{1e3 * s:.2f}" for s in (rates.launch_s, rates.fetch_s, rates.exchange_launch_s)
            ),
        }
        for model, rates in models.items()
    ]


def section(found: Comparison) -> str:
    used = {case.point.name for _, cases in found.fits for case in cases}
    missing = ", ".join(f"`{name}`" for name in CALIBRATION if name not in used)
    left_out = ", ".join(f"`{name}` ({flaw})" for name, flaw in found.left_out.items())
    parts = [
        _summary(found),
        table(map(_row, found.judged)),
        table(row for pair in found.fits for row in _rates(*pair)),
        f"The fit lacks {missing}." if missing and found.judged else "",
        f"Left out: {left_out}." if left_out else "",
    ]
    return "\n\n".join(filter(None, parts))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = "default: bench/results/sweeps"
    parser.add_argument(
        "--results", type=Path, default=store.FOLDER, metavar="FOLDER", help=default
    )
    add_render_options(parser, "predictions")


def run(args: argparse.Namespace) -> int:
    if not args.results.is_dir():
        raise ChunkFlowError(f"--results {args.results} is not a folder.")
    found = compare(Results(store.load([args.results])))
    print(text := section(found))
    if args.render:
        rewrite(args.page, "predictions", text)
    return 1 if found.verdict == "missed" else 0
