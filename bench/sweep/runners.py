"""The processes that serve an arm: SGLang's server, or diffusers in a loop."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from bench_options import READY
from sglang_chunkflow.stats import Measurement, RankStats
from sglang_chunkflow.tools import tether
from sglang_chunkflow.tools.ab import sampling, subject
from sglang_chunkflow.tools.ab.comparison import REPEATABLE
from sglang_chunkflow.tools.ab.report import Sample
from sglang_chunkflow.tools.client import ServerError
from sglang_chunkflow.tools.server import Server
from sweep import PLUGIN
from sweep.arms import Spec
from sweep.suite import Point

# An idle server must not spin, and every arm gets the same placement of the encoders and VAE.
_COMMON_FLAGS = ("--performance-mode=manual", "--sleep-on-idle")
_STOCK_UNPINNED = re.compile(r"pins \d+ of \d+ layers|stays pageable")


@dataclass(frozen=True)
class Setup:
    """What all the processes of a group have in common."""

    model: Path
    family: str
    scratch: Path
    server_flags: Sequence[str]
    # For a start, a warm-up or a request.
    timeout_s: int

    def environment(self, *, alone: bool) -> dict[str, str]:
        # One cache, so that a kernel is compiled once and not in every server.
        defaults = {**REPEATABLE, "TORCHINDUCTOR_CACHE_DIR": str(self.scratch / "compiled")}
        if not alone:
            defaults |= {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        path = os.pathsep.join(filter(None, [str(PLUGIN), os.environ.get("PYTHONPATH")]))
        return {**defaults, **os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}


class Runner(Protocol):
    """Starts when made. Its methods raise `ServerError`."""

    log: Path
    process: subprocess.Popen[bytes]

    def wait_ready(self) -> None: ...

    def warm_up(self, point: Point) -> bool: ...

    def sample(self, point: Point) -> Sample: ...

    def stats(self) -> RankStats | None: ...

    def stop(self) -> None: ...


class ServerRunner:
    def __init__(self, spec: Spec, setup: Setup, log: Path, *, alone: bool = False) -> None:
        self.log = log
        model = subject.at_path(str(setup.model))
        flags = [*model.flags, *_COMMON_FLAGS, *setup.server_flags, *spec.flags]
        self.server = Server(flags, log, {**setup.environment(alone=alone), **spec.environment})
        self.process = self.server.process

    def wait_ready(self) -> None:
        self.server.wait_ready()
        log = self.log.read_text(errors="replace")
        if _STOCK_UNPINNED.search(log) and self.stats().device != "CPU":
            # Its copies would be slow, and every gain too high.
            raise ServerError("SGLang could not pin its weights; lower --max-servers")
        if READY not in log:
            raise ServerError("bench/plugin did not load; SGLANG_PLUGINS must not leave it out")

    def warm_up(self, point: Point) -> bool:
        return sampling.warm_up(self.server.client, point.request)

    def sample(self, point: Point) -> Sample:
        sample = sampling.take_sample(self.server, point.request)
        measured = sample.ranks[0].measured
        if measured is None or len(measured.step_ms) != point.steps:
            raise ServerError(f"the server did not time {point.steps} steps")
        if point.emulated != all(measured.collective_ms):
            raise ServerError(f"its collectives, {measured.collective_ms}, do not fit the case")
        return sample

    def stats(self) -> RankStats:
        return self.server.client.stats()[0]

    def stop(self) -> None:
        self.server.stop()


class DiffusersRunner:
    def __init__(self, spec: Spec, setup: Setup, log: Path) -> None:
        self.log = log
        mode = "resident" if spec.kind == "resident" else "offload"
        # Isolated from its own folder, where this package's modules would hide a library's.
        script = [sys.executable, "-P", str(Path(__file__).with_name("diffusers_loop.py"))]
        command = [*script, str(setup.model / "transformer"), setup.family, mode]
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-I", tether.__file__, str(os.getpid()), *command],
                env=setup.environment(alone=False),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
                start_new_session=True,
            )

    def wait_ready(self) -> None:
        self._reply()

    def warm_up(self, point: Point) -> bool:
        return True

    def sample(self, point: Point) -> Sample:
        frames, rows, columns = point.grid
        job = {"batch": point.batch, "frames": frames, "rows": rows, "columns": columns}
        job |= {"steps": point.steps, "branches": point.branches}
        started = time.perf_counter()
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):  # The missing reply reports it.
            self.process.stdin.write(json.dumps(job).encode() + b"\n")
        reply = self._reply()
        rank = RankStats(0, reply["device"], measured=Measurement(step_ms=reply["step_ms"]))
        return Sample(time.perf_counter() - started, reply["sha256"], 0, [rank])

    def stats(self) -> None:
        return None

    def stop(self) -> None:
        with self.process:
            self.process.kill()

    def _reply(self) -> Any:
        assert self.process.stdout is not None
        if line := self.process.stdout.readline():
            return json.loads(line)
        code = self.process.wait()
        last_words = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise ServerError(f"exit code {code}: {last_words}")


def start(spec: Spec, setup: Setup, log: Path) -> Runner:
    return (DiffusersRunner if spec.is_diffusers else ServerRunner)(spec, setup, log)
