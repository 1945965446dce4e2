"""Whole requests under limits on GPU and host memory, beside no offload and stock offload.

A GPU limit is on torch's allocator, and a RAM limit is a cgroup, which counts the page cache. The
checkpoint and the cache are dropped from the page cache before servers start. Every request has a
new prompt.
"""

import argparse
import hashlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from harness.arms import (
    ALL_RESIDENT_ARM,
    GPU_CAP,
    NO_OFFLOAD_ARM,
    Setup,
    Spec,
    stock_pipeline_arm,
    turns,
)
from harness.disk import disk_bytes_per_s
from harness.models import PAIR_ID, link_pair, tiny_model
from harness.page import Row, table
from harness.pool import Pool
from harness.ram_limit import limited_cgroup
from harness.watched import WatchedServer
from sglang_chunkflow.tools.ab import subject
from sglang_chunkflow.tools.client import Request, ServerError, Shape
from sglang_chunkflow.tools.models.write import write_model
from sglang_chunkflow.units import GIB

_COLUMNS = "Case", "Arm", "Request s", "Output", "Denoising s", "Waiting, unpacking s", "GPU GiB"
_COLUMNS += "RAM GiB", "Read GiB", "Sliced", "First request s", "Loading s", "Loading RAM GiB"
_NO_GUIDANCE = {"guidance_scale": 1.0, "guidance_scale_2": 1.0}
# For a settled server to free its residents' host copies, which would disturb the other arms.
_IDLE_S = 6
# What a machine's RAM holds beside weights: the server, and the reserve that ChunkFlow leaves.
_BESIDE_WEIGHTS_GIB = 7


@dataclass(frozen=True)
class Arm:
    """One server, and the sizes that it is asked for if not all."""

    spec: Spec
    gpu_gib: float | None = None
    ram_gib: float | None = None
    only: Sequence[Shape] = ()


@dataclass(frozen=True)
class Group:
    """The arms on one model. Outputs are compared with the first arm's."""

    model: str
    requests: Sequence[Request]
    arms: Sequence[Arm]
    rounds: int = 1
    # Untimed requests, in which `auto` finds its plan.
    settling: int = 0
    blocks: int | None = None
    fp32: bool = False
    # Wan2.2's two experts, from one set of files.
    is_pair: bool = False
    fields: dict[str, float] = field(default_factory=_NO_GUIDANCE.copy)


def ours(gpu_gib: float, ram_gib: float | None = None, *only: Shape) -> Arm:
    name = f"ChunkFlow, {gpu_gib} GiB" + (f" and {ram_gib} GiB of RAM" if ram_gib else "")
    flags = "--chunkflow", f"--chunkflow-gpu-memory={gpu_gib}GiB"
    return Arm(Spec("chunkflow", name, flags), ram_gib=ram_gib, only=only)


def capped(name: str, gpu_gib: float, host_gib: float) -> Arm:
    flags = *ours(gpu_gib).spec.flags, f"--chunkflow-host-memory={host_gib}GiB"
    return Arm(Spec("chunkflow", f"ChunkFlow, {host_gib} GiB of weights in RAM, {name}", flags))


def stock(gpu_gib: float, resident: float = 0) -> Arm:
    spec = stock_pipeline_arm(resident)
    return Arm(replace(spec, name=f"{spec.name}, {gpu_gib} GiB"), gpu_gib)


_RESIDENT = Arm(ALL_RESIDENT_ARM)
_480P, _720P, _IMAGE = Shape(832, 480, 81), Shape(1280, 720, 81), Shape(1024, 1024)
GROUPS = {
    "wan-14b": Group(
        "wan-14b",
        [Request(_480P, 4), Request(_720P, 4)],
        [_RESIDENT, ours(5, None, _480P), ours(8, 16, _480P), ours(8, None, _720P)],
    ),
    "wan-14b-disk": Group(
        "wan-14b", [Request(_480P, 4)], [_RESIDENT, capped("in 8 GiB", 8, 13)], rounds=3
    ),
    # Two blocks need the activations and buffers of all.
    "wan-14b-stock": Group(
        "wan-14b", [Request(_480P, 1), Request(_720P, 1)], [stock(24)], blocks=2
    ),
    "wan-a14b": Group(
        "wan-14b",
        [Request(_480P, 8), Request(Shape(832, 480, 17), 4)],
        [ours(24), ours(24, 28)],
        is_pair=True,
    ),
    "flux": Group(
        "flux-dev",
        [Request(_IMAGE, 4), Request(Shape(768, 768), 4)],
        [_RESIDENT, stock(16, 0.55), stock(16, 0.6), ours(16)],
        rounds=5,
        settling=12,
        fields={},
    ),
    # The last server finds the cache that the one before it wrote, as they start in turn.
    "fp32": Group(
        "wan-5b",
        [Request(Shape(832, 480, 17), 4)],
        [stock(24), capped("no cache", 24, 6), capped("warm cache", 24, 6)],
        fp32=True,
    ),
}


