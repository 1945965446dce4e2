"""`bench/sweeps.py`: resuming, the page and the targets on stand-in servers, and one real case."""

import json
import math
import subprocess
import sys
from dataclasses import replace

import pytest
from support.servers import BENCH, assert_benchmark_runs

from sglang_chunkflow.device import cards
from sglang_chunkflow.stats import Measurement, RankStats
from sglang_chunkflow.tools.ab.report import Sample
from sglang_chunkflow.tools.client import ServerError

sys.path.append(str(BENCH))

import sweeps
from sweep import arms, cost, measure, page, run, runners, store, suite, targets
from sweep.outcome import Results

FLUX = "flux/batch-1/one-gpu"
STEP_MS = {arms.NO_OFFLOAD: 100, arms.DEFAULTS: 150, arms.DIFFUSERS: 360}


class Host:
    """Stands in for every process. A step takes 300 ms unless `step_ms` names the arm."""

    def __init__(self, folder):
        self.folder, self.step_ms = folder, dict(STEP_MS)
        self.broken = self.stuck = self.wrong = None
        self.started, self.running, self.timed = [], set(), []

    def command(self, *arguments):
        return sweeps.main(
            [f"--{name}={self.folder}" for name in ("results", "docs")] + [*arguments]
        )

    def results(self):
        return Results(store.load([self.folder]))

    def verdict(self, case):
        return next(v for v in targets.verdicts(self.results()) if v.case == case)


class StandIn:
    def __init__(self, host, spec, log):
        self.host, self.spec, self.log = host, spec, log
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

    def stop(self):
        self.host.running.remove(self)


@pytest.fixture
def host(tmp_path, monkeypatch):
    host, written = Host(tmp_path), {}

    def write_model(name, folder, blocks, small_encoders):
        folder.mkdir()
        written[folder] = cost.rough_sizes(replace(suite.SUITE[0], model=name, blocks=blocks))

    def time_starts(point, specs, setup, *_):
        record = measure._new_record(point, setup)
        stats = RankStats(0, "GPU", block_lists=[arms.BlockList("transformer", 10, 1000)])
        record.starts = [
            store.Start("stock", 60, 1400, 1300, stats),
            store.Start(arms.DEFAULTS, 45, 1330, 1000, stats),
            store.Start("stock", 40, 1400, 1300, stats),
        ]
        return record

    monkeypatch.setattr(cards, "gpu_memory_bytes", lambda: 1)
    monkeypatch.setattr(sweeps, "_require", lambda *_: None)
    monkeypatch.setattr(run, "write_model", write_model)
    monkeypatch.setattr(run.Sizes, "read", written.get)
    monkeypatch.setattr(measure, "time_starts", time_starts)
    monkeypatch.setattr(runners, "start", lambda spec, _, log: StandIn(host, spec, log))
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
    assert "Not measured." not in text and "met so far" not in text.partition("| Case")[2]
    (row,) = (line for line in text.splitlines() if "| 2,048 " in line and "kernel (emu" in line)
    assert "150.0 (150.0-150.0)" in row and "2.00x" in row and "+7.1%" in row
    assert "+20.0%" in text.partition("## diffusers")[2]  # Against its own resident run.
    assert "80.0 + 20.0 + 50.0" in text
    assert [spec.name for spec in host.started].count(arms.NO_OFFLOAD) == 6  # One a group.

    host.started.clear()
    for path in made:
        if path.suffix in (".md", ".svg"):
            path.unlink()
    assert host.command() == 0 and not host.started
    assert {path: path.read_bytes() for path in made} == made


def test_only_cases_above_the_bound_are_explained(host):
    host.command(f"--only={FLUX}")
    host.step_ms[arms.DEFAULTS] = 144  # The link takes 140.
    host.command("--only=flux/batch-4/one-gpu")
    section = (host.folder / "sweeps.md").read_text().partition("## Above")[2].partition("##")[0]
    (row,) = (line for line in section.splitlines() if "`flux/" in line)
    stock_ms = cost.rough_sizes(suite.SUITE[0]).block_bytes / 50e6
    expected = [f"`{FLUX}`", "measured", "150.0", "140.0", "link", "+7.1%"]
    assert [cell.strip() for cell in row.split("|")[1:8]] == [
        *expected,
        f"{300 / stock_ms - 1:+.1%}",
    ]


@pytest.mark.parametrize(
    ("no_offload_ms", "status"), [(139, targets.UNMEASURED), (145, "missed"), (146, "met")]
)
def test_no_offload_is_the_yardstick_once_it_outlasts_the_link(
    host, no_page, no_offload_ms, status
):
    host.step_ms[arms.NO_OFFLOAD] = no_offload_ms
    host.command(f"--only={FLUX}")
    assert host.verdict("Wherever no offload sets the bound").status == status


