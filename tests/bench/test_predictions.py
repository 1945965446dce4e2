"""The benchmark `predictions`, on records simulated for a card unlike the preset."""

import random
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from cases.predictions import calibration
from cases.predictions import command as predictions
from cases.sweeps import arms, cost, store, suite
from cases.sweeps.outcome import Results
from harness.page import END, PAGES, start_line
from run import main

from sglang_chunkflow.simulator.hardware import find_card
from sglang_chunkflow.simulator.step import without_offload
from sglang_chunkflow.stats import Measurement, RankStats
from sglang_chunkflow.tools.ab.figures import Spread
from sglang_chunkflow.tools.ab.report import Case, Failure, Report, Sample
from sglang_chunkflow.tools.plan.models import load_model

GPU = "NVIDIA H100 80GB HBM3"
TRUTH = replace(
    find_card(GPU),
    gemm_flops_per_s=590e12,
    attention_flops_per_s=290e12,
    elementwise_bytes_per_s=2e12,
    exchange_share=0.55,
    launch_s=3.1e-3,
    fetch_s=3e-3,
    exchange_launch_s=0.5e-3,
)
POINTS = [point for point in suite.SUITE if point.group != suite.STARTUP]
HELD_OUT = "hunyuan/1280x720x33/kernel"


def record_of(point, noise):
    link = noise.uniform(39e9, 55e9)
    sizes = replace(cost.rough_sizes(point), fixed_bytes=load_model(point.model).dit.fixed_bytes)
    made = {spec.name: spec.new_arm() for spec in arms.arms_of(point, sizes)}
    resident, ours = made[arms.NO_OFFLOAD], made[arms.DEFAULTS]
    case = SimpleNamespace(
        point=point, link_bytes_per_s=Spread.of([link]), ours=SimpleNamespace(arm=ours)
    )
    steps = (
        without_offload(calibration.scenario_of(case, TRUTH)),
        calibration.chunkflow_step(case, TRUTH),
    )
    for arm, step in zip((resident, ours), steps, strict=True):
        measured = Measurement(
            step_ms=[9999, 1e3 * step.seconds * noise.uniform(0.995, 1.005)],
            collective_ms=[1e3 * step.collective_s] * 2,
            link_bytes_per_s=link if arm is resident else None,
        )
        sample = Sample(1, "file", 0, [RankStats(0, GPU, measured=measured)])
        arm.cases = [Case(point.request, [sample])]
    method = "emulated" if point.emulated else "measured"
    report = Report(created="", model="", random_weights=True, method=method, packages={})
    report.arms = [resident, ours]
    return store.Record(point, report)


@pytest.fixture
def records():
    noise = random.Random(0)
    return {point.name: record_of(point, noise) for point in POINTS}


def slow_down(record, factor):
    for arm in record.report.arms:
        arm.ranks[0].measured.step_ms[1] *= factor


def test_split_leaves_enough_cases_even_without_the_largest():
    assert set(calibration.CALIBRATION) <= {point.name for point in POINTS}
    quick = [p for p in suite.without_largest(POINTS) if p.name not in calibration.CALIBRATION]
    assert len(quick) >= predictions.CASES
    assert {point.family for point in quick} == {"wan", "flux", "hunyuan", "qwen-image"}


def test_a_case_is_simulated_at_its_own_size(records):
    for case in Results(records).cases.values():
        scenario = calibration.scenario_of(case, TRUTH)
        assert scenario.tokens * scenario.job.batch == case.point.tokens
        assert len(scenario.dit.kinds) == case.point.blocks
        assert scenario.split.gpus == (2 if case.point.emulated else 1)


def test_fit_recovers_the_card_and_never_sees_a_held_out_case(records):
    found = predictions.compare(Results(records))
    assert found.verdict == "met" and len(found.judged) == len(POINTS) - len(
        calibration.CALIBRATION
    )
    assert max(abs(row.error(row.preset_ms)) for row in found.judged) > predictions.WORST
    rates = found.fits[0][0].hardware(records["wan-5b/832x480x17/one-gpu"].point)
    for name in ("attention_flops_per_s", "launch_s", "fetch_s", "exchange_share"):
        assert getattr(rates, name) == pytest.approx(getattr(TRUTH, name), rel=0.08)

    for name in records.keys() - set(calibration.CALIBRATION):
        slow_down(records[name], 1.07)
    again = predictions.compare(Results(records))
    assert [row.fitted_ms for row in again.judged] == [row.fitted_ms for row in found.judged]
    assert again.verdict == "missed"


def test_render_rewrites_only_its_part_and_reports_a_miss(records, tmp_path):
    slow_down(records[HELD_OUT], 1.25)
    records["flux/batch-8/one-gpu"].report.arms[0].failure = Failure("killed", False)
    for group in {point.group for point in POINTS}:
        store.save(records.values(), group, tmp_path)
    page = Path(shutil.copy(PAGES["predictions"], tmp_path))
    before = page.read_text()
    assert main(["predictions", f"--results={tmp_path}", f"--page={page}", "--render"]) == 1
    text = page.read_text()
    assert (
        text.partition(start_line("predictions"))[0]
        == before.partition(start_line("predictions"))[0]
    )
    assert text.rpartition(END)[2] == before.rpartition(END)[2]
    (row,) = (line for line in text.splitlines() if HELD_OUT in line)
    assert "emulated" in row and -22 < float(row.split("|")[5].strip(" %")) < -18
    assert "**missed**" in text and "`flux/batch-8/one-gpu` (an arm failed)" in text
    assert "The fit lacks `flux/batch-8/one-gpu`." in text


def test_one_family_does_not_meet_the_target(records):
    found = predictions.compare(Results({n: r for n, r in records.items() if "flux" in n}))
    assert found.judged and found.verdict == "too few cases to tell"


@pytest.mark.parametrize("name", ["predictions", "simulated-scaling"])
def test_published_table_is_what_the_benchmark_gives(name, tmp_path):
    page = Path(shutil.copy(PAGES[name], tmp_path))
    assert main([name, f"--page={page}", "--render"]) == 0
    assert page.read_text() == PAGES[name].read_text()


def test_bad_input_is_refused(tmp_path, capsys):
    (tmp_path / "page.md").write_text("No marks.")
    assert (
        main(["predictions", f"--results={tmp_path}", f"--page={tmp_path}/page.md", "--render"])
        == 2
    )
    assert main(["predictions", f"--results={tmp_path}/absent"]) == 2
    errors = capsys.readouterr().err
    assert "lacks the lines" in errors and "is not a folder" in errors
