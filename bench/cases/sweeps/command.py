"""Measures the missing cases, then writes docs/sweeps.md from the saved results.

Results are saved after every case, as GROUP.json, with the ends of the logs in servers.log.
The exit status is 1 if an arm failed, or if an output of ChunkFlow's differed from no offload's.
"""

import argparse
import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from cases.sweeps import schedule, store, suite, tables
from cases.sweeps.outcome import Outcome, Results
from harness import DOCS, machine
from harness.page import table
from harness.points import Point, shrink
from sglang_chunkflow.cli.ab import RESERVED
from sglang_chunkflow.cli.values import parsed_by, whole_number
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.tools.ab.table import describe_failure
from sglang_chunkflow.units import parse_number


def _minutes(text: str) -> float:
    expected = "a number of minutes above 0, such as 9.5"
    if (minutes := parse_number(text, expected)) <= 0:
        raise ChunkFlowError(f"expected {expected}")
    return float(minutes)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    mode("--list", action="store_true", help="print the cases, and run nothing")
    mode("--render", action="store_true", help="write the page, and run nothing")
    add(
        "--only",
        action="append",
        default=[],
        metavar="PATTERN",
        help="a group, case or wildcard; repeatable",
    )
    add("--skip-largest", action="store_true", help="leave out the sweeps' two largest sizes")
    add("--redo", action="store_true", help="measure saved cases again")
    minutes = parsed_by(_minutes)
    add("--minutes", type=minutes, default=math.inf, help="start nothing that would end later")
    add("--rounds", type=whole_number(1, 100), default=2, help="timed requests an arm (default: 2)")
    add(
        "--max-servers",
        type=whole_number(1, 100),
        help="up at once, unless one case needs more (default: by cores and host memory)",
    )
    add(
        "--timeout",
        type=whole_number(1, 86400),
        default=600,
        metavar="SECONDS",
        help="for an arm's start, warm-up or request (default: 600)",
    )
    add("--results", type=Path, metavar="FOLDER", help="default: bench/results/sweeps")
    add("--out", type=Path, metavar="FOLDER", help="for new results (default: --results)")
    add("--docs", type=Path, metavar="FOLDER", help="for the page (default: docs)")
    add("--tiny", action="store_true", help="tiny models, in --out alone: a check for any machine")


def _settle_folders(args: argparse.Namespace) -> None:
    if args.tiny and args.out is None:
        raise ChunkFlowError("--tiny must not replace real results. Name a folder with --out.")
    if args.results and not args.results.is_dir():
        raise ChunkFlowError(f"--results {args.results} is not a folder. For a new one, use --out.")
    args.results = args.results or (args.out if args.tiny else store.FOLDER)
    args.docs = args.docs or (args.out if args.tiny else DOCS)
    args.out = args.out or args.results


def _list(points: Sequence[Point], records: dict[str, store.Record], rounds: int) -> None:
    for group in schedule.groups(points):
        missing = [point for point in group if store.state(point, records) != "saved"]
        minutes = schedule.estimate_s(missing, rounds) / 60 if missing else 0
        print(f"{group[0].group}: {len(missing)} to measure, about {minutes:.1f} min on an H100")
        for point in group:
            print(f"  {store.state(point, records):8}{point.name}")


def _report(record: store.Record) -> bool:
    """Prints a case as soon as it is saved, and says whether all went well."""
    for failure in record.failures:
        print(f"  {describe_failure(*failure)}", flush=True)
    if record.point.group == suite.STARTUP:
        print(table(tables.start_rows(record)), flush=True)
        return not record.failures
    case = Outcome(record)
    print(f"  {tables.summary(case)}", flush=True)
    return not record.failures and case.identical is not False


def _measure(
    args: argparse.Namespace, plan: schedule.Plan, records: dict[str, store.Record]
) -> bool:
    budget = schedule.Budget(args.minutes * 60)
    if not args.tiny:
        machine.require_gpu("--render or --tiny")
    if any(suite.WITH_DIFFUSERS in point.extras for point in plan.wanted):
        machine.require_package("accelerate", "diffusers' group offload")
    args.out.mkdir(parents=True, exist_ok=True)
    plan.kept_log.touch()  # A folder that cannot be written should fail now, not after a case.
    left, passed = {point.name for point in plan.wanted}, True
    with closing(schedule.measure_all(plan, budget)) as measured:
        for record in measured:
            records[record.point.name] = record
            store.save(records.values(), record.point.group, args.out)
            left.remove(record.point.name)
            passed &= _report(record)
    if left:
        print(f"{len(left)} cases did not fit in --minutes. Run it again to go on.")
    return passed


def run(args: argparse.Namespace) -> int:
    server_flags = args.server_flags
    if server_flags and not server_flags[0].startswith("-"):
        raise ChunkFlowError(f"Unexpected {server_flags[0]!r}. Choose cases with --only.")
    if server_flags and (args.list or args.render):
        raise ChunkFlowError(f"{server_flags[0]} is no option of this command; see --help.")
    for flag in (flag.partition("=")[0] for flag in server_flags):
        if flag in (*RESERVED, "--model-path", "--num-gpus") or flag.startswith("--chunkflow"):
            raise ChunkFlowError(f"The benchmark sets {flag} itself for each arm. Leave it out.")
    _settle_folders(args)
    points = [shrink(point) for point in suite.SUITE] if args.tiny else suite.SUITE
    chosen, records = suite.select(points, args.only), store.load([args.results, args.out])
    chosen = suite.without_largest(chosen) if args.skip_largest else chosen
    if args.list:
        _list(chosen, records, args.rounds)
        return 0
    machine.require_package("matplotlib", "Plotting")
    wanted = [point for point in chosen if args.redo or store.state(point, records) != "saved"]
    passed = True
    if wanted and not args.render:
        options = (args.rounds, args.max_servers, server_flags)
        plan = schedule.Plan(points, wanted, *options, args.out / "servers.log", args.timeout)
        passed = _measure(args, plan, records)
    from cases.sweeps import page

    print(f"Wrote {page.write(Results(records), args.docs)}")
    return 0 if passed else 1
