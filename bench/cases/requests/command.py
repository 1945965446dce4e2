"""Whole requests under limits on memory, beside stock offload and what `chunkflow plan` predicts.

It measures the models that are named, and then prints all that is saved. Every request has a new
prompt. The exit status is 1 if a case failed, or an output differs where it should be stock's.
"""

import argparse
import tempfile
from pathlib import Path

from cases.requests import report, store
from cases.requests.measure import measure
from cases.requests.suite import GROUPS
from harness import machine
from harness.page import add_render_options, rewrite
from sglang_chunkflow.cli.values import whole_number
from sglang_chunkflow.errors import ChunkFlowError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"to measure, of {', '.join(GROUPS)}")
    add("--rounds", type=whole_number(1, 100), default=2, help="timed requests a case (default: 2)")
    add("--out", type=Path, default=store.FOLDER, metavar="FOLDER", help="of the results")
    add("--models", dest="models_folder", type=Path, metavar="FOLDER", help="keeps the models")
    add("--tiny", action="store_true", help="tiny models, in --out: a check for any machine")
    add_render_options(parser, "requests")


def _check(args: argparse.Namespace) -> None:
    if unknown := [model for model in args.models if model not in GROUPS]:
        raise ChunkFlowError(f"{unknown[0]!r} is not one of {', '.join(GROUPS)}.")
    if args.server_flags and not args.models:
        raise ChunkFlowError(f"{args.server_flags[0]} is no option of this command; see --help.")
    if args.tiny and (args.out.resolve() == store.FOLDER.resolve() or args.render):
        raise ChunkFlowError("--tiny must not replace real results. Use --out, and not --render.")
    if args.models and not args.tiny:
        machine.require_gpu("--tiny")


def run(args: argparse.Namespace) -> int:
    _check(args)
    for model in args.models:
        args.out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="chunkflow-bench-") as scratch:
            measure(GROUPS[model], Path(scratch), args)
    results = store.load(args.out)
    compared = [found for saved in results for found in report.compare(saved)]
    print(text := report.section(results, compared))
    if args.render:
        rewrite(args.page, "requests", text)
    return int(bool(report.failures(results, compared)))
