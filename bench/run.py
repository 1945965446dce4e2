"""Runs one of ChunkFlow's benchmarks. `python bench/run.py NAME --help` lists its options."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple


class Benchmark(NamedTuple):
    """A subcommand. Its module in `cases` has `add_arguments(parser)` and `run(args)`."""

    module: str
    summary: str
    takes_server_flags: bool = True


BENCHMARKS = {
    "headline": Benchmark("headline", "whole requests against stock offload, at equal memory"),
    "sweeps": Benchmark("sweeps.command", "step times over models, sizes and memory"),
    "requests": Benchmark("requests.command", "whole requests over models and sizes, against plan"),
    "auto": Benchmark("auto.command", "automatic residency against residencies set by hand"),
    "exchange": Benchmark("exchange", "time that v-first and v-major save, emulated on one GPU"),
    "exchange-quality": Benchmark("exchange_quality", "bytes that v-major saves, and its PSNR"),
    "exchange-report": Benchmark("exchange_report", "print what `exchange` saved", False),
    "lora-switch": Benchmark("lora_switch", "time and host memory of LoRA calls"),
    "ranks": Benchmark("ranks", "host memory and traffic on several ranks"),
    "small-card": Benchmark("small_card", "a full-size model on a 24 GB card"),
    "small-machine": Benchmark("small_machine", "whole requests under caps on GPU and host memory"),
    "small-steps": Benchmark("small_steps", "link-bound steps: plain, under cache-dit and in FP8"),
    "load": Benchmark("load", "throughput and latency against the number of clients"),
    "soak": Benchmark("soak", "many mixed requests: right outputs, and flat memory"),
    "packing": Benchmark("packing", "the speed and sizes of lossless packing", False),
    "predictions": Benchmark("predictions.command", "simulated against measured steps", False),
    "simulated-scaling": Benchmark("simulated_scaling", "simulated steps on 2 to 64 GPUs", False),
}
_PROGRAM = "python bench/run.py"


def _choose(argv: Sequence[str]) -> str:
    listing = "\n".join(f"  {name:19}{each.summary}" for name, each in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        _PROGRAM,
        usage="%(prog)s NAME [OPTIONS]",
        description=f"{__doc__}\n\nbenchmarks:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", metavar="NAME", choices=BENCHMARKS, help="one of the above")
    return parser.parse_args(argv[:1]).name


def main(argv: Sequence[str]) -> int:
    """The exit status is 1 if a benchmark's check fails, and 2 if it cannot run."""
    name = _choose(argv)
    # Not before now, since some load torch, which takes seconds.
    from sglang_chunkflow.errors import ChunkFlowError
    from sglang_chunkflow.tools.client import ServerError

    benchmark = BENCHMARKS[name]
    case = import_module(f"cases.{benchmark.module}")
    parser = argparse.ArgumentParser(
        f"{_PROGRAM} {name}",
        description=case.__doc__,
        epilog="Any other flag goes to every server." if benchmark.takes_server_flags else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    case.add_arguments(parser)
    if benchmark.takes_server_flags:
        args, server_flags = parser.parse_known_args(argv[1:])
        args.server_flags = server_flags
    else:
        args = parser.parse_args(argv[1:])
    try:
        return case.run(args)
    except (ChunkFlowError, ServerError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 128 + signal.SIGINT


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stops the servers, as Ctrl-C does.
    sys.exit(main(sys.argv[1:]))
