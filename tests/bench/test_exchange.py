"""The exchange's benchmarks: their arithmetic, and a run on a real server."""

import math

import numpy as np
import pytest
from cases import exchange, exchange_quality
from cases import exchange_report as report
from harness import results
from harness.page import PAGES
from run import main

from sglang_chunkflow.stats import ExchangeStats, GemmSplit


def rows(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]


def test_saved_report_counts_overheads_against_the_gain(tmp_path, capsys):
    ours = ExchangeStats(["v-first"], None, 100, 60, gemm_splits=[GemmSplit(7, 8, 24, 0.01, 0.5)])
    samples = [
        report.Sample("GPU", "case", "kernel", report.STOCK, 100, 20, None),
        report.Sample("GPU", "case", "kernel", "v-first", 98, 15, ours),
    ]
    path = tmp_path / "a"
    results.save(report.Saved(report.FORMAT, report.VERSION, [], samples), path)
    assert main(["exchange", str(path)]) == 0
    printed = rows(capsys.readouterr().out)
    assert ["case", "kernel", "v-first", "98.0 (98.0-98.0)", "15.0", "25%", "10%", "60%"] in printed
    assert ["7x8x24", "1%", "0.5"] in printed

    path.write_text("{}")
    assert main(["exchange", str(path)]) == 2 and path.read_text() == "{}"


def test_psnr():
    black, white = np.zeros((2, 2), np.uint8), np.full((2, 2), 255, np.uint8)
    assert exchange_quality.psnr(black, white) == 0
    assert exchange_quality.psnr(black, black + 1) == pytest.approx(48.13, abs=0.01)
    assert exchange_quality.psnr(black, black) == math.inf


@pytest.mark.server
@pytest.mark.thorough
def test_every_arm_runs_on_every_model(tmp_path):
    path = tmp_path / "a.json"
    assert main(["exchange", str(path), "--tiny", "--repeats", "1"]) == 0
    samples = report.load(path).samples
    assert len(samples) == len(exchange.POINTS) * 2 * len(report.ARMS)
    for sample in (sample for sample in samples if sample.arm != report.STOCK):
        traffic = sample.exchange
        assert (traffic.early_sends > 0) == ("v-first" in sample.arm)
        assert (traffic.sent_bytes < traffic.full_bytes) == ("v-major" in sample.arm)


def test_the_docs_give_the_saved_figures(capsys):
    assert main(["exchange-report"]) == 0
    printed = capsys.readouterr().out
    assert "v-major" in printed and printed in PAGES["exchange"].read_text()
