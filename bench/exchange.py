"""What `v-first` and `v-major` save, emulated: one GPU serves as one Ulysses rank of two.

    python bench/exchange.py exchange.json [SERVER FLAGS]

An existing report is printed again. `docs/exchange.md` gives the method.
"""

import argparse
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import mean

import exchange_report as report
import sweep  # noqa: F401 - puts the plugin's options on the path.
from bench_options import NO_PROBE, Options
from sglang_chunkflow.cli.ab import whole_number
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.stats import RankStats
from sglang_chunkflow.tools.ab.comparison import RESIDENT_FLAGS
from sglang_chunkflow.tools.client import ServerError, Shape
from sweep import suite, versioned
from sweep.arms import Spec
from sweep.pool import keep_log, time_limit
from sweep.runners import ServerRunner, Setup

# Few blocks of the full width: every block of a list exchanges alike.
POINTS = {
    "wan": suite.Point("wan", "wan-14b", 3, "", Shape(832, 480, 33), steps=20),
    "flux": suite.Point("flux", "flux-dev", 6, "", Shape(1024, 1024), steps=20),
    "hunyuan": suite.Point("hunyuan", "hunyuan-video", 3, "", Shape(1280, 720, 9), steps=20),
}
# Enough for v-major to hold tokens back, and so to load its kernels.
_FEW_STEPS, _TIMEOUT_S = 3, 600


class _Unprobed(Spec):
    @property
    def environment(self) -> dict[str, str]:
        return {**super().environment, NO_PROBE: "1"}


def _ask(runner: ServerRunner, point: suite.Point, transport: str, arm: str) -> RankStats:
    prompt = Options(transport, thumbnail=True, exchange=arm).prompt
    with time_limit(runner, _TIMEOUT_S):
        runner.server.client.generate(
            replace(replace(point, transport=transport).request, prompt=prompt)
        )
        stats = runner.stats()
    strategies = "+".join(stats.exchange.strategies) if stats.exchange else report.STOCK
    if strategies != arm or (stats.exchange and not stats.exchange.sent_bytes):
        raise ServerError(f"{arm} was asked for, and did not run")
    if not all(stats.measured.collective_ms):
        raise ServerError("a step ran no collective")
    return stats


def _warm_up(runner: ServerRunner, point: suite.Point) -> None:
    with time_limit(runner, _TIMEOUT_S):
        runner.wait_ready()
    # Stock goes first, and makes the emulated peer reserve its buffers.
    for transport, arm in product(suite.EMULATED, report.ARMS):
        _ask(runner, replace(point, steps=_FEW_STEPS), transport, arm)


def _samples(args: argparse.Namespace, server_flags: Sequence[str]) -> Iterator[report.Sample]:
    from sglang_chunkflow.tools.models.write import write_model

    deadline = time.monotonic() + args.seconds
    points = [POINTS[name] for name in dict.fromkeys(args.only or POINTS)]
    if args.tiny:
        points = [replace(suite.shrink(point), steps=_FEW_STEPS) for point in points]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chunkflow-")))
        threads, runners, warming = stack.enter_context(ThreadPoolExecutor()), {}, {}
        for point in points:
            folder = scratch / point.group
            write_model(point.model, folder, blocks=point.blocks, small_encoders=True)
            setup = Setup(folder, point.family, scratch, server_flags, _TIMEOUT_S)
            offloads = any(flag.partition("=")[0] == "--chunkflow" for flag in server_flags)
            spec = _Unprobed("resident", point.group, () if offloads else RESIDENT_FLAGS, True)
            runner = runners[point] = ServerRunner(spec, setup, folder.with_suffix(".log"))
            stack.callback(keep_log, runner.log, point.group, args.report.with_suffix(".log"))
            stack.callback(runner.stop)
            warming[point] = threads.submit(_warm_up, runner, point)
        failures = {point: e for point, future in warming.items() if (e := future.exception())}
        for repeat, point in product(range(args.repeats), points):
            if point in failures or (repeat and time.monotonic() > deadline):
                continue
            try:
                for transport, arm in product(suite.EMULATED, report.ARMS):
                    yield _sample(
                        point, transport, arm, _ask(runners[point], point, transport, arm)
                    )
            except ServerError as error:
                failures[point] = error
    if failures:
        raise ServerError("; ".join(f"{point.group}: {e}" for point, e in failures.items()))


def _sample(point: suite.Point, transport: str, arm: str, stats: RankStats) -> report.Sample:
    case = f"{point.model}, {point.blocks} blocks, {point.shape}, {point.steps} steps"
    times = mean(stats.measured.step_ms), mean(stats.measured.collective_ms)
    return report.Sample(stats.device, case, transport, arm, *times, stats.exchange)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    add = parser.add_argument
    add("report", type=Path)
    add("--only", action="append", type=str.lower, choices=POINTS, help="repeatable")
    add("--repeats", type=whole_number(1, 20), default=3, help="default: 3")
    add(
        "--seconds",
        type=whole_number(1, 86400),
        default=190,
        help="start no further repeat this long after the start (default: 190)",
    )
    add("--tiny", action="store_true", help="tiny models: a check for any machine")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    from sglang_chunkflow.device.cards import gpu_memory_bytes

    args, server_flags = _parser().parse_known_args(argv)
    saved, status = report.Saved(report.FORMAT, report.VERSION, server_flags), 0
    try:
        if args.report.exists():
            saved = report.load(args.report)
        elif not args.tiny and gpu_memory_bytes() is None:
            raise ChunkFlowError("Measuring needs a GPU. Without one, use --tiny.")
        else:
            args.report.with_suffix(".log").touch()  # A folder that cannot be written fails now.
            for sample in _samples(args, server_flags):
                saved.samples.append(sample)
                versioned.save(saved, args.report)
    except (ChunkFlowError, ServerError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        status = 2
    if saved.samples:
        print(report.render(saved))
    return status


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
