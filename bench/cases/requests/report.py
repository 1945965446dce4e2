"""The saved cases beside their predictions, which read only a case's limits, link and disk."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cases.requests.store import Case, Saved
from cases.requests.suite import GROUPS, predict
from harness.page import Row, table
from sglang_chunkflow.simulator.hardware import Hardware, find_card
from sglang_chunkflow.simulator.request import Run
from sglang_chunkflow.tools.ab.figures import Spread
from sglang_chunkflow.tools.ab.table import spread
from sglang_chunkflow.units import GIB


@dataclass(frozen=True)
class Compared:
    """A case that ran, stock's on the same request if that ran too, and the prediction."""

    model: str
    case: Case
    stock: Case | None
    run: Run | None

    @property
    def errors(self) -> tuple[float, ...]:
        """Of its time, GPU memory and RAM. Empty on a CPU."""
        if (run := self.run) is None:
            return ()
        case = self.case
        times = run.seconds / case.seconds
        ratios = times, run.gpu_bytes / case.gpu_bytes, run.host_bytes / case.peak_host_bytes
        return tuple(ratio - 1 for ratio in ratios)

    @property
    def output(self) -> str:
        if self.stock is None:
            return "unchecked"
        return "same" if self.case.outputs == self.stock.outputs else "differs"


def _hardware(saved: Saved) -> Hardware | None:
    ranks = [sample.ranks[0] for case in saved.cases for sample in case.samples]
    if not (link := max((rank.measured.link_bytes_per_s or 0 for rank in ranks), default=0)):
        return None
    card = find_card(ranks[0].device)
    disk = saved.disk_bytes_per_s or card.disk_bytes_per_s
    return replace(card, link_bytes_per_s=link, disk_bytes_per_s=disk)


def compare(saved: Saved) -> Iterator[Compared]:
    group, hardware = GROUPS[saved.model], _hardware(saved)
    ran = [case for case in saved.cases if not case.failure]
    stock = {case.request: case for case in ran if case.machine.way == "stock"}
    for case in ran:
        run = hardware and predict(group, case.request, case.machine, hardware, case.resident_share)
        yield Compared(saved.model, case, stock.get(case.request), run)


def failures(results: Sequence[Saved], compared: Sequence[Compared]) -> list[str]:
    differing = [
        f"`{found.model}` at {found.case.request.shape} differs under {found.case.machine}."
        for found in compared
        # Stock batches Qwen-Image's guidance, which changes its bits.
        if found.output == "differs" and "qwen" not in found.model
    ]
    return differing + [
        f"`{saved.model}` at {case.request.shape} failed under {case.machine}: {failure.message}"
        for saved in results
        for case in saved.cases
        if (failure := case.failure)
    ]


def _row(found: Compared) -> Row:
    case, stock = found.case, found.stock
    has_gain = stock and case.machine == replace(stock.machine, way="chunkflow")
    return {
        "Case": f"`{found.model}`, {case.request.shape}, {case.request.steps} steps",
        "Way, GiB": f"{case.machine}" + ", still tuning" * case.unsettled,
        "Request s": spread(Spread.of(sample.request_s for sample in case.samples), 2),
        "Gain": f"{stock.seconds / case.seconds:.2f}x" if has_gain else "",
        "GPU GiB": f"{case.gpu_bytes / GIB:.1f}",
        "RAM GiB": f"{case.peak_host_bytes / GIB:.1f}",
        "Output": "" if stock is case else found.output,
        "`plan`'s errors": ", ".join(f"{error:+.0%}" for error in found.errors),
    }


def accuracy(compared: Sequence[Compared]) -> str:
    """Empty without predictions."""
    errors = [list(map(abs, found.errors)) for found in compared if found.errors]
    if not errors:
        return ""
    times, gpu, ram = zip(*errors, strict=True)
    return (
        f"Over {len(errors)} cases, `plan`'s time is off by {statistics.median(times):.0%} at the "
        f"median and {max(times):.0%} at worst.\nGPU memory is off by {max(gpu):.0%} at worst, "
        f"and RAM by {max(ram):.0%}."
    )


def _missing(results: Sequence[Saved]) -> Iterator[str]:
    shapes = {saved.model: {case.request.shape for case in saved.cases} for saved in results}
    for model, group in GROUPS.items():
        if model in shapes:
            yield from (f"`{model}` at {s}" for s in group.shapes if s not in shapes[model])
        else:
            yield f"`{model}`"


def section(results: Sequence[Saved], compared: Sequence[Compared]) -> str:
    missing = list(_missing(results))
    parts = [
        accuracy(compared),
        table(map(_row, compared)),
        *failures(results, compared),
        f"Not measured: {', '.join(missing)}." if missing else "",
    ]
    return "\n\n".join(filter(None, parts))
