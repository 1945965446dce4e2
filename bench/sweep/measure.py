"""Measures one case."""

import threading
import time
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

from sglang_chunkflow.tools.ab import subject
from sglang_chunkflow.tools.ab.comparison import new_report
from sglang_chunkflow.tools.ab.report import Case, Failure
from sglang_chunkflow.tools.client import ServerError
from sweep.arms import Spec
from sweep.pool import Pool, keep_log, time_limit
from sweep.runners import ServerRunner, Setup
from sweep.store import Record, Start
from sweep.suite import Point

_WATCH_EVERY_S = 0.05


def _new_record(point: Point, setup: Setup) -> Record:
    model = subject.at_path(str(setup.model))
    report = new_report(model, "emulated" if point.emulated else "measured")
    report.packages["diffusers"] = version("diffusers")
    return Record(point, report, list(setup.server_flags))


def _turns(specs: Sequence[Spec], rounds: int) -> Iterator[Spec]:
    """There and back, so that a drift in the link's speed falls on every arm alike."""
    for number in range(rounds):
        yield from reversed(specs) if number % 2 else specs


def time_steps(
    point: Point, specs: Sequence[Spec], pool: Pool, setup: Setup, rounds: int
) -> Record:
    # The others need no warm-up: whatever a new shape costs, it costs in the untimed first step.
    tuned = [spec for spec in specs if spec.tunes_for]
    unsettled = {spec for spec in tuned if not pool.ask(spec, lambda run: run.warm_up(point))}
    cases = {spec: Case(point.request, unsettled=spec in unsettled) for spec in specs}
    for spec in _turns(list(cases), rounds):
        if sample := pool.ask(spec, lambda runner: runner.sample(point)):
            cases[spec].samples.append(sample)
    record = _new_record(point, setup)
    for spec, case in cases.items():
        arm = spec.new_arm()
        arm.failure, arm.cases = pool.failures.get(spec), [case]
        (record.diffusers if spec.is_diffusers else record.report.arms).append(arm)
    return record


def time_starts(
    point: Point, specs: Sequence[Spec], setup: Setup, rounds: int, kept_log: Path
) -> Record:
    record, arms = _new_record(point, setup), {spec: spec.new_arm() for spec in specs}
    record.report.arms = list(arms.values())
    for spec in _turns(specs, rounds):
        started = time.perf_counter()
        runner = ServerRunner(spec, setup, setup.scratch / "start.log", alone=True)
        try:
            with time_limit(runner, setup.timeout_s):
                record.starts.append(_watch_start(spec.name, runner, started))
        except ServerError as error:
            arms[spec].failure = Failure(str(error), error.out_of_memory)
        finally:
            runner.stop()
            keep_log(runner.log, f"{point.name}; {spec.name}", kept_log)
    return record


def _watch_start(name: str, runner: ServerRunner, started: float) -> Start:
    ready, readings = threading.Event(), []

    def watch() -> None:
        while not ready.wait(_WATCH_EVERY_S):
            readings.append(runner.server.host_bytes(quick=True))

    threading.Thread(target=watch, daemon=True).start()
    try:
        runner.wait_ready()
    finally:
        ready.set()
    seconds, held = time.perf_counter() - started, runner.server.host_bytes(quick=True)
    return Start(name, seconds, max([held, *readings]), held, runner.stats())
