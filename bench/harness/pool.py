"""The arms' processes. They start side by side, stay up between requests, and stop together."""

import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic, Protocol, Self, TypeVar

from harness.arms import Spec
from sglang_chunkflow.tools.ab.report import Failure
from sglang_chunkflow.tools.client import ServerError

_LOG_TAIL_BYTES, _LAST_WORDS_BYTES = 60_000, 5000


class Process(Protocol):
    """What serves an arm, usually a `Server`. It starts when made, and raises `ServerError`."""

    log: Path
    process: subprocess.Popen[bytes]

    def wait_ready(self) -> None: ...

    def stop(self) -> None: ...


P = TypeVar("P", bound=Process)
T = TypeVar("T")


class Pool(Generic[P]):
    """The running arms, by spec. An arm that has failed is not tried again."""

    def __init__(self, kept_log: Path | None = None, timeout_s: int | None = None) -> None:
        """`kept_log` gets the end of each process's log. `timeout_s` limits each action."""
        if kept_log:
            kept_log.touch()  # A folder that cannot be written should fail now.
        self._kept_log, self._timeout_s = kept_log, timeout_s
        self._logs = tempfile.TemporaryDirectory(prefix="chunkflow-logs-")
        self._running: dict[Spec, P] = {}
        self._starting: list[Spec] = []
        self._launched = 0
        self.failures: dict[Spec, Failure] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._logs:
            self.keep_only(())

    def __getitem__(self, spec: Spec) -> P:
        self._raise_failure(spec)
        return self._running[spec]

    def _raise_failure(self, spec: Spec) -> None:
        if failure := self.failures.get(spec):
            raise ServerError(f"The arm {spec.name!r} failed: {failure.message}")

    def absent(self, specs: Iterable[Spec]) -> list[Spec]:
        known = self._running.keys() | self.failures.keys()
        return [spec for spec in dict.fromkeys(specs) if spec not in known]

    def launch(self, spec: Spec, start: Callable[[Spec, Path], P], log: Path | None = None) -> None:
        """Returns without waiting. The log is a temporary one unless it is named."""
        self._launched += 1
        self._running[spec] = start(spec, log or Path(self._logs.name, f"{self._launched}.log"))
        self._starting.append(spec)

    def wait_ready(self, prepare: Callable[[Spec, P], object] = lambda *_: None) -> None:
        """Waits for the launched arms, which then run `prepare` side by side."""

        def get_ready(spec: Spec) -> None:
            self.attempt(spec, lambda running: running.wait_ready())
            self.attempt(spec, lambda running: prepare(spec, running))

        starting, self._starting = self._starting, []
        threads = ThreadPoolExecutor(len(starting) or 1)
        try:
            list(threads.map(get_ready, starting))
        finally:
            threads.shutdown(wait=False)  # After Ctrl-C they end only when their servers do.

    def attempt(self, spec: Spec, action: Callable[[P], T]) -> T | None:
        """`None` where the arm fails, now or earlier."""
        if spec in self.failures:
            return None
        running = self._running[spec]
        try:
            with _time_limit(running, self._timeout_s):
                return action(running)
        except ServerError as error:
            # When a worker dies, the reply says no more than that; its log has the cause.
            tail = running.log.read_bytes()[-_LAST_WORDS_BYTES:].decode(errors="replace")
            out_of_memory = error.out_of_memory or ServerError(tail).out_of_memory
            self.failures[spec] = Failure(str(error), out_of_memory)
            return None

    def ask(self, spec: Spec, action: Callable[[P], T]) -> T:
        """Raises where the arm fails, now or earlier."""
        result = self.attempt(spec, action)
        self._raise_failure(spec)
        return result

    def keep_only(self, specs: Iterable[Spec]) -> None:
        kept = set(specs)
        spare = {spec: self._running.pop(spec) for spec in list(self._running) if spec not in kept}
        with ThreadPoolExecutor(len(spare) or 1) as threads:  # Unpinning takes seconds for each.
            list(threads.map(lambda running: running.stop(), spare.values()))
        if self._kept_log:
            with self._kept_log.open("ab") as file:
                for spec, running in spare.items():
                    title = "; ".join(filter(None, [spec.name, spec.only_for, *spec.flags]))
                    file.write(f"\n===== {title} =====\n".encode())
                    file.write(running.log.read_bytes()[-_LOG_TAIL_BYTES:])


@contextmanager
def serving(spec: Spec, start: Callable[[Spec, Path], P], log: Path | None = None) -> Iterator[P]:
    """One arm alone, once it is ready."""
    with Pool[P]() as pool:
        pool.launch(spec, start, log)
        pool.wait_ready()
        yield pool[spec]


@contextmanager
def _time_limit(running: Process, seconds: int | None) -> Iterator[None]:
    """One arm that hangs must not take the rest of the run with it."""
    expired = threading.Event()

    def end() -> None:
        expired.set()
        with suppress(ProcessLookupError):
            os.killpg(running.process.pid, signal.SIGKILL)

    timer = threading.Timer(seconds, end)
    timer.daemon = True
    if seconds is not None:
        timer.start()
    try:
        yield
    except ServerError as error:
        if expired.is_set():
            raise ServerError(f"no answer in {seconds} s; see its log") from error
        raise
    finally:
        timer.cancel()
