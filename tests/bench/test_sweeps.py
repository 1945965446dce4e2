"""The benchmark `sweeps`: resuming and the page on stand-in servers, and one real case."""

import json
import math
import subprocess
from dataclasses import replace

import msgspec
import pytest
from cases.sweeps import arms, cost, findings, measure, page, schedule, store, suite, tables
from cases.sweeps.outcome import Results
from harness import DOCS, machine
from harness.points import Point
from run import main
from support import ROOT
from support.servers import assert_benchmark_runs

from sglang_chunkflow.stats import Breakdown, Measurement, RankStats
from sglang_chunkflow.tools.ab.report import Sample
from sglang_chunkflow.tools.client import ServerError

FLUX = "flux/batch-1/one-gpu"
STEP_MS = {arms.NO_OFFLOAD: 100, arms.DEFAULTS: 150, arms.DIFFUSERS: 360}


class Host:
    """Stands in for every process. A step takes 300 ms unless `step_ms` names the arm."""

    def __init__(self, folder):
        self.folder, self.step_ms = folder, dict(STEP_MS)
        self.broken = self.stuck = self.wrong = None
        self.started, self.running, self.timed = [], set(), []

    def command(self, *arguments):
        folders = (f"--{name}={self.folder}" for name in ("results", "docs"))
        return main(["sweeps", *folders, *arguments])

    def results(self):
        return Results(store.load([self.folder]))

    def losses(self):
        return "\n".join(findings.losses(list(self.results().cases.values())))

    def rows(self, name):
        lines = (self.folder / "sweeps.md").read_text().splitlines()
        rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
        return [row[1:] for row in rows if row[:1] == [name]]


class StandIn:
    def __init__(self, host, spec, log):
        self.host, self.spec, self.log = host, spec, log
        self.point = suite.SUITE[0]
        log.touch()
        host.started.append(spec)
        host.running.add(self)

    def wait_ready(self):
        if self.spec.name == self.host.stuck:
            self.process = subprocess.Popen(["sleep", "20"], start_new_session=True)
            if self.process.wait():
                raise ServerError("killed")
        if self.spec.name == self.host.broken:
            raise ServerError("CUDA out of memory")

    def warm_up(self, point):
        self.point = point
        return True

    def stats(self):
        lists = [] if self.spec.kind == "resident" else cost.rough_sizes(self.point).lists
        raw = sum(entry.nbytes for entry in lists)
        sizes = {"raw_host_bytes": raw, "wire_bytes_per_step": 7 * 10**9}
        return RankStats(0, "GPU", block_lists=lists, weight_bytes=1, **sizes)

    def sample(self, point):
        self.point, name = point, self.spec.name
        self.host.timed += [name] * (point.steps > 1)
        measured = Measurement(
            step_ms=[9999] + [self.host.step_ms.get(name, 300)] * (point.steps - 1),
            collective_ms=[20 * point.emulated] * point.steps,
            latents_sha256=str(name == self.host.wrong),
            link_bytes_per_s=50e9,
        )
        return Sample(1, "file", 0, [replace(self.stats(), measured=measured)])

    def host_bytes(self, quick):
        return 1000

    def stop(self):
        self.host.running.remove(self)


@pytest.fixture
def host(tmp_path, monkeypatch):
    host, written = Host(tmp_path), {}

    def write_model(name, folder, blocks, small_encoders):
        folder.mkdir()
        written[folder] = cost.rough_sizes(replace(suite.SUITE[0], model=name, blocks=blocks))

    def start(_, spec, log, alone=False):
        assert not (alone and host.running)
        return StandIn(host, spec, log)

    monkeypatch.setattr(machine, "require_gpu", lambda *_: None)
    monkeypatch.setattr(machine, "require_package", lambda *_: None)
    monkeypatch.setattr(schedule, "write_model", write_model)
    monkeypatch.setattr(schedule.Sizes, "read", written.get)
    monkeypatch.setattr(measure.GroupModel, "start", start)
    yield host
    assert not host.running


@pytest.fixture
def no_page(monkeypatch):
    monkeypatch.setattr(page, "write", lambda *_: None)


