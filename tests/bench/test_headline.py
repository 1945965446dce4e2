"""The benchmark `headline`: that its arms have equal memory, and that the docs give its figures."""

import pytest
from harness import RESULTS
from harness.page import PAGES
from run import main
from support.servers import assert_benchmark_runs

from sglang_chunkflow.tools.ab.figures import case_results
from sglang_chunkflow.tools.ab.report import load_report

SAVED = sorted(RESULTS.glob("headline/*.json"))


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_chunkflow_had_no_more_memory_than_stock_and_no_offloads_bytes(path):
    for case in case_results(load_report(path)):
        stock = [figures.weight_bytes for figures in case.finished if figures.arm.kind == "stock"]
        assert case.ours.weight_bytes <= max(stock) and case.matches(case.ours)


def test_the_docs_give_the_saved_figures(capsys):
    assert main(["headline", "--show"]) == 0
    assert capsys.readouterr().out in PAGES["headline"].read_text()


@pytest.mark.server
@pytest.mark.thorough
def test_it_runs_on_a_tiny_model(tmp_path):
    assert_benchmark_runs("headline", "--only=wan-5b", f"--out={tmp_path}")
    (case,) = case_results(load_report(tmp_path / "wan-5b.json"))
    assert case.stock and case.matches(case.ours)
