"""The README's table: whole requests and their steps, against stock offload at equal memory."""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness import RESULTS
from harness.arms import NO_OFFLOAD_ARM, SIDE_BY_SIDE_FLAGS, Setup, Spec, compile_kernels, turns
from harness.models import Sizes, stock_arms, tiny_model
from harness.page import Row, table
from harness.pool import Pool
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.tools.ab import sampling, stock_settings, subject
from sglang_chunkflow.tools.ab.comparison import REPEATABLE, new_report
from sglang_chunkflow.tools.ab.figures import CaseResult, case_results, chunkflow_passed
from sglang_chunkflow.tools.ab.report import Arm, Case, Report, load_report, save_report
from sglang_chunkflow.tools.ab.table import spread
from sglang_chunkflow.tools.ab.verdict import why_unchecked
from sglang_chunkflow.tools.client import Request, Shape
from sglang_chunkflow.tools.models.write import write_model
from sglang_chunkflow.tools.server import Server
from sglang_chunkflow.units import GIB

_SAVED = RESULTS / "headline"
PREFETCH_DEPTHS = (1, 2, 4)
# As on a small card: the text encoders stream in every arm, and each prompt is a new one.
COMMON_FLAGS = (*SIDE_BY_SIDE_FLAGS, "--disable-conditioning-cache")
ENCODERS = "--component-residency=text_encoder=layerwise-offload"


@dataclass(frozen=True)
class Group:
    """One model at one amount of memory, on servers that take each request in turn."""

    name: str
    model: str
    # `None` is the whole model. Any other has small encoders and a small VAE too.
    blocks: int | None
    # For blocks, in units of the largest.
    memory: int
    # Each with its number of rounds.
    requests: Sequence[tuple[Request, int]]
    resident: str = "0"


def _clip(frames: int) -> tuple[Request, int]:
    return Request(Shape(832, 480, frames), 10), 3


_IMAGE = Request(Shape(1024, 1024), 10), 3
GROUPS = (
    Group("wan-5b", "wan-5b", None, 4, [_clip(17), (Request(Shape(1280, 704, 121), 3), 2)]),
    Group("flux", "flux-dev", None, 3, [_IMAGE]),
    Group("flux-half", "flux-dev", 30, 9, [_IMAGE], resident="auto"),
    Group("wan-14b", "wan-14b", 12, 3, [_clip(5), _clip(17)]),
    Group("hunyuan", "hunyuan-video", 12, 3, [_clip(5)]),
    Group("qwen-image", "qwen-image-20b", 12, 3, [_IMAGE]),
)


def shrink(group: Group) -> Group:
    """On a tiny model, which a CPU can run."""
    model = tiny_model(group.model)
    request = Request(Shape(64, 64, 5 if model.is_video else None), 2)
    return replace(group, model=model.name, blocks=None, memory=2, requests=[(request, 1)])


