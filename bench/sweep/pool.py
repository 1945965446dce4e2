"""A group's processes. They start side by side, stay up between cases, and are timed in turn."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self, TypeVar

from sglang_chunkflow.tools.ab.report import Failure
from sglang_chunkflow.tools.client import ServerError
from sweep import runners
from sweep.arms import Spec
from sweep.runners import Runner, Setup
from sweep.suite import EMULATED, Point

T = TypeVar("T")

_LOG_TAIL_BYTES = 60_000


def primers(group: Sequence[Point]) -> list[Point]:
    """One-step requests that get every kernel compiled while the servers can do so at once.

    They are the same for every server, as a compiled kernel's rounding can depend on the shapes
    that it saw first. They are narrower than any case, so that `auto` learns nothing from a crowd.
    """
    first = group[0]
    chosen = [(first, 64), (first, 128)]
    chosen += [(point, 64) for point in group if point.batch > 1][:1]
    if any(point.emulated for point in group):
        chosen += [(replace(first, transport=transport), 64) for transport in EMULATED]
    return [
        replace(point, steps=1, shape=replace(point.shape, width=point.shape.width - less))
        for point, less in chosen
    ]


def keep_log(log: Path, title: str, kept: Path) -> None:
    with kept.open("ab") as file:
        file.write(f"\n===== {title} =====\n".encode() + log.read_bytes()[-_LOG_TAIL_BYTES:])


@contextmanager
def time_limit(runner: Runner, seconds: int) -> Iterator[None]:
    """One arm that hangs must not take the rest of the run with it."""
    expired = threading.Event()

    def end() -> None:
        expired.set()
        with suppress(ProcessLookupError):
            os.killpg(runner.process.pid, signal.SIGKILL)

    timer = threading.Timer(seconds, end)
    timer.daemon = True
    timer.start()
    try:
        yield
    except ServerError as error:
        if expired.is_set():
            raise ServerError(
                f"no answer in {seconds} s; see its log, or raise --timeout"
            ) from error
        raise
    finally:
        timer.cancel()


class Pool:
    def __init__(self, setup: Setup, primers: Sequence[Point], kept_log: Path) -> None:
        self._setup, self._primers, self._kept_log = setup, primers, kept_log
        self._running: dict[Spec, Runner] = {}
        self._started = 0
        # An arm that has failed is not tried again in this run.
        self.failures: dict[Spec, Failure] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.keep_only(())

    def absent(self, specs: Iterable[Spec]) -> list[Spec]:
        known = self._running.keys() | self.failures.keys()
        return [spec for spec in dict.fromkeys(specs) if spec not in known]

    def start(self, specs: Iterable[Spec]) -> None:
        new = self.absent(specs)
        for spec in new:
            self._started += 1
            log = self._setup.scratch / f"{self._started}.log"
            self._running[spec] = runners.start(spec, self._setup, log)

        def prepare(runner: Runner) -> None:
            runner.wait_ready()
            for point in self._primers:
                if not (point.emulated and isinstance(runner, runners.DiffusersRunner)):
                    runner.sample(point)

        threads = ThreadPoolExecutor(len(new) or 1)
        try:
            list(threads.map(lambda spec: self.ask(spec, prepare), new))
        finally:
            threads.shutdown(wait=False)  # After Ctrl-C they end only when their servers do.

    def ask(self, spec: Spec, action: Callable[[Runner], T]) -> T | None:
        """`None` where the arm fails, now or earlier."""
        if spec in self.failures:
            return None
        runner = self._running[spec]
        try:
            with time_limit(runner, self._setup.timeout_s):
                return action(runner)
        except ServerError as error:
            # When a worker dies, the reply says no more than that; its log has the cause.
            in_log = ServerError(runner.log.read_bytes()[-5000:].decode(errors="replace"))
            self.failures[spec] = Failure(str(error), error.out_of_memory or in_log.out_of_memory)
            return None

    def keep_only(self, specs: Iterable[Spec]) -> None:
        spare = {spec: self._running.pop(spec) for spec in self._running.keys() - set(specs)}
        with ThreadPoolExecutor(len(spare) or 1) as threads:  # Unpinning takes seconds for each.
            list(threads.map(lambda runner: runner.stop(), spare.values()))
        for spec, runner in spare.items():
            title = (self._setup.model.name, spec.name, spec.tunes_for, " ".join(spec.flags))
            keep_log(runner.log, "; ".join(filter(None, title)), self._kept_log)
