"""Measures one case."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

from cases.sweeps.arms import DIFFUSERS, is_diffusers, is_tuned
from cases.sweeps.diffusers_runner import DiffusersRunner
from cases.sweeps.store import Record, Start
from harness.arms import Spec, turns
from harness.plugin import PluginServer, plugin_setup
from harness.points import Point
from harness.pool import Pool
from sglang_chunkflow.tools.ab import subject
from sglang_chunkflow.tools.ab.comparison import new_report
from sglang_chunkflow.tools.ab.report import Case

Runner = PluginServer | DiffusersRunner

_WATCH_EVERY_S = 0.05


@dataclass(frozen=True)
class GroupModel:
    """A group's model on disk, and how its arms are started."""

    folder: Path
    family: str
    scratch: Path
    server_flags: Sequence[str]

    def start(self, spec: Spec, log: Path, *, alone: bool = False) -> Runner:
        setup = plugin_setup(self.folder, self.scratch, self.server_flags, alone=alone)
        if not is_diffusers(spec):
            return setup.start(spec, log)
        offload = spec.name == DIFFUSERS
        return DiffusersRunner(self.folder, self.family, offload, log, setup.environment(spec))

    def new_record(self, point: Point) -> Record:
        method = "emulated" if point.emulated else "measured"
        report = new_report(subject.at_path(str(self.folder)), method)
        report.packages["diffusers"] = version("diffusers")
        return Record(point, report, list(self.server_flags))


def prime(primers: Sequence[Point], spec: Spec, runner: Runner) -> None:
    for point in primers:
        if not (point.emulated and is_diffusers(spec)):
            runner.sample(point)


def time_steps(
    point: Point, specs: Sequence[Spec], pool: Pool[Runner], model: GroupModel, rounds: int
) -> Record:
    # The others need no warm-up: whatever a new shape costs, it costs in the untimed first step.
    tuned = filter(is_tuned, specs)
    unsettled = {spec for spec in tuned if not pool.attempt(spec, lambda run: run.warm_up(point))}
    cases = {spec: Case(point.request, unsettled=spec in unsettled) for spec in specs}
    for spec in turns(list(cases), rounds):
        if sample := pool.attempt(spec, lambda runner: runner.sample(point)):
            cases[spec].samples.append(sample)
    record = model.new_record(point)
    for spec, case in cases.items():
        arm = spec.new_arm()
        arm.failure, arm.cases = pool.failures.get(spec), [case]
        (record.diffusers if is_diffusers(spec) else record.report.arms).append(arm)
    return record


def time_starts(
    point: Point, specs: Sequence[Spec], pool: Pool[Runner], model: GroupModel, rounds: int
) -> Record:
    record = model.new_record(point)
    for spec in turns(specs, rounds):
        if spec not in pool.failures and (start := _time_start(spec, pool, model)):
            record.starts.append(start)
        pool.keep_only(())
    for spec in specs:
        record.report.arms.append(arm := spec.new_arm())
        arm.failure = pool.failures.get(spec)
    return record


def _time_start(spec: Spec, pool: Pool[Runner], model: GroupModel) -> Start | None:
    started = time.perf_counter()
    pool.launch(spec, partial(model.start, alone=True))
    with _watching_memory(pool[spec]) as readings:
        pool.wait_ready()
    seconds = time.perf_counter() - started

    def describe(server: PluginServer) -> Start:
        held = server.host_bytes(quick=True)
        return Start(spec.name, seconds, max([held, *readings]), held, server.stats())

    return pool.attempt(spec, describe)


@contextmanager
def _watching_memory(server: PluginServer) -> Iterator[list[int]]:
    done, readings = threading.Event(), []

    def watch() -> None:
        while not done.wait(_WATCH_EVERY_S):
            readings.append(server.host_bytes(quick=True))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield readings
    finally:
        done.set()
