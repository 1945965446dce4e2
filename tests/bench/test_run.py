"""`bench/run.py`, and the pool that every benchmark starts its arms in."""

import subprocess
import sys

import pytest
from harness import BENCH
from harness.arms import Setup, Spec
from harness.pool import Pool
from run import BENCHMARKS, main

from sglang_chunkflow.tools.client import ServerError


def test_help_lists_every_benchmark_and_loads_none():
    command = [sys.executable, "-X", "importtime", BENCH / "run.py", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(f"  {name} " in result.stdout for name in BENCHMARKS)
    assert "argparse" in result.stderr and "sglang_chunkflow." not in result.stderr


@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_benchmark_has_its_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: python bench/run.py {name} ")


@pytest.mark.parametrize("line", ["", "sweep", "predictions --num-gpus=2", "ranks MODEL 1"])
def test_a_mistyped_command_is_refused(line):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())


def test_the_users_environment_beats_only_the_defaults(monkeypatch):
    for name in ("A", "B", "C"):
        monkeypatch.setenv(name, "user")
    setup = Setup([], defaults={"A": "default", "D": "default"}, overrides={"C": "setup"})
    environment = setup.environment(Spec("stock", "", switches=("B", "C")))
    names = ("A", "B", "C", "D", "CHUNKFLOW_MEASURE")
    assert [environment[name] for name in names] == ["user", "1", "setup", "default", "stock"]


class StandIn:
    def __init__(self, spec, log):
        self.name, self.log, self.stopped = spec.name, log, False
        log.write_text(f"last words of {spec.name}")

    def wait_ready(self):
        if self.name == "broken":
            raise ServerError("no room")

    def stop(self):
        self.stopped = True


def test_an_arm_that_fails_is_named_and_every_arm_is_stopped(tmp_path):
    sound, broken = Spec("stock", "sound"), Spec("stock", "broken")
    prepared = []
    with (
        pytest.raises(ServerError, match="'broken' failed: no room"),
        Pool(tmp_path / "log") as pool,
    ):
        for spec in (sound, broken):
            pool.launch(spec, StandIn)
        pool.wait_ready(lambda _, running: prepared.append(running))
        assert pool.ask(sound, lambda running: running.name) == "sound"
        assert pool.attempt(broken, lambda running: running.name) is None
        pool.ask(broken, lambda running: running.name)
    assert [(running.name, running.stopped) for running in prepared] == [("sound", True)]
    assert "last words of broken" in (tmp_path / "log").read_text()
