"""`chunkflow ab`: no offload, stock offload and ChunkFlow, through real servers."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from sglang_chunkflow import settings
from sglang_chunkflow.cli.values import file_path, whole_number
from sglang_chunkflow.errors import ChunkFlowError, parse_as
from sglang_chunkflow.files import parse_path

MAX_STEPS, MAX_REPEATS, MAX_SEED, MAX_CLIENTS = 1000, 100, 2**32 - 1, 64
# Exit statuses. Bad input has 2, as in every command.
FAILED, UNCHECKED = 1, 3

# Flags that the arms or the runner set themselves.
RESERVED = (
    "--host",
    "--port",
    "--dit-layerwise-offload",
    "--dit-cpu-offload",
    "--dit-offload-prefetch-size",
    "--dit-layerwise-resident-layers",
    "--dit-layerwise-residency-policy",
    "--dit-layerwise-residency-lifetime",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Any other flag goes to every server, such as --num-gpus 2 --ulysses-degree 2."
    add = parser.add_argument
    add("--model-path", "--model", help="default: a random-weight model sized to this machine")
    add("--request", action="append", metavar="WxH[xFRAMES]", help="a size to try; repeatable")
    add("--steps", type=whole_number(2, MAX_STEPS), default=5, help="a request (default: 5)")
    add("--repeats", type=whole_number(1, MAX_REPEATS), default=3, help="timed (default: 3)")
    add(
        "--concurrency",
        type=whole_number(1, MAX_CLIENTS),
        default=1,
        metavar="CLIENTS",
        help="also time this many clients at once (default: 1)",
    )
    add("--seed", type=whole_number(0, MAX_SEED), default=0)
    add("--report", type=file_path, metavar="FILE", help="default: chunkflow-ab-DATE-TIME.json")
    add("--show", type=file_path, metavar="FILE", help="print a saved report, and run nothing")
    add(
        "--html",
        nargs="?",
        const="",
        metavar="FILE",
        help="the page of plots (default: beside the report); --show writes it only if asked",
    )
    settings.add_flags(parser)


def show(path: Path, html: str | None) -> None:
    from sglang_chunkflow.tools.ab import report, table
    from sglang_chunkflow.tools.ab.html import page

    saved = report.load_report(path)
    page_path = None if html is None else _page_path(html, path)
    print(table.render(saved))
    if page_path:
        print(f"\nThe page is {page.save_page(saved, page_path)}")


def run(args: argparse.Namespace, server_flags: Sequence[str]) -> int:
    from sglang_chunkflow.tools.ab import comparison, figures, subject, table, verdict
    from sglang_chunkflow.tools.ab.html import page
    from sglang_chunkflow.tools.client import Request, Shape

    _check_server_flags(server_flags)
    shapes = [Shape.parse(text) for text in args.request or ()]
    chunkflow_flags, path = _chunkflow_flags(args), _report_path(args.report)
    page_path = _page_path(args.html, path)
    with tempfile.TemporaryDirectory(prefix="chunkflow-model-") as scratch:
        if args.model_path is None:
            print("Writing a random-weight model sized to this machine.", file=sys.stderr)
            model = subject.sized_to_machine(Path(scratch, "model"))
        else:
            model = subject.at_path(args.model_path)
        trial = comparison.Trial(
            subject=model,
            server_flags=server_flags,
            chunkflow_flags=chunkflow_flags,
            requests=[Request(shape, args.steps, args.seed) for shape in shapes or model.shapes],
            repeats=args.repeats,
            image_shape=None if shapes else model.image_shape,
            clients=args.concurrency,
        )
        results = comparison.compare(trial, path)
    print(file=sys.stderr)  # After the progress, so that the output's first line is the verdict.
    print(f"{table.render(results)}\n\nSaved to {path}")
    print(f"The page is {page.save_page(results, page_path)}")
    if not figures.chunkflow_passed(results):
        return FAILED
    return UNCHECKED if any(map(verdict.why_unchecked, figures.case_results(results))) else 0


def _report_path(given: Path | None) -> Path:
    return _new_file(given or Path(time.strftime("chunkflow-ab-%Y%m%d-%H%M%S.json")), "--report")


def _page_path(given: str | None, report: Path) -> Path:
    if not given:
        return report.with_suffix(".html")
    path = _new_file(parse_as("--html", given, parse_path), "--html")
    if path.resolve() == report.resolve():
        raise ChunkFlowError(f"--html and --report both name {path}. Give each its own file.")
    return path


def _new_file(path: Path, flag: str) -> Path:
    if path.exists():
        raise ChunkFlowError(f"{path} exists already. Name a new file with {flag}.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ChunkFlowError(f"Cannot write in {folder}. Name another place with {flag}.")
    return path


def _chunkflow_flags(args: argparse.Namespace) -> list[str]:
    given = {key: value for key, value in vars(args).items() if settings.is_our_key(key)}
    if settings.read_settings({settings.SWITCH: True, **given}) is None:
        raise ChunkFlowError("`chunkflow ab` always has a ChunkFlow arm. Leave out --chunkflow.")
    given.pop(settings.SWITCH, None)
    if args.model_path is None and not given.keys() & {"chunkflow_resident", "chunkflow_memory"}:
        given["chunkflow_resident"] = 0  # The model fits, so `auto` would stream nothing.
    return [f"{settings.flag_of(key)}={value}" for key, value in given.items()]


def _check_server_flags(server_flags: Sequence[str]) -> None:
    if server_flags and not server_flags[0].startswith("-"):
        raise ChunkFlowError(f"Unexpected {server_flags[0]!r}. Name a model with --model-path.")
    for flag in (flag.partition("=")[0] for flag in server_flags):
        if flag in RESERVED:
            raise ChunkFlowError(f"`chunkflow ab` sets {flag} itself for each arm. Leave it out.")
