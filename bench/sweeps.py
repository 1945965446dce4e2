"""Measures the benchmark's missing cases, then writes docs/sweeps.md from the saved results."""

import argparse
import math
import signal
import sys
from collections.abc import Sequence
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from sglang_chunkflow.cli.ab import RESERVED, whole_number
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.tools.ab.table import describe_failure
from sweep import BENCH, run, store, suite, tables
from sweep.outcome import Outcome, Results


def _minutes(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise argparse.ArgumentTypeError("expected a number of minutes above 0, such as 9.5")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    epilog = "Any other flag goes to every SGLang server. docs/sweeps.md has the details."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, allow_abbrev=False)
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    mode("--list", action="store_true", help="print the cases, and run nothing")
    mode("--render", action="store_true", help="write the page, and run nothing")
    add("--only", action="append", default=[], metavar="PATTERN", help="a group, case or wildcard")
    add("--skip-largest", action="store_true", help="leave out the sweeps' two largest sizes")
    add("--redo", action="store_true", help="measure saved cases again")
    add("--minutes", type=_minutes, default=math.inf, help="start nothing that would end later")
    add("--rounds", type=whole_number(1, 100), default=2, help="timed requests an arm (default: 2)")
    add("--max-servers", type=whole_number(1, 100), help="default: by cores and host memory")
    add(
        "--timeout", type=whole_number(1, 86400), default=600, metavar="SECONDS", help="for one arm"
    )
    add("--results", type=Path, metavar="FOLDER", help="default: bench/results/sweeps")
    add("--out", type=Path, metavar="FOLDER", help="for new results (default: --results)")
    add("--docs", type=Path, metavar="FOLDER", help="for the page (default: docs)")
    add("--tiny", action="store_true", help="tiny models, in --out alone: a check for any machine")
    return parser


def _settle_folders(args: argparse.Namespace) -> None:
    if args.tiny and args.out is None:
        raise ChunkFlowError("--tiny must not replace real results. Name a folder with --out.")
    if args.results and not args.results.is_dir():
        raise ChunkFlowError(f"--results {args.results} is not a folder. For a new one, use --out.")
    args.results = args.results or (args.out if args.tiny else BENCH / "results" / "sweeps")
    args.docs = args.docs or (args.out if args.tiny else BENCH.parent / "docs")
    args.out = args.out or args.results


def _require(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise ChunkFlowError(f"{purpose} needs {package}. Run: pip install {package}")


def _list(points: Sequence[suite.Point], records: dict[str, store.Record], rounds: int) -> None:
    for group in run.groups(points):
        missing = [point for point in group if store.state(point, records) != "saved"]
        minutes = run.estimate_s(missing, rounds) / 60 if missing else 0
        print(f"{group[0].group}: {len(missing)} to measure, about {minutes:.1f} min on an H100")
        for point in group:
            print(f"  {store.state(point, records):8}{point.name}")


def _report(record: store.Record) -> bool:
    """Prints a case as soon as it is saved, and says whether all went well."""
    for failure in record.failures:
        print(f"  {describe_failure(*failure)}", flush=True)
    if record.point.group == suite.STARTUP:
        print(tables.table(tables.start_rows(record)), flush=True)
        return not record.failures
    case = Outcome(record)
    print(f"  {tables.summary(case)}", flush=True)
    return not record.failures and case.identical is not False


def _measure(args: argparse.Namespace, plan: run.Plan, records: dict[str, store.Record]) -> bool:
    budget = run.Budget(args.minutes * 60)
    from sglang_chunkflow.device.cards import gpu_memory_bytes

    if not args.tiny and gpu_memory_bytes() is None:
        raise ChunkFlowError("Measuring needs a GPU. Without one, use --render or --tiny.")
    if any(point.has_diffusers for point in plan.wanted):
        _require("accelerate", "diffusers' group offload")
    args.out.mkdir(parents=True, exist_ok=True)
    plan.kept_log.touch()  # A folder that cannot be written should fail now, not after a case.
    left, passed = {point.name for point in plan.wanted}, True
    with closing(run.measure_all(plan, budget)) as measured:
        for record in measured:
            records[record.point.name] = record
            store.save(records.values(), record.point.group, args.out)
            left.remove(record.point.name)
            passed &= _report(record)
    if left:
        print(f"{len(left)} cases did not fit in --minutes. Run it again to go on.")
    return passed


def _run(args: argparse.Namespace, server_flags: Sequence[str]) -> int:
    if server_flags and not server_flags[0].startswith("-"):
        raise ChunkFlowError(f"Unexpected {server_flags[0]!r}. Choose cases with --only.")
    if server_flags and (args.list or args.render):
        raise ChunkFlowError(f"{server_flags[0]} is no option of this command; see --help.")
    for flag in (flag.partition("=")[0] for flag in server_flags):
        if flag in (*RESERVED, "--model-path", "--num-gpus") or flag.startswith("--chunkflow"):
            raise ChunkFlowError(f"The benchmark sets {flag} itself for each arm. Leave it out.")
    _settle_folders(args)
    points = [suite.shrink(point) for point in suite.SUITE] if args.tiny else suite.SUITE
    chosen, records = suite.select(points, args.only), store.load([args.results, args.out])
    chosen = suite.without_largest(chosen) if args.skip_largest else chosen
    if args.list:
        _list(chosen, records, args.rounds)
        return 0
    _require("matplotlib", "Plotting")
    wanted = [point for point in chosen if args.redo or store.state(point, records) != "saved"]
    passed = True
    if wanted and not args.render:
        options = (args.rounds, args.max_servers, server_flags)
        plan = run.Plan(points, wanted, *options, args.out / "servers.log", args.timeout)
        passed = _measure(args, plan, records)
    from sweep import page

    print(f"Wrote {page.write(Results(records), args.docs)}")
    return 0 if passed else 1


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(*_parser().parse_known_args(argv))
    except (ChunkFlowError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nInterrupted. Every finished case is saved.", file=sys.stderr)
        return 128 + signal.SIGINT


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