def test_page_with_cases_missing(host):
    assert host.command("--render") == 0 and not host.started
    assert f"0 of {len(suite.SUITE)} cases" in (host.folder / "sweeps.md").read_text()
    assert {v.status for v in targets.verdicts(host.results())} == {
        targets.UNMEASURED,
        targets.ELSEWHERE,
    }
    host.command("--only=hunyuan/832x480x5/copy-engine")
    text = (host.folder / "sweeps.md").read_text()
    assert "by kernel not measured" in text and "chunks.svg" not in text
    assert "HunyuanVideo: not measured" in (host.folder / "sweeps" / "workload.svg").read_text()


def test_published_page_is_what_the_published_results_give(tmp_path):
    assert sweeps.main(["--render", f"--docs={tmp_path}"]) == 0
    assert (tmp_path / "sweeps.md").read_text() == (BENCH.parent / "docs/sweeps.md").read_text()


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
    host.step_ms["stock (prefetch 2, resident 1 permanent)"] = 240
    host.command("--only=wan-5b-whole")
    assert host.timed == host.timed[::-1] and len(host.timed) == 2 * len(set(host.timed))
    assert "stock (prefetch 1, resident 2 permanent)" in host.timed
    (case,) = host.results().cases.values()
    assert case.gain() == 240 / 150


def test_each_transport_has_its_own_tuned_server(host, no_page):
    host.command("--only=flux/batch-16", "--max-servers=16")
    names = [spec.name for spec in host.started]
    assert (names.count(arms.DEFAULTS), names.count(arms.PAPER)) == (3, 1)


def test_time_limit_leaves_out_what_will_not_fit(host, no_page, capsys):
    assert host.command("--only=flux", "--minutes=1") == 0 and not host.started
    assert "15 cases did not fit" in capsys.readouterr().out
    host.command("--only=flux", "--minutes=2.5", "--max-servers=16")
    assert FLUX in host.results().cases and len(host.results().cases) < 15


def test_budget_learns_how_slow_the_host_is():
    budget = run.Budget(100, clock=lambda: 0)
    assert budget.allows(80)
    budget.learn(10, 20)
    assert budget.allows(40) and not budget.allows(50)
    assert run.Budget(math.inf).allows(1e9)


@pytest.mark.parametrize(
    ("ours_ms", "resident_ms", "status"), [(100, 50, "met"), (101, 50, "missed"), (104, 100, "met")]
)
def test_gain_or_close_to_no_offload(host, no_page, ours_ms, resident_ms, status):
    host.step_ms |= {arms.DEFAULTS: ours_ms, arms.NO_OFFLOAD: resident_ms}
    host.command("--only=wan-14b/832x480x5/one-gpu")
    assert host.verdict("Link-bound, one GPU, Wan 14B").status == status


@pytest.mark.parametrize(("on_ms", "status"), [(148, "met so far"), (146, "missed")])
def test_auto_against_the_better_of_on_and_off(host, no_page, on_ms, status):
    host.step_ms[suite.YIELD_ON] = on_ms
    host.command("--only=flux/batch-1/kernel")
    assert host.verdict("Two ranks, kernel, `auto`").status == status


@pytest.mark.parametrize(("resident_ms", "status"), [(45, "not measured"), (100, "missed")])
def test_compute_bound_is_judged_from_the_samples(host, no_page, resident_ms, status):
    host.step_ms[arms.NO_OFFLOAD] = resident_ms  # The raw blocks take 50 ms.
    host.command(f"--only={FLUX}")
    assert host.verdict("Compute-bound").status == status


def test_start_up_targets(host, no_page):
    host.command("--only=startup")
    names = ("Host memory for DiT weights", "Peak host memory while loading", "Start-up time")
    found = [(host.verdict(name).figure[:5], host.verdict(name).status) for name in names]
    assert found == [("0.700", "met"), ("0.950", "met"), ("1.125", "missed")]


def test_another_output_in_any_arm_of_ours_fails(host, no_page):
    host.wrong = arms.PAPER
    assert host.command(f"--only={FLUX}") == 1
    assert host.verdict("Every arm of ours").status == "missed"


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
    assert_benchmark_runs("sweeps.py", f"--only={name}", f"--out={tmp_path}")
    case = Results(store.load([tmp_path])).cases[name]
    assert case.identical and len(case.our_arms) == 2
    assert case.arms[arms.PAPER].latest.pauses and case.resident.collective_ms.low
    assert "kernel (emulated)" in (tmp_path / "sweeps.md").read_text()
