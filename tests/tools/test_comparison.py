"""Which arms a comparison runs, what it says of them, and its progress. Servers are made up."""

import itertools
import signal
import threading
from types import SimpleNamespace

import pytest

from sglang_chunkflow.cli.main import main
from sglang_chunkflow.stats import BlockList, Measurement, RankStats
from sglang_chunkflow.tools.ab import comparison
from sglang_chunkflow.tools.ab.figures import chunkflow_passed
from sglang_chunkflow.tools.ab.progress import Progress
from sglang_chunkflow.tools.ab.report import Failure, load_report
from sglang_chunkflow.tools.ab.sampling import send_together
from sglang_chunkflow.tools.ab.subject import Subject
from sglang_chunkflow.tools.ab.table import render
from sglang_chunkflow.tools.ab.verdict import verdict
from sglang_chunkflow.tools.client import Request, ServerError, Shape
from sglang_chunkflow.units import GIB

SMALL, LARGE = Request(Shape(64, 64), 2), Request(Shape(128, 64), 2)


class MadeUpServer:
    """`answer(kind, request)` gives its output, or raises."""

    def __init__(self, answer, flags, variables):
        kind = "chunkflow" if "--chunkflow=on" in flags else variables["CHUNKFLOW_MEASURE"]
        self.kind, self.answer, self.client = {"1": "resident"}.get(kind, kind), answer, self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def wait_ready(self, tick):
        pass

    def host_bytes(self):
        return 20 * GIB

    def generate(self, request):
        self.latest = self.answer(self.kind, request)
        return f"{self.latest}{request}".encode()

    def stats(self):
        measured = Measurement([9, 9], [0, 0], 0, 8 * GIB, self.latest, self.latest != "nan")
        lists = [] if self.kind == "resident" else [BlockList("transformer", 30, 3000)]
        sizes = {"weight_bytes": 300, "host_bytes": 3000}
        return [RankStats(0, "GPU", block_lists=lists, measured=measured, **sizes)]


@pytest.fixture
def compare(monkeypatch, tmp_path):
    def run(answer=lambda *_: "right", flags=(), clients=1):
        monkeypatch.setattr(comparison, "Server", lambda f, _, v: MadeUpServer(answer, f, v))
        trial = comparison.Trial(Subject("m", ()), flags, [], [SMALL, LARGE], 2, clients=clients)
        comparison.compare(trial, tmp_path / "report.json")
        return load_report(tmp_path / "report.json")

    return run


def answers(**by_kind):
    """No offload has no room for the large request. `None` has none either."""
    takes = itertools.count()

    def answer(kind, request):
        output = {"resident": None, **by_kind}.get(kind, "right") if request == LARGE else "right"
        if output in (None, "error"):
            raise ServerError(output or "CUDA out of memory")
        return f"take {next(takes)}" if output == "varies" else output

    return answer


def references(report):
    return [arm.name for arm in report.arms if arm.kind in ("resident", "plain")]


@pytest.mark.parametrize(
    ("outputs", "ran", "ending", "passed"),
    [
        ({"resident": "right"}, [], "same bytes as no offload.", True),
        ({}, ["plain load"], "same bytes as no offload or a plain load of each block.", True),
        (
            {"chunkflow": "wrong"},
            ["plain load", "plain load, again"],
            "DIFFER from those of a plain load of each block.",
            False,
        ),
        ({"plain": None}, ["plain load"], "though 1 of 2 sizes are UNCHECKED.", True),
        ({"plain": "nan"}, ["plain load"], "though 1 of 2 sizes are UNCHECKED.", True),
        ({"plain": None, "chunkflow": "nan"}, ["plain load"], "was NOT FINITE.", False),
        ({"chunkflow": None}, [], "same bytes as no offload.", False),
    ],
)
def test_a_plain_load_stands_in_where_no_offload_fails(compare, outputs, ran, ending, passed):
    report = compare(answers(**outputs))
    assert references(report) == ["no offload", *ran]
    assert verdict(report).endswith(ending) and chunkflow_passed(report) is passed
    assert ("FAILED at 1 of 2 sizes" in verdict(report)) is (outputs == {"chunkflow": None})


@pytest.mark.parametrize(
    ("outputs", "status", "note"),
    [
        ({}, 0, None),
        ({"chunkflow": "wrong"}, 1, None),
        ({"plain": None, "chunkflow": "nan"}, 1, None),
        ({"plain": None}, 3, "a plain load ran out of memory. Check a smaller --request"),
        ({"plain": "nan"}, 3, "a plain load cannot run this model. Check on a machine"),
        ({"plain": "error"}, 3, "gave a result. Look for the cause in their logs"),
        ({"resident": "varies"}, 3, "no offload gave two results for one request. Leave out"),
    ],
)
def test_only_checked_outputs_are_a_success(monkeypatch, tmp_path, capsys, outputs, status, note):
    answer = answers(**outputs)
    monkeypatch.setattr(comparison, "Server", lambda f, _, v: MadeUpServer(answer, f, v))
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # Or they outlive the test.
    monkeypatch.chdir(tmp_path)
    sizes = [f"--request={request.shape}" for request in (SMALL, LARGE)]
    assert main(["ab", "--model-path=.", "--steps=2", "--report=report.json", *sizes]) == status
    for text in " ".join(capsys.readouterr().out.split()), (tmp_path / "report.html").read_text():
        assert ("Outputs at 128x64 are UNCHECKED" in text) is bool(note)
        assert "Outputs at 64x64" not in text and (note or "") in text