def arms_of(group: Group, sizes: Sizes) -> list[Spec]:
    """ChunkFlow's cap is what the largest of stock's settings takes."""
    allowed = group.memory * max(-(-entry.nbytes // entry.blocks) for entry in sizes.lists)
    stock = stock_arms(stock_settings.candidates(sizes.lists, allowed, PREFETCH_DEPTHS))
    cap = sizes.fixed_bytes + max(each.block_bytes(sizes.lists) for each in stock.values())
    ours = ("--chunkflow=on", f"--chunkflow-memory={cap}", f"--chunkflow-resident={group.resident}")
    return [NO_OFFLOAD_ARM, *stock, Spec("chunkflow", "ChunkFlow", ours)]


def model_folder(group: Group, models: Path) -> Path:
    folder = models / f"{group.model}-{group.blocks or 'whole'}"
    write_model(group.model, folder, blocks=group.blocks, small_encoders=bool(group.blocks))
    return folder


def measure(groups: Sequence[Group], models: Path, out: Path, flags: Sequence[str]) -> None:
    """Their servers start side by side, and only one works while any is timed."""
    reports: dict[str, Report] = {}
    arms: dict[str, dict[Spec, Arm]] = {}
    with Pool[Server]() as pool:
        for group in groups:
            folder = model_folder(group, models)
            model = subject.at_path(str(folder))
            setup = Setup(model.flags, {**REPEATABLE, "OMP_NUM_THREADS": "4"})
            common = (*COMMON_FLAGS, *([] if group.blocks else [ENCODERS]), *flags)
            arms[group.name] = own = {}
            for number, spec in enumerate(arms_of(group, Sizes.read(folder))):
                spec = replace(spec, flags=(*common, *spec.flags), only_for=group.name)
                own[spec] = spec.new_arm()
                pool.launch(spec, setup.start, out / f"{group.name}-{number}.log")
            reports[group.name] = replace(new_report(model, "measured"), arms=list(own.values()))
        first = {group.name: group.requests[0][0] for group in groups}
        pool.wait_ready(lambda spec, server: compile_kernels(server, first[spec.only_for]))
        for group in groups:
            for request, rounds in group.requests:
                print(f"Timing {group.name}, {request.shape}", file=sys.stderr, flush=True)
                _time(pool, arms[group.name], request, rounds)
                save_report(reports[group.name], out / f"{group.name}.json")


def _time(pool: Pool[Server], arms: dict[Spec, Arm], request: Request, rounds: int) -> None:
    for spec, arm in arms.items():
        settled = pool.ask(spec, lambda server: sampling.warm_up(server.client, request))
        arm.cases.append(Case(request, unsettled=not settled))
    for spec in turns(list(arms), rounds):
        sample = pool.ask(spec, lambda server: sampling.take_sample(server, request))
        arms[spec].cases[-1].samples.append(sample)


def rows(report: Report, result: CaseResult) -> Iterator[Row]:
    stock = [figures for figures in result.finished if figures.arm.kind == "stock"]
    best_step_ms = min(figures.step_ms.median for figures in stock)
    best_request_s = min(figures.request_s.median for figures in stock)
    for figures in result.finished:
        is_first, is_ours = figures is result.finished[0], figures is result.ours
        case = f"{report.model}; {result.request.shape}, {result.request.steps} steps"
        gains = best_step_ms / figures.step_ms.median, best_request_s / figures.request_s.median
        yield {
            "Case": case if is_first else "",
            "Arm": figures.arm.name + (", still tuning" if figures.unsettled else ""),
            "Step ms": spread(figures.step_ms, 0),
            "Request s": spread(figures.request_s, 2),
            "Gain: step, request": "{:.2f}x, {:.2f}x".format(*gains) if is_ours else "",
            "DiT GiB on GPU": f"{figures.weight_bytes / GIB:.2f}",
            "Host GiB": f"{figures.host_bytes / GIB:.1f}",
            "Output": {True: "same", False: "differs", None: "unchecked"}[result.matches(figures)],
        }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, names = parser.add_argument, [group.name for group in GROUPS]
    add("--only", nargs="+", choices=names, help="groups to start together (default: each in turn)")
    add("--out", type=Path, default=_SAVED, help="for reports and logs")
    add("--models", type=Path, help="a folder that keeps the models (default: a temporary one)")
    add("--show", action="store_true", help="print the saved reports, and run nothing")
    add("--tiny", action="store_true", help="tiny models: a check for any machine")


def run(args: argparse.Namespace) -> int:
    if args.tiny and args.out == _SAVED:
        raise ChunkFlowError("--tiny must not replace real results. Name a folder with --out.")
    chosen = [group for group in GROUPS if not args.only or group.name in args.only]
    groups = [shrink(group) for group in chosen] if args.tiny else chosen
    if not args.show:
        args.out.mkdir(parents=True, exist_ok=True)
        for together in [groups] if args.only else [[group] for group in groups]:
            with tempfile.TemporaryDirectory(prefix="chunkflow-models-") as scratch:
                measure(together, args.models or Path(scratch), args.out, args.server_flags)
    paths = [args.out / f"{group.name}.json" for group in groups]
    if missing := [path.stem for path in paths if not path.exists()]:
        print(f"Not measured: {', '.join(missing)}", file=sys.stderr)
    reports = [load_report(path) for path in paths if path.exists()]
    print(table(row for r in reports for case in case_results(r) for row in rows(r, case)))
    unchecked = (why_unchecked(result) for report in reports for result in case_results(report))
    return 0 if all(map(chunkflow_passed, reports)) and not any(unchecked) else 1
