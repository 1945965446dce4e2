"""Runs the arms of a comparison in turn, each on a server of its own."""

import hashlib
import os
import platform
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import chain
from pathlib import Path

from tqdm import tqdm

from sglang_chunkflow.environment import MEASURE
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.lab import stock_settings
from sglang_chunkflow.lab.client import Request, ServerError, Shape
from sglang_chunkflow.lab.figures import case_results
from sglang_chunkflow.lab.report import Arm, Case, Failure, Report, Sample, save_report
from sglang_chunkflow.lab.server import Server
from sglang_chunkflow.lab.subject import Subject
from sglang_chunkflow.stats import RankStats

_WARM_UP_STEPS = 2
_OFF = "--chunkflow=off"  # A config file may turn it on.
_PIPELINE_OFF = {"SGLANG_DIFFUSION_ULYSSES_PIPELINE_GROUPS": "0"}
# Left to itself, torch.compile picks reduction kernels by timing, so two processes may round apart.
_REPEATABLE = {"TORCHINDUCTOR_DETERMINISTIC": "1"}


@dataclass(frozen=True)
class Trial:
    subject: Subject
    # For every arm.
    server_flags: Sequence[str]
    # For the ChunkFlow arm alone.
    chunkflow_flags: Sequence[str]
    requests: Sequence[Request]
    repeats: int
    # Stands in for each request's shape if the model turns out to make images.
    image_shape: Shape | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    method: str = "measured"


def compare(trial: Trial, path: Path) -> Report:
    """The report is saved to `path` after each arm, and the servers' logs in a folder beside it."""
    packages = {name: version(name) for name in ("sglang-chunkflow", "sglang", "torch")}
    report = Report(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        model=trial.subject.name,
        random_weights=trial.subject.random_weights,
        method=trial.method,
        packages={**packages, "python": platform.python_version()},
    )
    logs = path.with_name(f"{path.stem}-logs")
    logs.mkdir(parents=True, exist_ok=True)
    for number, arm in enumerate(_arms(trial, report), start=1):
        log = logs / f"{number}-{arm.kind}.log"
        try:
            _run(arm, trial, log)
        finally:
            report.arms.append(arm)
            if report.arms[0].cases:  # An interrupt keeps every case that has finished.
                save_report(report, path)
        if number == 1 and arm.failure and not arm.failure.out_of_memory:
            raise ChunkFlowError(f"The server did not start: {arm.failure.message}\nLog: {log}")
    save_report(report, path)
    return report


def _arms(trial: Trial, report: Report) -> Iterator[Arm]:
    """ChunkFlow goes first: the memory that it takes decides what stock offload may use."""
    ours = Arm("chunkflow", "ChunkFlow", ["--chunkflow=on", *trial.chunkflow_flags], {MEASURE: "1"})
    yield ours
    resident = [_OFF, "--dit-layerwise-offload=false", "--dit-cpu-offload=false"]
    reference = Arm("resident", "no offload", resident, {MEASURE: "1"})
    yield reference
    if any(rank.block_lists for rank in reference.ranks):
        reference.failure = Failure("a flag or the config file offloads the DiT", False)
    yield from _stock_arms(ours)
    if any(r.ours and r.matches(r.ours) is False for r in case_results(report)):
        # The control: does a second process without offload repeat the first?
        yield Arm("resident", "no offload, again", resident, {MEASURE: "1"})


def _stock_arms(ours: Arm) -> Iterator[Arm]:
    found = [stock_settings.SMALLEST]
    variants: dict[str, dict[str, str]] = {"": {}}
    if ranks := ours.ranks:
        # Under `auto` the memory differs with the request, and stock is sized for each.
        memories = {max(map(_block_bytes, s.ranks)) for c in ours.cases for s in c.samples[-1:]}
        sized = (stock_settings.candidates(ranks[0].block_lists, m) for m in sorted(memories))
        found = list(dict.fromkeys(chain.from_iterable(sized)))
        if ranks[0].device == "CPU":
            found = found[:1]  # There is no fastest where timings mean nothing.
        elif any(rank.rank for rank in ranks):
            variants[", no pipeline"] = _PIPELINE_OFF
    served = set()
    for settings in found:
        # Residents that outlive a request are never slower, where there is room for them.
        if replace(settings, lifetime="permanent") in served:
            continue
        for suffix, environment in variants.items():
            name = f"stock ({settings}{suffix})"
            arm = Arm("stock", name, [_OFF, *settings.flags], {MEASURE: "stock", **environment})
            yield arm
            if arm.cases and not any(case.failure for case in arm.cases):
                served.add(settings)


def _block_bytes(rank: RankStats) -> int:
    """ChunkFlow's device memory for blocks, with the few parameters that it never hosts."""
    unhosted = max(0, sum(entry.nbytes for entry in rank.block_lists) - rank.host_bytes)
    return rank.resident_bytes + rank.buffer_bytes + unhosted


def _run(arm: Arm, trial: Trial, log: Path) -> None:
    # The prompt repeats, and a cached encoding would leave the text encoder out of the figures.
    flags = [*trial.subject.flags, "--disable-conditioning-cache", *trial.server_flags, *arm.flags]
    environment = {**_REPEATABLE, **os.environ, **trial.environment, **arm.environment}
    progress = tqdm(
        desc=arm.name,
        total=len(trial.requests) * (trial.repeats + 1),
        bar_format="{desc}: {n}/{total} requests, {elapsed}{postfix}",
        postfix="starting the server",
    )
    started = time.perf_counter()
    with progress, Server(flags, log, environment) as server:
        try:
            server.wait_ready(tick=progress.refresh if progress.fp.isatty() else lambda: None)
        except ServerError as error:
            arm.failure = Failure(str(error), error.out_of_memory)
            progress.set_postfix_str("did not start")
            return
        arm.startup_s = time.perf_counter() - started
        for request in trial.requests:
            if trial.image_shape and server.client.makes_images:
                request = replace(request, shape=trial.image_shape)
            progress.set_postfix_str(str(request.shape))
            arm.cases.append(_run_case(server, request, trial.repeats, progress))


def _run_case(server: Server, request: Request, repeats: int, progress: tqdm) -> Case:
    case = Case(request)
    logged = server.log.stat().st_size
    try:
        server.client.generate(replace(request, steps=_WARM_UP_STEPS))
        progress.update()
        for _ in range(repeats):
            started = time.perf_counter()
            output = server.client.generate(request)
            seconds = time.perf_counter() - started
            digest = hashlib.sha256(output).hexdigest()
            case.samples.append(Sample(seconds, digest, server.host_bytes(), server.client.stats()))
            progress.update()
    except ServerError as error:
        # When a worker dies, the reply says no more than that; its log has the cause.
        in_log = ServerError(server.log.read_bytes()[logged:].decode(errors="replace"))
        case.failure = Failure(str(error), error.out_of_memory or in_log.out_of_memory)
    return case