@dataclass
class Result:
    """What one arm did with one request."""

    seconds: list[float] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    figures: Row = field(default_factory=dict)


class Timer:
    """Times a group's requests, one at a time."""

    def __init__(self, group: Group, pool: Pool[WatchedServer]) -> None:
        self._group, self._pool = group, pool

    def rows(self, request: Request) -> list[Row]:
        group, pool = self._group, self._pool
        arms = [arm.spec for arm in group.arms if not arm.only or request.shape in arm.only]
        results = {spec: Result() for spec in arms}
        # A size's first request compiles, and finds out what fits. A second step keeps residents.
        first = replace(request, steps=1 + group.is_pair)
        for spec in arms:
            began = time.perf_counter()
            pool.attempt(spec, lambda server: server.client.generate(first, **group.fields))
            results[spec].figures["First request s"] = f"{time.perf_counter() - began:.1f}"
        for spec in (spec for spec in arms if spec.kind == "chunkflow" and group.settling):
            untimed = Result(seconds=[0.0] * group.rounds)  # For prompts of their own.
            for _ in range(group.settling):
                pool.attempt(spec, partial(self._time, request, untimed))
            time.sleep(_IDLE_S)
        for spec in turns(arms, group.rounds):
            pool.attempt(spec, partial(self._time, request, results[spec]))
        return [self._row(request, spec, results[spec], results[arms[0]]) for spec in arms]

    def _time(self, request: Request, result: Result, server: WatchedServer) -> None:
        request = replace(request, prompt=f"A harbour, take {len(result.seconds)}, {request.shape}")
        read_before, began = server.read_bytes(), time.perf_counter()
        file = server.client.generate(request, **self._group.fields)
        result.seconds.append(time.perf_counter() - began)
        result.figures["Read GiB"] = f"{(server.read_bytes() - read_before) / GIB:.1f}"
        stats = server.client.stats()[0]
        if stats.measured is None or not stats.measured.latents_finite:
            raise ServerError("its latents are not finite")
        result.outputs.append(f"{stats.measured.latents_sha256}{hashlib.sha256(file).hexdigest()}")
        if parts := stats.last_request:
            waits = f"{parts.wait_ms / 1e3:.3f}, {parts.unpack_ms / 1e3:.3f}"
            result.figures["Waiting, unpacking s"] = waits
        result.figures |= {
            "Denoising s": f"{stats.measured.denoise_ms / 1e3:.2f}",
            "GPU GiB": f"{stats.measured.request_peak_bytes / GIB:.1f}",
            "Sliced": "yes" if stats.sliced else "",
        }

    def _row(self, request: Request, spec: Spec, result: Result, reference: Result) -> Row:
        row, name = dict.fromkeys(_COLUMNS, ""), self._group.model + " twice" * self._group.is_pair
        row["Case"] = f"{name}, {request.shape}, {request.steps} steps"
        row["Arm"], seconds = spec.name, result.seconds
        if failure := self._pool.failures.get(spec):
            print(f"{spec.name}: {failure.message}", file=sys.stderr)
            return row | {"Request s": "out of memory" if failure.out_of_memory else "failed"}
        server = self._pool[spec]
        row["Request s"] = f"{statistics.median(seconds):.2f}"
        row["Request s"] += f" ({min(seconds):.2f}-{max(seconds):.2f})" if seconds[1:] else ""
        row["Output"] = "same" if result.outputs == reference.outputs else "differs"
        row["RAM GiB"] = f"{server.host_bytes() / GIB:.1f}"
        row["Loading s"] = f"{server.loading_s:.1f}"
        row["Loading RAM GiB"] = f"{server.loading_peak_bytes / GIB:.1f}"
        return row | result.figures


