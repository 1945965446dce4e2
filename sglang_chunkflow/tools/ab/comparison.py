"""Runs the arms of a comparison in turn, each on a server of its own."""

import os
import platform
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import chain
from pathlib import Path

from tqdm import tqdm

from sglang_chunkflow.environment import MEASURE
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.tools.ab import sampling, stock_settings
from sglang_chunkflow.tools.ab.figures import case_results
from sglang_chunkflow.tools.ab.report import Arm, Case, Failure, Report, save_report
from sglang_chunkflow.tools.ab.subject import Subject
from sglang_chunkflow.tools.client import Request, ServerError, Shape
from sglang_chunkflow.tools.server import Server

OFF = "--chunkflow=off"  # A config file may turn it on.
RESIDENT_FLAGS = (OFF, "--dit-layerwise-offload=false", "--dit-cpu-offload=false")
_PIPELINE_OFF = {"SGLANG_DIFFUSION_ULYSSES_PIPELINE_GROUPS": "0"}
# torch.compile picks reduction kernels and pads GEMMs by timing, so two processes may round apart.
# torch turns the first switch off again after a process's first graph. The others last.
REPEATABLE = {
    "TORCHINDUCTOR_DETERMINISTIC": "1",
    "TORCHINDUCTOR_FORCE_FILTER_REDUCTION_CONFIGS": "1",
    "TORCHINDUCTOR_DYNAMIC_SCALE_RBLOCK": "0",
    "TORCHINDUCTOR_SHAPE_PADDING": "0",
}


@dataclass(frozen=True)
class Trial:
    """What one comparison runs: a model, the servers' flags, and the requests to time."""

    subject: Subject
    # For every arm.
    server_flags: Sequence[str]
    # For the ChunkFlow arm alone.
    chunkflow_flags: Sequence[str]
    requests: Sequence[Request]
    repeats: int
    # Stands in for each request's shape if the model turns out to make images.
    image_shape: Shape | None = None


def new_report(subject: Subject, method: str) -> Report:
    packages = {name: version(name) for name in ("sglang-chunkflow", "sglang", "torch")}
    return Report(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        model=subject.name,
        random_weights=subject.random_weights,
        method=method,
        packages={**packages, "python": platform.python_version()},
    )


def compare(trial: Trial, path: Path) -> Report:
    """The report is saved to `path` after each arm, and the servers' logs in a folder beside it."""
    report = new_report(trial.subject, "measured")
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
    resident = list(RESIDENT_FLAGS)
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
        latest = (sample for case in ours.cases for sample in case.samples[-1:])
        memories = {max(map(stock_settings.allowance, sample.ranks)) for sample in latest}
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
            arm = Arm("stock", name, [OFF, *settings.flags], {MEASURE: "stock", **environment})
            yield arm
            if arm.cases and not any(case.failure for case in arm.cases):
                served.add(settings)


def _run(arm: Arm, trial: Trial, log: Path) -> None:
    # The prompt repeats, and a cached encoding would leave the text encoder out of the figures.
    flags = [*trial.subject.flags, "--disable-conditioning-cache", *trial.server_flags, *arm.flags]
    environment = {**REPEATABLE, **os.environ, **arm.environment}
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
    try:
        case.unsettled = not sampling.warm_up(
            server.client, request, lambda: progress.set_postfix_str(f"{request.shape}, tuning")
        )
        progress.set_postfix_str(str(request.shape), refresh=False)
        progress.update()
        for _ in range(repeats):
            case.samples.append(sampling.take_sample(server, request))
            progress.update()
    except ServerError as error:
        case.failure = Failure(str(error), error.out_of_memory)
    return case