def timed(report, ours, stock):
    for arm in report.arms:
        for case, seconds in zip(
            arm.cases, ours if arm.kind == "chunkflow" else stock, strict=True
        ):
            for sample in case.samples:
                sample.request_s = seconds
    return report


@pytest.mark.parametrize(
    ("ours", "words"),
    [
        ((2, 2), "2.00x faster than"),
        ((5, 5), "1.25x slower than"),
        ((4, 4.01), "as fast as"),
        ((2, 4), "up to 2.00x faster than"),
        ((4, 5), "up to 1.25x slower than"),
        ((2, 5), "from 1.25x slower to 2.00x faster than"),
    ],
)
def test_the_verdict_comes_first(compare, ours, words):
    first = render(timed(compare(), ours, (4, 4))).split("\n\n")[0]
    assert first.replace("\n", " ") == (
        f"ChunkFlow was {words} the best stock offload, on 8.0 GiB of GPU memory and 20.0 GiB of "
        "RAM (stock: 8.0 GiB and 20.0 GiB), and gave the same bytes as no offload."
    )


def test_no_speed_is_claimed_without_stock_or_on_a_cpu(compare):
    report = timed(compare(answers(stock=None)), (2, 3), (4, 4))
    assert "2.00x faster than the best stock offload (which failed at 1 of 2" in verdict(report)
    for arm in report.arms:
        arm.failure = None if arm.kind == "chunkflow" else Failure("no room", True)
    assert "took 2.00 to 3.00 s a request, where stock offload gave no result" in verdict(report)
    assert verdict(report).endswith("20.0 GiB of RAM, and its bytes are UNCHECKED.")
    report.arms[0].ranks[0].device = "CPU"
    assert verdict(report).startswith("ChunkFlow ran on a CPU") and "2.00" not in verdict(report)


@pytest.mark.parametrize("scale", [1, 1e3, 1e4, 1e5])
def test_every_line_fits_100_columns(compare, scale, capsys):
    report = timed(compare(answers(chunkflow="wrong"), clients=2), *[[0.09999 * scale] * 2] * 2)
    report.model, report.arms[1].cases[1].failure.message = "m" * 150, "word " * 90
    for rank in (rank for arm in report.arms for rank in arm.ranks):
        rank.measured.step_ms = [9.999 * scale] * 2
    text = render(report)
    assert max(map(len, (text + "\n" + capsys.readouterr().err).splitlines())) <= 100
    assert "| stock [1] " in text and "[1] is stock (prefetch 1, resident 1 permanent)." in text


def test_clients_are_compared_by_throughput_and_each_answer_is_checked(compare):
    report = compare(clients=3)
    for arm in report.arms:
        assert ("--batching-max-size=3" in arm.flags) is (arm.kind == "stock")
        for case in arm.cases:
            assert len(set(case.load.output_sha256)) == 3 * 2
            case.load.seconds = 6 if arm.kind == "chunkflow" else 18
    assert "3.00x faster than the best stock offload with 3 clients" in verdict(report)
    assert "| ChunkFlow          | 3       | 60.00 " in render(report) and chunkflow_passed(report)
    report.arms[0].cases[1].load.output_sha256.reverse()
    assert not chunkflow_passed(report)


def test_the_users_batching_stands(compare):
    report = compare(flags=["--batching-max-size", "1"], clients=2)
    assert not any("--batching-max-size=2" in arm.flags for arm in report.arms)


def test_clients_send_side_by_side_and_answers_keep_their_order():
    meeting = threading.Barrier(3, timeout=60)
    client = SimpleNamespace(generate=lambda request: (meeting.wait(), bytes([request]))[1])
    load = send_together(client, [1, 2, 3, 3, 2, 1], 3)
    assert load.output_sha256 == load.output_sha256[::-1] and len(set(load.output_sha256)) == 3


def test_progress_counts_the_arms_and_every_request(compare, capsys):
    report, lines = compare(clients=2), capsys.readouterr().err.splitlines()
    assert len(report.arms) == 4
    assert lines[0] == "Arm 1 of 3, ChunkFlow: starting, 0/18 requests, time left unknown"
    assert all(" of 4, " in line for line in lines if not line.startswith("Arm 1"))
    assert lines[-1].startswith("Arm 4 of 4, stock (prefetch 2): 128x64, 2 clients, 18/18")


def test_time_left(capsys):
    now = [0]
    progress = Progress(2, clock=lambda: now[0])
    with progress.arm("a", later=2):
        now[0] = 40
        progress.begin_requests()
        for now[0] in (50, 60):
            progress.count()
    with progress.arm("b", later=1):
        now[0] = 100
        progress.begin_requests()
        now[0] = 130
        progress.count()
    left = [line.rpartition(", ")[2] for line in capsys.readouterr().err.splitlines()]
    assert left[1:] == [f"about {time} left" for time in ("02:10", "02:00", "02:00", "01:30")]
