"""Throughput and latency of FLUX against the number of clients, whose requests are all unlike.

Each client sends its next request as soon as it has an answer. Every request has a new prompt.
The exit status is 1 if one of ChunkFlow's outputs differs from no offload's.
"""

import argparse
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from harness.arms import ALL_RESIDENT_ARM, NO_OFFLOAD_ARM, Setup, Spec, stock_pipeline_arm, turns
from harness.page import Row, table
from harness.pool import Pool
from sglang_chunkflow.tools.ab import subject
from sglang_chunkflow.tools.ab.figures import percentile_95
from sglang_chunkflow.tools.ab.sampling import send_together
from sglang_chunkflow.tools.client import Request, Shape
from sglang_chunkflow.tools.models.write import write_model
from sglang_chunkflow.tools.server import Server

SHAPES = Shape(768, 768), Shape(832, 704), Shape(704, 768), Shape(896, 640)
_COLUMNS = "Clients", "Arm", "Images a second", "Median s", "p95 s", "Output"


@dataclass
class Result:
    """What one arm did under one number of clients, over all rounds."""

    rates: list[float] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)


def arms(args: argparse.Namespace) -> list[Spec]:
    cap = "--chunkflow-resident=0"
    if args.gpu_gib:
        cap = f"--chunkflow-gpu-memory={args.gpu_gib}GiB"
    together = f"--chunkflow-concurrency={args.concurrency}"
    ours = [
        Spec("chunkflow", "ChunkFlow, in turn", ("--chunkflow", cap, "--chunkflow-concurrency=1")),
        Spec("chunkflow", f"ChunkFlow, {args.concurrency}", ("--chunkflow", cap, together)),
    ]
    if args.tiny:
        return [NO_OFFLOAD_ARM, ours[-1]]
    stock = stock_pipeline_arm(args.stock_resident, "--batching-max-size=4")
    return [ALL_RESIDENT_ARM, stock, *ours]


def requests_of(args: argparse.Namespace, clients: int, take: int) -> list[Request]:
    shapes = [Shape(s.width // 128 * 16, 64) for s in SHAPES] if args.tiny else SHAPES
    return [
        Request(shapes[n % len(shapes)], args.steps, n, f"A harbour, take {take}, {clients}, {n}")
        for n in range(args.requests * clients)
    ]


def send(args: argparse.Namespace, clients: int, result: Result, server: Server) -> None:
    load = send_together(server.client, requests_of(args, clients, len(result.rates)), clients)
    result.rates.append(len(load.request_s) / load.seconds)
    result.latencies += load.request_s
    result.outputs += load.output_sha256


def compile_kernels(args: argparse.Namespace, server: Server) -> None:
    """In one step, from which `auto` learns no speeds."""
    for request in requests_of(args, len(SHAPES), -1)[: len(SHAPES)]:
        server.client.generate(replace(request, steps=1))


def row_of(clients: int, spec: Spec, result: Result, reference: Result) -> Row:
    rates, latencies = result.rates, result.latencies
    p95 = percentile_95(latencies)
    rate = f"{statistics.median(rates):.2f} ({min(rates):.2f}-{max(rates):.2f})"
    output = "same" if result.outputs == reference.outputs else "differs"
    cells = str(clients), spec.name, rate, f"{statistics.median(latencies):.2f}", f"{p95:.2f}"
    return dict(zip(_COLUMNS, (*cells, output), strict=True))


def measure(args: argparse.Namespace, specs: Sequence[Spec], pool: Pool[Server]) -> list[Row]:
    rows: list[Row] = []
    for clients in args.clients:
        results = {spec: Result() for spec in specs}
        for spec in specs[-2 if args.gpu_gib else -1 :]:  # The others have nothing to tune.
            untimed = Result(rates=[0.0] * args.rounds)  # For prompts of their own.
            for _ in range(args.warm_up):
                pool.ask(spec, partial(send, args, clients, untimed))
        for spec in turns(specs, args.rounds):
            pool.ask(spec, partial(send, args, clients, results[spec]))
        rows += (new := [row_of(clients, s, results[s], results[specs[0]]) for s in specs])
        print(table(new), flush=True)
    return rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--clients", type=int, nargs="+", default=[1, 4, 8])
    add("--requests", type=int, default=4, help="of each client in a round")
    add("--rounds", type=int, default=2)
    add("--warm-up", type=int, default=1, help="untimed rounds, in which `auto` settles")
    add("--steps", type=int, default=8)
    add("--concurrency", default="auto")
    add("--gpu-gib", type=float, help="ChunkFlow's cap (default: nothing resident)")
    add("--stock-resident", type=float, default=0, help="the share that fits that cap")
    add("--model", type=Path, help="a folder that keeps the model (default: a temporary one)")
    add("--tiny", action="store_true", help="a tiny model: a check for any machine")


def run(args: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory(prefix="chunkflow-bench-") as scratch, Pool[Server]() as pool:
        write_model("flux-tiny" if args.tiny else "flux-dev", folder := args.model or Path(scratch))
        flags = [*subject.at_path(str(folder)).flags, "--attention-backend=torch_sdpa"]
        for spec in (specs := arms(args)):
            pool.launch(spec, Setup([*flags, "--sleep-on-idle", *args.server_flags]).start)
        pool.wait_ready(lambda _, server: compile_kernels(args, server))
        rows = measure(args, specs, pool)
    return int(any(row["Output"] != "same" for row in rows if row["Arm"].startswith("ChunkFlow")))