def test_whole_suite_makes_a_page_that_the_saved_files_alone_repeat(host):
    assert host.command("--max-servers=16") == 0
    made = {path: path.read_bytes() for path in host.folder.rglob("*") if path.is_file()}
    assert sum(path.suffix == ".svg" for path in made) == 4
    text = (host.folder / "sweeps.md").read_text()
    assert "Not measured." not in text
    assert host.rows("`flux/batch-1`") == [["100", "300", "150", "2.00x", "2.00x", "2.00x"]]
    assert "took 1.2 to 1.2 times its own resident step" in text
    assert host.results().cases["flux/batch-1/kernel"].stalls(arms.DEFAULTS) == (80, 20, 50)
    assert [spec.name for spec in host.started].count(arms.NO_OFFLOAD) == 6  # One a group.

    host.started.clear()
    for path in made:
        if path.suffix in (".md", ".svg"):
            path.unlink()
    assert host.command() == 0 and not host.started
    assert {path: path.read_bytes() for path in made} == made


def test_ties_and_losses_are_counted(host, no_page):
    for batch, ms in {1: 150, 4: 295, 8: 305, 12: 330}.items():
        host.step_ms[arms.DEFAULTS] = ms
        host.command(f"--only=flux/batch-{batch}/one-gpu")
    text = host.losses()
    assert "Of 4 cases" in text and "stock in **2** (within 3%) and loses in **1**" in text
    assert "No offload: 4 of 4; at worst +230.0%, in `flux/batch-12/one-gpu`" in text
    assert "The paper's method: 1 of 4; at worst +10.0%" in text
    assert "Packing off: 0 of 1; at worst +1.7%" in text


@pytest.mark.parametrize(
    ("no_offload_ms", "expected"),
    [(100, "1 of 1; at worst +7.1%"), (148, "0 of 1; at worst +1.4%")],
)
def test_the_bound_is_the_longer_of_the_link_and_no_offload(host, no_page, no_offload_ms, expected):
    host.step_ms[arms.NO_OFFLOAD] = no_offload_ms  # The link takes 140.
    host.command(f"--only={FLUX}")
    assert f"The bound: {expected}" in host.losses()


@pytest.mark.parametrize(
    ("wait_ms", "yielding", "limit"),
    [(90, False, "link"), (9, True, "pauses"), (9, False, "launches")],
)
def test_a_case_far_from_its_bound_is_profiled(host, no_page, wait_ms, yielding, limit):
    host.command(f"--only={FLUX}")
    host.step_ms[arms.DEFAULTS] = 146  # The bound is 140.
    host.command("--only=flux/batch-4/one-gpu")
    (case,) = findings.far_from_bound(list(host.results().cases.values()))
    case.ours.latest.last_request = Breakdown(3, 450, 0, wait_ms, 6, 0, 0, 0, 0, 150)
    case.ours = replace(case.ours, yielding=yielding)
    row = tables.profile_row(case)
    assert (row["Case"], row["Unpacking ms"], row["Likely limit"]) == (f"`{FLUX}`", "2.0", limit)
    assert row["Mean GB/s"] == ("47 of 50" if limit == "link" else "-")


def test_page_with_cases_missing(host):
    assert host.command("--render") == 0 and not host.started
    assert f"0 of {len(suite.SUITE)} cases" in (host.folder / "sweeps.md").read_text()
    host.command("--only=hunyuan/832x480x5/copy-engine")
    assert host.rows("`hunyuan/832x480x5`") == [["-", "-", "-", "-", "2.00x", "-"]]
    assert "chunks.svg" not in (host.folder / "sweeps.md").read_text()
    assert "HunyuanVideo: not measured" in (host.folder / "sweeps" / "workload.svg").read_text()


def test_published_page_is_what_the_published_results_give(tmp_path):
    assert main(["sweeps", "--render", f"--docs={tmp_path}"]) == 0
    assert (tmp_path / "sweeps.md").read_text() == (DOCS / "sweeps.md").read_text()


def test_published_results_need_no_measuring():
    records = store.load([store.FOLDER])
    assert {store.state(point, records) for point in suite.SUITE} == {"saved"}


@pytest.mark.parametrize("folder", [store.FOLDER, ROOT / "tests/data/sweeps-version-1"])
def test_saved_results_open_whole(folder):
    def assert_kept(saved, loaded):
        if isinstance(saved, dict):
            for key, value in saved.items():
                assert_kept(value, loaded[key])
        elif isinstance(saved, list):
            for pair in zip(saved, loaded, strict=True):
                assert_kept(*pair)
        else:
            assert saved == loaded

    records = store.load([folder])
    assert all(case.identical for case in Results(records).cases.values()) and records
    for path in folder.glob("*.json"):
        for saved in json.loads(path.read_text())["cases"]:
            name = msgspec.convert(saved["point"], Point).name
            assert_kept(saved, msgspec.to_builtins(records[name]))


