"""What the saved cases say against ChunkFlow, or against their own figures."""

from collections.abc import Callable, Iterator, Sequence

from cases.sweeps.arms import DEFAULTS, DIFFUSERS, PAPER
from cases.sweeps.outcome import Outcome, Results
from cases.sweeps.suite import PACK_OFF, YIELD_OFF, YIELD_ON
from sglang_chunkflow.tools.ab.table import describe_failure

# Steps this close count as equal.
TIE = 0.03
# A case that is further than this above its bound gets a profile.
NEAR_BOUND = 0.05

# How much longer ChunkFlow's step is than another, as a share. `None` where that was not measured.
Excess = Callable[[Outcome], float | None]


def _over(*arms: str) -> Excess:
    """Against the fastest of these arms."""

    def excess(case: Outcome) -> float | None:
        ratios = [case.ratio(DEFAULTS, arm) for arm in arms]
        return None if None in ratios else max(ratios) - 1

    return excess


def _slower_than(name: str, excess: Excess, cases: Sequence[Outcome]) -> Iterator[str]:
    found = [(value, case) for case in cases if (value := excess(case)) is not None]
    if found:
        worst, case = max(found, key=lambda pair: pair[0])
        count = sum(value > TIE for value, _ in found)
        yield f"{name}: {count} of {len(found)}; at worst {worst:+.1%}, in `{case.point.name}`."


def losses(cases: Sequence[Outcome]) -> Iterator[str]:
    """Paragraphs that count the cases where ChunkFlow is no faster than each alternative."""
    if gains := [gain for case in cases if (gain := case.gain())]:
        slower = sum(1 / gain - 1 > TIE for gain in gains)
        tied = sum(gain <= 1 + TIE for gain in gains) - slower
        yield (
            f"Of {len(gains)} cases, ChunkFlow ties with best stock in **{tied}** (within "
            f"{TIE:.0%}) and loses in **{slower}**.\nCases where its step is over {TIE:.0%} longer "
            "than that of:"
        )
    alternatives: dict[str, Excess] = {
        "No offload": Outcome.overhead,
        "The bound": lambda c: c.over_bound,
        "The paper's method": _over(PAPER),
        "Packing off": _over(PACK_OFF),
        "The better of yield on and off": _over(YIELD_ON, YIELD_OFF),
    }
    lines = (line for pair in alternatives.items() for line in _slower_than(*pair, cases))
    yield "\n".join(f"- {line}" for line in lines)
    if slowdowns := [s for case in cases if (s := case.overhead(DIFFUSERS)) is not None]:
        yield (
            f"diffusers' group offload took {1 + min(slowdowns):.1f} to {1 + max(slowdowns):.1f} "
            "times its own resident step. It also moves the weights outside the blocks, so few "
            "blocks overstate that."
        )


def far_from_bound(cases: Sequence[Outcome]) -> list[Outcome]:
    return [case for case in cases if (case.over_bound or 0) > NEAR_BOUND]


def caveats(results: Results) -> Iterator[str]:
    """Whatever makes a figure less than it seems."""
    for record in results.records:
        for failure in record.failures:
            yield f"`{record.point.name}`: {describe_failure(*failure)}"
    for name, case in results.cases.items():
        for figures in case.our_arms:
            troubles = {
                "gave another output than no offload": case.matches(figures) is False,
                "was still tuning": figures.unsettled,
                "could not pin all its weights": case.link_ms(1) and figures.pageable_bytes,
                "needed the watchdog to open its gate": figures.gate_escapes,
            }
            yield from (f"`{name}`: {figures.arm.name} {t}." for t, had in troubles.items() if had)
