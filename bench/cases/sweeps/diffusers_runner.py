"""The process that serves diffusers' arms: `diffusers_loop.py`, asked over a pipe."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.points import Point
from sglang_chunkflow.stats import Measurement, RankStats
from sglang_chunkflow.tools import tether
from sglang_chunkflow.tools.ab.report import Sample
from sglang_chunkflow.tools.client import ServerError


class DiffusersRunner:
    """diffusers' transformer in a process of its own, which stands where a server would."""

    def __init__(
        self, model: Path, family: str, offload: bool, log: Path, environment: Mapping[str, str]
    ) -> None:
        self.log = log
        mode = "offload" if offload else "resident"
        # Isolated from its own folder, where this package's modules would hide a library's.
        script = [sys.executable, "-P", str(Path(__file__).with_name("diffusers_loop.py"))]
        command = [*script, str(model / "transformer"), family, mode]
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-I", tether.__file__, str(os.getpid()), *command],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
                start_new_session=True,
            )

    def wait_ready(self) -> None:
        self._reply()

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