def test_resumes_into_another_folder_and_retries_failures(host, no_page, tmp_path_factory, capsys):
    host.broken = suite.PACK_OFF
    assert host.command("--only=flux/batch-[18]/one-gpu") == 1
    assert "pack off ran out of memory" in capsys.readouterr().out
    host.broken, out = None, tmp_path_factory.mktemp("out")
    first = host.results().cases[FLUX].record
    first.report.model = "not measured again"
    store.save([first, *host.results().records[1:]], "flux", host.folder)
    assert host.command("--only=flux/batch-[148]/one-gpu", f"--out={out}") == 0
    records = store.load([out])
    assert records[FLUX] == first and not any(record.failures for record in records.values())
    assert [store.state(record.point, records) for record in records.values()] == ["saved"] * 3
    assert store.state(replace(first.point, blocks=1), records) == "changed"


def test_arm_that_hangs_is_stopped_and_the_others_go_on(host, no_page, capsys):
    host.stuck = arms.PAPER
    assert host.command(f"--only={FLUX}", "--timeout=1") == 1
    assert "paper's method failed: no answer in 1 s" in capsys.readouterr().out
    assert host.results().cases[FLUX].gain() == 2


def test_arms_take_turns_and_stock_gets_its_best_settings(host, no_page):
    host.step_ms[suite.STOCK_UNBATCHED] = 240
    host.command("--only=qwen-image/2048x2048")
    assert host.timed == host.timed[::-1] and len(host.timed) == 2 * len(set(host.timed))
    assert "stock (prefetch 1)" in host.timed
    (case,) = host.results().cases.values()
    assert case.gain() == 240 / 150


def test_each_transport_has_its_own_tuned_server(host, no_page):
    host.command("--only=flux/batch-8", "--max-servers=16")
    names = [spec.name for spec in host.started]
    assert (names.count(arms.DEFAULTS), names.count(arms.PAPER)) == (3, 1)


def test_time_limit_leaves_out_what_will_not_fit(host, no_page, capsys):
    assert host.command("--only=flux", "--minutes=1") == 0 and not host.started
    assert "13 cases did not fit" in capsys.readouterr().out
    host.command("--only=flux", "--minutes=2.5", "--max-servers=16")
    assert FLUX in host.results().cases and len(host.results().cases) < 13


def test_budget_learns_how_slow_the_host_is():
    budget = schedule.Budget(100, clock=lambda: 0)
    assert budget.allows(80)
    budget.learn(10, 20)
    assert budget.allows(40) and not budget.allows(50)
    assert schedule.Budget(math.inf).allows(1e9)


@pytest.mark.parametrize(("on_ms", "count"), [(146, 0), (145, 1)])
def test_auto_against_the_better_of_on_and_off(host, no_page, on_ms, count):
    host.step_ms[suite.YIELD_ON] = on_ms
    host.command("--only=flux/batch-1/kernel")
    assert f"yield on and off: {count} of 1" in host.losses()


def test_servers_start_one_at_a_time_and_in_turn(host, no_page):
    assert host.command("--only=startup") == 0
    starts = host.results().startup.starts
    assert [start.arm == arms.DEFAULTS for start in starts] == [False, True, True, False]
    assert {start.peak_host_bytes for start in starts} == {1000}
    host.broken = arms.DEFAULTS
    assert host.command("--only=startup", "--redo") == 1


def test_another_output_in_any_arm_of_ours_fails(host, no_page):
    host.wrong = arms.PAPER
    assert host.command(f"--only={FLUX}") == 1
    assert "gave another output" in next(findings.caveats(host.results()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--only=sdxl", "matches no case"),
        ("flux", "Choose cases with --only"),
        ("--tiny", "Name a folder with --out"),
        ("--chunkflow-pack=off", "sets --chunkflow-pack itself"),
        ("--render --onyl=flux", "no option of this command"),
        ("--render", "its version is 2"),
    ],
)
def test_bad_input_is_refused(host, arguments, message, capsys):
    if "version" in message:
        (host.folder / "flux.json").write_text(json.dumps({"format": store.FORMAT, "version": 2}))
    assert host.command(*arguments.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.server
@pytest.mark.thorough
def test_one_emulated_case_on_real_servers(tmp_path):
    name = "hunyuan/1280x720x21/kernel"
    assert_benchmark_runs("sweeps", f"--only={name}", f"--out={tmp_path}")
    case = Results(store.load([tmp_path])).cases[name]
    assert case.identical and len(case.our_arms) == 2
    assert case.arms[arms.PAPER].latest.pauses and case.resident.collective_ms.low
    assert "kernel (emulated)" in (tmp_path / "sweeps/workload.svg").read_text()