def drop_from_page_cache(paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def shrink(group: Group) -> Group:
    """On a tiny model, which a CPU can run."""
    model = tiny_model(group.model)
    requests = [Request(Shape(64, 64, 5 if model.is_video else None), 2)]
    arms = [Arm(NO_OFFLOAD_ARM), replace(capped("no cache", 8, 1 / 32), ram_gib=12)]
    return replace(group, model=model.name, requests=requests, arms=arms, rounds=1, settling=0)


def model_flags(group: Group, folder: Path, scratch: Path) -> Sequence[str]:
    write_model(group.model, folder, blocks=group.blocks, fp32=group.fp32)
    if not group.is_pair:
        return subject.at_path(str(folder)).flags
    (scratch / "pair").mkdir()
    return "--model-path", str(link_pair(folder, scratch / "pair")), "--model-id", PAIR_ID


def measure(group: Group, args: argparse.Namespace, scratch: Path) -> list[Row]:
    name = f"{group.model}-{group.blocks or 'whole'}" + "-fp32" * group.fp32
    folder, cache = (args.models or scratch) / name, scratch / "cache"
    common = [*model_flags(group, folder, scratch), "--attention-backend=torch_sdpa"]
    common += ["--sleep-on-idle", *args.server_flags]
    rows: list[Row] = []
    with ExitStack() as limits, Pool[WatchedServer]() as pool:

        def launch(arm: Arm) -> None:
            flags, members = common.copy(), None
            if arm.spec.kind == "chunkflow":
                flags.append(f"--chunkflow-cache-dir={cache}")
            if arm.ram_gib and args.no_cgroup:
                flags.append(f"--chunkflow-host-memory={arm.ram_gib - _BESIDE_WEIGHTS_GIB}GiB")
            elif arm.ram_gib:
                members = limits.enter_context(limited_cgroup(int(arm.ram_gib * GIB)))
            card = {GPU_CAP: str(arm.gpu_gib)} if arm.gpu_gib else {}
            log = (
                args.logs or scratch
            ) / f"{name}{'-pair' * group.is_pair}-{group.arms.index(arm)}.log"
            pool.launch(arm.spec, Setup(flags, overrides=card, server=WatchedServer).start, log)
            if members:  # It starts its worker only after seconds of imports.
                members.write_text(str(pool[arm.spec].process.pid))

        # Servers that load side by side would share the page cache.
        for together in [[arm] for arm in group.arms] if group.fp32 else [group.arms]:
            drop_from_page_cache([*folder.glob("*/*.safetensors"), *cache.glob("*/*.block")])
            for arm in together:
                launch(arm)
            pool.wait_ready()
            for spec in (arm.spec for arm in together if arm.spec not in pool.failures):
                seconds, peak = pool[spec].loading_s, pool[spec].loading_peak_bytes / GIB
                print(f"{spec.name} loaded in {seconds:.1f} s and {peak:.1f} GiB.", flush=True)
        if speed := disk_bytes_per_s(cache):
            print(f"The disk reads {speed / 1e9:.2f} GB/s.", flush=True)
        for request in group.requests:
            rows += (new := Timer(group, pool).rows(request))
            print(table(new), flush=True)
    return rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("groups", nargs="+", choices=GROUPS)
    add("--blocks", type=int, help="fewer than the model's, which needs as much GPU memory")
    add("--models", type=Path, help="a folder that keeps the models (default: a temporary one)")
    add("--logs", type=Path, help="a folder for the servers' logs")
    add("--no-cgroup", action="store_true", help="limit only the weights in RAM, by their flag")
    add("--tiny", action="store_true", help="tiny models: a check for any machine")


def run(args: argparse.Namespace) -> int:
    rows: list[Row] = []
    for group in map(GROUPS.__getitem__, args.groups):
        group = replace(group, blocks=args.blocks or group.blocks)
        with tempfile.TemporaryDirectory(prefix="chunkflow-bench-") as scratch:
            rows += measure(shrink(group) if args.tiny else group, args, Path(scratch))
    is_right = (row.get("Output") == "same" for row in rows if row["Arm"].startswith("ChunkFlow"))
    return 0 if all(is_right) else 1
