"""The README's table: whole requests and their steps, against stock offload at equal memory."""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from sglang_chunkflow.environment import MEASURE
from sglang_chunkflow.tools.ab import sampling, stock_settings, subject
from sglang_chunkflow.tools.ab.comparison import OFF, REPEATABLE, RESIDENT_FLAGS, new_report
from sglang_chunkflow.tools.ab.figures import CaseResult, Spread, case_results, chunkflow_passed
from sglang_chunkflow.tools.ab.report import Arm, Case, Report, load_report, save_report
from sglang_chunkflow.tools.client import Request, Shape
from sglang_chunkflow.tools.models.catalog import MODELS
from sglang_chunkflow.tools.models.write import write_model
from sglang_chunkflow.tools.server import Server
from sglang_chunkflow.units import GIB
from sweep import BENCH, tables
from sweep.arms import Sizes

PREFETCH_DEPTHS = (1, 2, 4)
# As on a small card: the text encoders stream in every arm, and each prompt is a new one.
COMMON_FLAGS = ("--performance-mode=manual", "--sleep-on-idle", "--disable-conditioning-cache")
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
    model = MODELS[f"{MODELS[group.model].family}-tiny"]
    request = Request(Shape(64, 64, 5 if model.is_video else None), 2)
    return replace(group, model=model.name, blocks=None, memory=2, requests=[(request, 1)])


def arms_of(group: Group, sizes: Sizes) -> list[Arm]:
    """ChunkFlow's cap is what the largest of stock's settings takes."""
    allowed = group.memory * max(-(-entry.nbytes // entry.blocks) for entry in sizes.lists)
    found = stock_settings.candidates(sizes.lists, allowed, PREFETCH_DEPTHS)
    found = [each for each in found if each.lifetime == "permanent" or not each.resident]
    cap = sizes.fixed_bytes + max(each.block_bytes(sizes.lists) for each in found)
    ours = ["--chunkflow=on", f"--chunkflow-memory={cap}"]
    ours += [f"--chunkflow-resident={group.resident}"]
    return [
        Arm("resident", "no offload", list(RESIDENT_FLAGS), {MEASURE: "1"}),
        *(Arm("stock", f"stock ({s})", [OFF, *s.flags], {MEASURE: "stock"}) for s in found),
        Arm("chunkflow", "ChunkFlow", ours, {MEASURE: "1"}),
    ]


def model_folder(group: Group, models: Path) -> Path:
    folder = models / f"{group.model}-{group.blocks or 'whole'}"
    write_model(group.model, folder, blocks=group.blocks, small_encoders=bool(group.blocks))
    return folder


def measure(groups: Sequence[Group], models: Path, out: Path, flags: Sequence[str]) -> None:
    """Their servers start side by side, and only one works while any is timed."""
    reports: list[Report] = []
    servers: list[list[Server]] = []
    with ExitStack() as stack, ThreadPoolExecutor(32) as threads:
        for group in groups:
            folder = model_folder(group, models)
            model = subject.at_path(str(folder))
            reports.append(report := new_report(model, "measured"))
            report.arms = arms_of(group, Sizes.read(folder))
            common = [*model.flags, *COMMON_FLAGS, *([] if group.blocks else [ENCODERS]), *flags]
            servers.append([])
            for number, arm in enumerate(report.arms):
                arm.flags = [*common[len(model.flags) :], *arm.flags]
                variables = {**REPEATABLE, "OMP_NUM_THREADS": "4", **os.environ, **arm.environment}
                log = out / f"{group.name}-{number}.log"
                servers[-1].append(Server([*model.flags, *arm.flags], log, variables))
                stack.callback(servers[-1][-1].stop)
        starts = [
            threads.submit(_start, server, group.requests[0][0])
            for group, own in zip(groups, servers, strict=True)
            for server in own
        ]
        for start in starts:
            start.result()
        for group, report, own in zip(groups, reports, servers, strict=True):
            for request, rounds in group.requests:
                print(f"Timing {group.name}, {request.shape}", file=sys.stderr, flush=True)
                _time(list(zip(report.arms, own, strict=True)), request, rounds)
                save_report(report, out / f"{group.name}.json")


def _start(server: Server, request: Request) -> None:
    """Kernels compile meanwhile, at a size from which `auto` learns nothing that is used later."""
    server.wait_ready()
    shape = replace(request.shape, width=request.shape.width - 32)
    server.client.generate(replace(request, shape=shape, steps=2))


def _time(arms: Sequence[tuple[Arm, Server]], request: Request, rounds: int) -> None:
    for arm, server in arms:
        arm.cases.append(Case(request, unsettled=not sampling.warm_up(server.client, request)))
    for number in range(rounds):
        # There and back, so that a drift in the link's speed falls on every arm alike.
        for arm, server in reversed(arms) if number % 2 else arms:
            arm.cases[-1].samples.append(sampling.take_sample(server, request))


def _spread(spread: Spread, digits: int) -> str:
    return f"{spread.median:.{digits}f} ({spread.low:.{digits}f}-{spread.high:.{digits}f})"


def rows(report: Report, result: CaseResult) -> Iterator[tables.Row]:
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
            "Step ms": _spread(figures.step_ms, 0),
            "Request s": _spread(figures.request_s, 2),
            "Gain: step, request": "{:.2f}x, {:.2f}x".format(*gains) if is_ours else "",
            "DiT GiB on GPU": f"{figures.weight_bytes / GIB:.2f}",
            "Host GiB": f"{figures.host_bytes / GIB:.1f}",
            "Output": {True: "same", False: "differs", None: "unchecked"}[result.matches(figures)],
        }


def main() -> int:
    epilog = "Any other flag goes to every server. docs/benchmarks.md has the method."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, allow_abbrev=False)
    add, names = parser.add_argument, [group.name for group in GROUPS]
    add("--only", nargs="+", choices=names, help="groups to start together (default: each in turn)")
    add("--out", type=Path, default=BENCH / "results/headline", help="for reports and logs")
    add("--models", type=Path, help="a folder that keeps the models (default: a temporary one)")
    add("--show", action="store_true", help="print the saved reports, and run nothing")
    add("--tiny", action="store_true", help="tiny models: a check for any machine")
    args, flags = parser.parse_known_args()
    if args.tiny and args.out == parser.get_default("out"):
        parser.error("--tiny must not replace real results. Name a folder with --out.")
    groups = [shrink(g) if args.tiny else g for g in GROUPS if g.name in (args.only or names)]
    if not args.show:
        args.out.mkdir(parents=True, exist_ok=True)
        for together in [groups] if args.only else [[group] for group in groups]:
            with tempfile.TemporaryDirectory(prefix="chunkflow-models-") as scratch:
                measure(together, args.models or Path(scratch), args.out, flags)
    paths = [args.out / f"{group.name}.json" for group in groups]
    if missing := [path.stem for path in paths if not path.exists()]:
        print(f"Not measured: {', '.join(missing)}", file=sys.stderr)
    reports = [load_report(path) for path in paths if path.exists()]
    print(tables.table(row for r in reports for case in case_results(r) for row in rows(r, case)))
    return 0 if all(map(chunkflow_passed, reports)) else 1


if __name__ == "__main__":
    sys.exit(main())
