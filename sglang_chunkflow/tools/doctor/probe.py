"""Runs a check in a process of its own, so that a crash or a hang becomes a finding."""

import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")
TIMEOUT_S = 300


def run_probe(function: str, returns: type[T], *numbers: int) -> tuple[T | None, str | None]:
    """What `module:function` returned, or else why it did not."""
    # The child must import what this process would, whatever lies in the working directory.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory(prefix="chunkflow-doctor-") as scratch:
        answer = Path(scratch, "answer.json")  # Libraries write to standard output.
        command = [sys.executable, "-P", "-m", __name__, function, str(answer), *map(str, numbers)]
        try:
            child = subprocess.run(
                command, env=environment, capture_output=True, errors="replace", timeout=TIMEOUT_S
            )
        except subprocess.TimeoutExpired:
            return None, f"it did not finish in {TIMEOUT_S} s"
        if answer.exists():
            found = msgspec.json.decode(answer.read_bytes())
            return (
                (None, found) if isinstance(found, str) else (msgspec.convert(found, returns), None)
            )
    if child.returncode < 0:
        return None, f"its process died ({signal.strsignal(-child.returncode)})"
    return None, child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"


def _answer(function: str, path: str, *numbers: str) -> None:
    try:
        found = pkgutil.resolve_name(function)(*map(int, numbers))
    except Exception as error:
        found = f"{type(error).__name__}: {error}"
    Path(path).write_bytes(msgspec.json.encode(found))


if __name__ == "__main__":
    _answer(*sys.argv[1:])
