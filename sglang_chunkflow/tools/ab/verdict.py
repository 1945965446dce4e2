"""A report in one sentence: faster or slower, by how much, on what memory, same bytes or not."""

from collections.abc import Sequence

from sglang_chunkflow.tools.ab.figures import CaseResult, Figures, case_results, ran_on_cpu
from sglang_chunkflow.tools.ab.report import Report
from sglang_chunkflow.units import GIB, MIB

_REFERENCES = {"resident": "no offload", "plain": "a plain load of each block"}
# Ratios nearer to 1 than this are level.
_LEVEL = 1.01


def verdict(report: Report) -> str:
    results = case_results(report)
    served = [result for result in results if result.ours]
    if not served:
        return "ChunkFlow served no request, so nothing was compared."
    ours = [result.ours for result in served if result.ours]
    # Only where stock served all that ChunkFlow did are the two comparable as a whole.
    stock = [result.quickest_stock for result in served if result.quickest_stock]
    subject, on_cpu = "ChunkFlow", ran_on_cpu(report)
    if served != results:
        subject += f" FAILED at {len(results) - len(served)} of {len(results)} sizes, and otherwise"
    speed = "ran on a CPU, where speed says nothing" if on_cpu else _speed(served)
    memory = _memory(ours, stock if len(stock) == len(ours) else [], on_cpu)
    return f"{subject} {speed}, {memory}, and {_bytes(served)}."


def why_unchecked(result: CaseResult) -> str | None:
    """The cause and the fix, where ChunkFlow's output could not be compared with any other."""
    if result.ours is None or result.matches(result.ours) is not None:
        return None
    plain = next((failure for arm, failure in result.failed if arm.kind == "plain"), None)
    if result.reference:
        cause = f"{_REFERENCES[result.reference.arm.kind]} gave two results for one request"
        fix = "Leave out any flag that makes SGLang's results vary."
    elif any(figures.arm.kind == "plain" for figures in result.finished):
        cause = "no offload gave no result, and a plain load cannot run this model"
        fix = "Check on a machine where the model fits without offload."
    elif plain and plain.out_of_memory:
        cause = "no offload gave no result, and a plain load ran out of memory"
        fix = (
            "Check a smaller --request or, if the model did not load, on a machine with RAM "
            "for all of its weights."
        )
    else:
        cause = "neither no offload nor a plain load gave a result"
        fix = "Look for the cause in their logs, beside the report, and run again."
    return f"Outputs at {result.request.shape} are UNCHECKED, as {cause}. {fix}"


def _speed(served: Sequence[CaseResult]) -> str:
    pairs = [(result.ours, result.quickest_stock) for result in served if result.ours]
    times = [(ours.seconds_each, stock.seconds_each) for ours, stock in pairs if stock]
    ratios = [stock_s / our_s for our_s, stock_s in times if our_s and stock_s]
    load = pairs[0][0].load
    under_load = f" with {load.clients} clients" if load else ""
    if not ratios:
        seconds = sorted(ours.seconds_each for ours, _ in pairs)
        span = " to ".join(dict.fromkeys(f"{s:.2f}" for s in (seconds[0], seconds[-1])))
        return f"took {span} s a request{under_load}, where stock offload gave no result"
    missing = len(pairs) - len(ratios)
    caveat = f" (which failed at {missing} of {len(pairs)} sizes)" if missing else ""
    return f"was {_comparison(min(ratios), max(ratios))} the best stock offload{caveat}{under_load}"


def _comparison(low: float, high: float) -> str:
    def words(ratio: float) -> str | None:
        if 1 / _LEVEL < ratio < _LEVEL:
            return None
        return f"{ratio:.2f}x faster" if ratio > 1 else f"{1 / ratio:.2f}x slower"

    worst, best = words(low), words(high)
    if worst == best:
        return f"{best} than" if best else "as fast as"
    return f"from {worst} to {best} than" if worst and best else f"up to {worst or best} than"


def _size(nbytes: int) -> str:
    return f"{nbytes / GIB:.1f} GiB" if nbytes >= GIB else f"{nbytes / MIB:.0f} MiB"


def _memory(ours: Sequence[Figures], stock: Sequence[Figures], on_cpu: bool) -> str:
    """A CPU has no peaks of its own to read."""

    def most(arms: Sequence[Figures]) -> list[str]:
        if on_cpu:
            return [_size(max(figures.weight_bytes for figures in arms))]
        peak, host = max(f.request_peak_bytes for f in arms), max(f.host_bytes for f in arms)
        return [_size(peak), _size(host)]

    form = "with {} of DiT weights loaded" if on_cpu else "on {} of GPU memory and {} of RAM"
    return form.format(*most(ours)) + (f" (stock: {' and '.join(most(stock))})" if stock else "")


def _bytes(served: Sequence[CaseResult]) -> str:
    outcomes = {result: result.matches(result.ours) for result in served if result.ours}

    def references(outcome: bool) -> str:
        used = (r.reference for r, found in outcomes.items() if found is outcome)
        return " or ".join(dict.fromkeys(_REFERENCES[f.arm.kind] for f in used if f))

    if not all(result.ours and result.ours.finite for result in served):
        return "its output was NOT FINITE"
    if differing := references(False):
        return f"its bytes DIFFER from those of {differing}"
    if not (same := references(True)):
        return "its bytes are UNCHECKED"
    unchecked = list(outcomes.values()).count(None)
    caveat = f", though {unchecked} of {len(served)} sizes are UNCHECKED" if unchecked else ""
    return f"gave the same bytes as {same}{caveat}"
