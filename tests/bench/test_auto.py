"""The benchmark `auto`: its verdicts, the files it refuses, and one real run."""

import json

import cases  # noqa: F401 - puts the plugin on the path.
import hand_set
import pytest
from cases.auto import command
from cases.auto.results import FORMAT, VERSION, Choice, Saved, Timed, section
from harness import RESULTS
from harness.page import END, PAGES, start_line
from run import main
from support.servers import assert_benchmark_runs

from sglang_chunkflow.units import GIB


def verdicts(chosen, cap_bytes=None):
    by_hand = [Timed(0, 1 * GIB, [200]), Timed(0.5, 5 * GIB, [101]), Timed(1, 10 * GIB, [100])]
    saved = Saved(FORMAT, VERSION, "", choices=[Choice(1, cap_bytes, True, [chosen, *by_hand])])
    (row,) = (line for line in section(saved).splitlines() if line.startswith("| 1 "))
    return [cell.strip() for cell in row.split("|")[-3:-1]]


@pytest.mark.parametrize(
    ("step_ms", "gib", "cap_bytes", "expected"),
    [
        (102, 5, None, ["+2.0%, met", "+0.0%, met"]),
        (104, 4, None, ["+4.0%, **missed**", "-20.0%, met"]),
        (102, 6, None, ["+2.0%, met", "+20.0%, **missed**"]),
        (200, 1, 2 * GIB, ["+0.0%, met", "+0.0%, met"]),
    ],
)
def test_auto_is_judged_against_what_fits_the_cap(step_ms, gib, cap_bytes, expected):
    assert verdicts(Timed(None, gib * GIB, [step_ms]), cap_bytes) == expected


def test_a_slow_second_request_is_a_miss():
    saved = Saved(FORMAT, VERSION, "", resident_ms=[900, 100, 100], bare_ms=[900, 104, 100])
    assert "+4.0%, +0.0%" in section(saved) and "**missed**" in section(saved)
    saved.bare_ms[1] = 102
    assert "missed" not in section(saved)


def test_a_residency_set_by_hand_holds_for_one_request(worker):
    def resident_bytes(rank, model):
        rank.request(model)
        return rank.stats().resident_bytes

    expected = {}
    for share in (0.0, 0.4):
        rank = worker(resident=share)
        expected[share] = resident_bytes(rank, rank.pair()[0])
    rank = worker(resident=None)
    model, _ = rank.pair()
    chosen = resident_bytes(rank, model)
    assert expected[0.0] < expected[0.4] < chosen
    runs = [search.runs for search in rank.streamer.planner.searches.values()]
    for share, nbytes in expected.items():
        with hand_set.residency(rank.streamer, share):
            assert resident_bytes(rank, model) == nbytes
    assert [search.runs for search in rank.streamer.planner.searches.values()] == runs == [1]
    assert resident_bytes(rank, model) == chosen


@pytest.mark.parametrize("text", ["notes", '{"format": "other", "version": 1, "setting": ""}'])
def test_another_file_is_not_overwritten(tmp_path, capsys, text):
    results = tmp_path / "results.json"
    results.write_text(text)
    assert main(["auto", "--tiny", f"--results={results}", f"--page={tmp_path / 'page.md'}"]) == 2
    assert "Name another file" in capsys.readouterr().err
    assert results.read_text() == text


@pytest.mark.server
@pytest.mark.thorough
def test_a_whole_run_on_real_servers(tmp_path):
    results, page = tmp_path / "auto.json", tmp_path / "page.md"
    page.write_text(f"{start_line('auto')}\n{END}\n")
    assert_benchmark_runs("auto", f"--results={results}", f"--page={page}")
    saved = json.loads(results.read_text())
    assert saved["identical"] and len(saved["choices"]) == 4
    for choice in saved["choices"]:
        _, least, most = (timed["weight_bytes"] for timed in choice["timed"])
        assert least < most
    assert [bool(each["with_ms"] and each["without_ms"]) for each in saved["tracing"]] == [True] * 2
    assert "Not measured" not in page.read_text()


def test_the_docs_give_the_saved_figures():
    saved = command.load(RESULTS / "auto.json")
    assert saved.choices and section(saved) in PAGES["auto"].read_text()
