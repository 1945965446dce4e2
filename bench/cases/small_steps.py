"""Steps that wait for the link, with nothing resident: plain, under cache-dit, and in FP8.

Encoders and VAEs are small, so the gain is that of denoising. The bound is the longer of no
offload's step and the link's time for ChunkFlow's bytes.
The exit status is 1 if one of ChunkFlow's outputs differs from no offload's.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from harness.arms import NO_OFFLOAD_ARM, SIDE_BY_SIDE_FLAGS, Setup, Spec, turns
from harness.models import stock_arms, tiny_model
from harness.page import Row, table
from harness.pool import Pool
from sglang_chunkflow.stats import RankStats
from sglang_chunkflow.tools.ab import sampling, subject
from sglang_chunkflow.tools.ab.figures import Spread
from sglang_chunkflow.tools.ab.stock_settings import SMALLEST, StockSettings
from sglang_chunkflow.tools.ab.table import spread
from sglang_chunkflow.tools.client import Request, Shape
from sglang_chunkflow.tools.models.write import write_model
from sglang_chunkflow.tools.server import Server
from sglang_chunkflow.units import GIB

_COLUMNS = "Case", "Arm", "Denoising ms", "Step ms", "Bound ms", "Gain", "DiT GiB", "Output"
OURS = Spec("chunkflow", "ChunkFlow", ("--chunkflow", "--chunkflow-resident=0"))
_RAW = Spec("chunkflow", "ChunkFlow, not packed", (*OURS.flags, "--chunkflow-pack=off"))


@dataclass(frozen=True)
class Case:
    """A request, and the fields that turn cache-dit on."""

    request: Request
    fields: Mapping[str, object] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.request.shape}, {self.request.steps} steps" + ", cache-dit" * bool(
            self.fields
        )


@dataclass(frozen=True)
class Group:
    """The servers on one model. Stock's setting is its fastest within ChunkFlow's memory."""

    model: str
    blocks: int | None
    stock: StockSettings
    ours: Sequence[Spec]
    cases: Sequence[Case]
    flags: Sequence[str] = ()


_CLIP = Shape(832, 480, 17)
# Random weights never come within the usual threshold. With this one, 9 steps of 16 are skipped.
_CACHE_DIT = {"enable_cache_dit": True, "cache_dit_params": {"residual_diff_threshold": 100}}
GROUPS = {
    "wan-5b": Group(
        "wan-5b",
        None,
        StockSettings(1, 2, "permanent"),
        [OURS],
        [Case(Request(_CLIP, 10)), Case(Request(_CLIP, 16), _CACHE_DIT)],
    ),
    "fp8": Group(
        "flux-dev",
        18,
        SMALLEST,
        [OURS, _RAW],
        [Case(Request(Shape(side, side), 8)) for side in (768, 1408, 1792)],
        ["--quantization=fp8"],
    ),
}


def shrink(group: Group) -> Group:
    """On a tiny model, which a CPU can run."""
    model = tiny_model(group.model)
    request = Request(Shape(64, 64, 5 if model.is_video else None), 3)
    cases = [replace(group.cases[-1], request=request)]
    return replace(group, model=model.name, blocks=None, cases=cases)


def arms_of(name: str, group: Group) -> list[Spec]:
    specs = NO_OFFLOAD_ARM, *stock_arms([group.stock]), *group.ours
    return [replace(spec, only_for=name) for spec in specs]


def ask(case: Case, server: Server) -> RankStats:
    server.client.generate(case.request, **case.fields)
    return server.client.stats()[0]


def compile_kernels(group: Group, server: Server) -> None:
    for case in group.cases:
        server.client.generate(replace(case.request, steps=1))


def settle(case: Case, server: Server) -> None:
    sampling.warm_up(server.client, case.request)


def rows(title: str, case: Case, samples: Mapping[Spec, Sequence[RankStats]]) -> Iterator[Row]:
    """No offload comes first, and stock second."""
    totals = {spec: Spread.of(s.measured.denoise_ms for s in own) for spec, own in samples.items()}
    steps = {
        spec: Spread.of(ms for s in own for ms in s.measured.step_ms[1:])
        for spec, own in samples.items()
    }
    hashes = {spec: {s.measured.latents_sha256 for s in own} for spec, own in samples.items()}
    link = max(s.measured.link_bytes_per_s or 0 for own in samples.values() for s in own)
    resident, stock, *_ = samples
    for spec, (*_, last) in samples.items():
        row = dict.fromkeys(_COLUMNS, "") | {"Case": f"{title}, {case}", "Arm": spec.name}
        row["Denoising ms"] = spread(totals[spec], 0)
        row["DiT GiB"] = f"{last.weight_bytes / GIB:.2f}"
        row["Output"] = "same" if hashes[spec] == hashes[resident] else "differs"
        if not case.fields:  # A step cache's steps are unlike.
            row["Step ms"] = spread(steps[spec], 0)
        if spec.kind == "chunkflow":
            gain = totals[stock].median / totals[spec].median
            row["Gain"] = f"{gain:.2f}x"
            if link and not case.fields:
                link_ms = 1e3 * last.wire_bytes_per_step / link
                row["Bound ms"] = f"{max(link_ms, steps[resident].median):.0f}"
        yield row


def measure(name: str, group: Group, pool: Pool[Server], rounds: int) -> Iterator[Row]:
    specs = arms_of(name, group)
    for case in group.cases:
        samples: dict[Spec, list[RankStats]] = {spec: [] for spec in specs}
        for spec in (spec for spec in specs if spec.kind == "chunkflow"):
            pool.attempt(spec, partial(settle, case))
        for spec in turns(specs, rounds):
            samples[spec].append(pool.attempt(spec, partial(ask, case)))
        for spec in pool.failures.keys() & samples.keys():
            print(f"{name}, {spec.name}: {pool.failures[spec].message}", file=sys.stderr)
            del samples[spec]
        if list(samples)[:2] == specs[:2]:
            yield from rows(name, case, samples)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("groups", nargs="+", choices=GROUPS)
    add("--rounds", type=int, default=3)
    add("--tiny", action="store_true", help="tiny models: a check for any machine")


def run(args: argparse.Namespace) -> int:
    groups = {name: shrink(GROUPS[name]) if args.tiny else GROUPS[name] for name in args.groups}
    found: list[Row] = []
    with tempfile.TemporaryDirectory(prefix="chunkflow-bench-") as scratch, Pool[Server]() as pool:
        for name, group in groups.items():
            folder = Path(scratch, name)
            write_model(group.model, folder, blocks=group.blocks, small_encoders=True)
            flags = [*subject.at_path(str(folder)).flags, *SIDE_BY_SIDE_FLAGS, *group.flags]
            setup = Setup([*flags, "--attention-backend=torch_sdpa", *args.server_flags])
            for spec in arms_of(name, group):
                pool.launch(spec, setup.start)
        pool.wait_ready(lambda spec, server: compile_kernels(groups[spec.only_for], server))
        for name, group in groups.items():
            found += (new := list(measure(name, group, pool, args.rounds)))
            print(table(new), flush=True)
        is_wrong = any(row["Output"] != "same" for row in found if row["Gain"])
        return int(is_wrong or bool(pool.failures))
