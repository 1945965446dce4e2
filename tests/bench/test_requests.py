"""The benchmark `requests`: its page, its comparisons, and one real run."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from cases.requests import report, store
from harness.page import PAGES
from run import main
from support import ROOT
from support.servers import assert_benchmark_runs

from sglang_chunkflow.tools.ab.report import Failure


@pytest.fixture
def flux():
    return next(saved for saved in store.load(store.FOLDER) if saved.model == "flux-dev")


def test_published_figures_are_what_the_saved_results_give(tmp_path):
    page = Path(shutil.copy(PAGES["requests"], tmp_path))
    assert main(["requests", f"--page={page}", "--render"]) == 0
    assert page.read_text() == PAGES["requests"].read_text()
    compared = [found for saved in store.load(store.FOLDER) for found in report.compare(saved)]
    assert report.accuracy(compared) in (ROOT / "docs/plan.md").read_text()
    assert not any(found.run.shortages for found in compared)


def test_a_prediction_reads_none_of_the_times_that_it_is_judged_by(flux):
    before = [found.run.seconds for found in report.compare(flux)]
    for case in flux.cases:
        case.samples = [replace(sample, request_s=2 * sample.request_s) for sample in case.samples]
    after = list(report.compare(flux))
    assert [found.run.seconds for found in after] == before
    assert all(-0.55 < found.errors[0] < -0.45 for found in after)


def test_a_failure_and_another_output_show(flux, tmp_path, capsys):
    ours, _, _, stock, *_ = flux.cases
    ours.samples[1] = replace(ours.samples[1], output_sha256="other")
    stock.failure = Failure("CUDA out of memory", out_of_memory=True)
    assert [found.output for found in report.compare(flux)][:3] == ["differs", "same", "unchecked"]
    store.save(flux, tmp_path)
    assert main(["requests", f"--out={tmp_path}"]) == 1
    text = capsys.readouterr().out
    assert "at 512x512 failed under Stock, 11: CUDA out of memory" in text
    assert "at 1280x720 differs under ChunkFlow, 11" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sdxl", "is not one of"),
        ("--rendr", "no option"),
        ("flux-dev --tiny", "Use --out"),
        (f"--tiny --out={store.FOLDER}/../requests", "Use --out"),
    ],
)
def test_bad_input_is_refused(arguments, message, capsys):
    assert main(["requests", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.server
@pytest.mark.thorough
def test_on_real_servers(tmp_path):
    assert_benchmark_runs("requests", "wan-5b", "--rounds=1", f"--out={tmp_path}")
    (saved,) = store.load(tmp_path)
    assert len(saved.cases) == 3
    assert all(case.peak_host_bytes >= case.loading_host_bytes / 2 > 0 for case in saved.cases)
    assert len({tuple(case.outputs) for case in saved.cases if case.machine.way != "stock"}) == 1
