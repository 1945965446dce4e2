"""Measures `--chunkflow-resident auto` and the cost of the statistics, for docs/benchmarks.md."""

import argparse
import signal
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import sweep  # Puts the plugin's options on the path.
from residency.results import FORMAT, VERSION, Saved, section
from residency.trials import LEAST, Effort, Trials
from sglang_chunkflow.cli.ab import whole_number
from sglang_chunkflow.errors import ChunkFlowError
from sweep import suite, versioned
from sweep.arms import Sizes
from sweep.marked import rewrite
from sweep.pool import Pool, primers
from sweep.runners import Setup

_TIMEOUT_S = 600


def _parser() -> argparse.ArgumentParser:
    epilog = "Any other flag goes to every SGLang server."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, allow_abbrev=False)
    add = parser.add_argument
    add("--render", action="store_true", help="rewrite the page from the saved results alone")
    add("--blocks", type=whole_number(2, 57), default=30, help="of FLUX's 57 (default: 30)")
    add("--tiny", action="store_true", help="a tiny model: a check for any machine")
    add("--results", type=Path, metavar="FILE", help="default: bench/results/auto.json")
    add("--page", type=Path, metavar="FILE", help="default: docs/benchmarks.md")
    return parser


def _measure(args: argparse.Namespace, server_flags: Sequence[str]) -> None:
    from sglang_chunkflow.device.cards import gpu_memory_bytes
    from sglang_chunkflow.tools.models.write import write_model

    if not args.tiny and gpu_memory_bytes() is None:
        raise ChunkFlowError("Measuring needs a GPU. Without one, use --render or --tiny.")
    point = replace(suite.SUITE[0], blocks=args.blocks)
    point, effort = (suite.shrink(point), LEAST) if args.tiny else (point, Effort())
    setting = f"{point.model} with {point.blocks} blocks and random weights, {point.shape}"
    saved, log = Saved(FORMAT, VERSION, setting), args.results.with_suffix(".log")
    log.touch()  # A folder that cannot be written should fail now.
    with tempfile.TemporaryDirectory(prefix="chunkflow-auto-") as scratch:
        folder = Path(scratch, "flux")
        write_model(point.model, folder, blocks=point.blocks, small_encoders=True)
        setup = Setup(folder, point.family, Path(scratch), server_flags, _TIMEOUT_S)
        with Pool(setup, primers([point, replace(point, batch=2)]), log) as pool:
            for _ in Trials(pool, point, Sizes.read(folder), saved, effort).run():
                versioned.save(saved, args.results)


def _read(path: Path) -> Saved | None:
    return versioned.load(path, Saved, FORMAT, VERSION) if path.exists() else None


def main(argv: Sequence[str] | None = None) -> int:
    args, server_flags = _parser().parse_known_args(argv)
    try:
        if args.tiny and not (args.results and args.page):
            raise ChunkFlowError("--tiny must not replace real results. Give --results and --page.")
        args.results = args.results or sweep.BENCH / "results" / "auto.json"
        _read(args.results)  # Some other file must not be overwritten.
        if not args.render:
            _measure(args, server_flags)
        saved = _read(args.results)
        print(text := section(saved))
        rewrite(args.page or sweep.BENCH.parent / "docs/benchmarks.md", "bench/auto.py", text)
    except (ChunkFlowError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0 if saved is None or saved.identical else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
