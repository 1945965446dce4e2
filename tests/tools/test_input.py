"""Every command reads numbers, paths and stored files by the same rules, and refuses in a line."""

import copy
import json
import random
import shlex
import signal
from functools import reduce
from operator import getitem

import pytest
from support import ROOT

from sglang_chunkflow.cli.main import main
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.files import MAX_NAME_BYTES
from sglang_chunkflow.stats import Breakdown, Span
from sglang_chunkflow.store.cache_folder import DESCRIPTION_FILE
from sglang_chunkflow.tools.ab import report, table
from sglang_chunkflow.tools.ab.html import page
from sglang_chunkflow.tools.models.manifest import MANIFEST_FILE
from sglang_chunkflow.tools.plan.speeds import parse_speed
from sglang_chunkflow.units import MIB, parse_share, parse_size, parse_whole

RELEASED = ROOT / "tests/data/ab-version-1.json"
PATHS = [
    "ab --show {}",
    f"ab --show {shlex.quote(str(RELEASED))} --html {{}}",
    "ab --report {}",
    "ab --model-path {}",
    "ab --chunkflow-cache-dir {}",
    "model wan {}",
    "pack {}",
    "pack --list --cache-dir {}",
    "pack --cache-dir cache --remove {}",
    "plan {} --gpu l4",
    "plan flux --gpu l4 --plot {}",
]
NUMBERS = [
    "ab --steps {}",
    "ab --request 64x{}",
    "doctor --pin {}",
    "model wan --blocks {}",
    "model wan --seed {}",
    "plan flux --gpu l4 --link {}",
    "plan flux --gpu l4 --chunkflow-memory {}",
    "plan flux --gpu l4 --chunkflow-resident {}",
    "plan flux --gpu l4 --chunkflow-concurrency {}",
    "plan flux --gpu l4 --chunkflow-exchange v-major --chunkflow-v-major-warmup {}",
    "plan flux --gpu l4 --chunkflow-exchange v-major --chunkflow-v-major-refresh {}",
    "plan flux --gpu l4 --chunkflow-exchange topology --chunkflow-topology-groups {}",
]


@pytest.fixture
def refusal(capsys, tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # Or they outlive the test.

    def run(line, value):
        try:
            code = main([word.replace("{}", str(value)) for word in shlex.split(line)])
        except SystemExit as stop:
            code = stop.code
        (message,) = capsys.readouterr().err.splitlines()
        assert code == 2 and len(message) < 500 and not any(work.iterdir())
        return message

    return run


@pytest.mark.parametrize("typed", ["1.5", "1,5", "1,50", " +1.500 ", "15e-1", "0,15E1"])
def test_one_rule_for_every_number(typed):
    assert parse_size(f"{typed}GB") == parse_speed(f"{typed}GB/s") == 1.5e9
    assert parse_share(f"{typed}%") == 0.015


@pytest.mark.parametrize(
    "parse", [parse_size, parse_share, parse_speed, lambda text: parse_whole(text, 0, 9999)]
)
def test_a_comma_that_may_mark_thousands_is_never_guessed(parse):
    with pytest.raises(ChunkFlowError, match=r"could mean 1000 or 1\.000"):
        parse("1,000")


def test_whole_numbers():
    assert [parse_whole(text, 1, 1000) for text in (" 17", "17.0", "1e3")] == [17, 17, 1000]
    for text in ("0", "1001", "2.5", "1.000", "-1"):
        with pytest.raises(ChunkFlowError, match="from 1 to 1000"):
            parse_whole(text, 1, 1000)


@pytest.mark.parametrize("line", NUMBERS)
def test_endless_number(refusal, line):
    assert line.split()[-2] in refusal(line, "9" * 5000)


@pytest.mark.parametrize("line", PATHS)
@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("~no-such-user/x.png", "no such home folder"),
        ("x" * 300 + ".png", f"up to {MAX_NAME_BYTES} bytes"),
        ("\N{SNOWMAN}" * 100 + ".png", f"up to {MAX_NAME_BYTES} bytes"),
        ("x/" * 3000 + "x.png", "and a path 3800"),
    ],
    ids=["home", "long", "wide", "deep"],
)
def test_impossible_path(refusal, line, path, cause):
    assert cause in refusal(line, path)


@pytest.mark.parametrize("line", PATHS)
def test_link_that_leads_to_itself(refusal, tmp_path, line):
    (link := tmp_path / "link.png").symlink_to(link)
    assert "Too many levels of symbolic links" in refusal(line, link)


def test_file_in_the_way_of_one_that_a_command_writes(refusal, tiny_model, tmp_path):
    (tmp_path / "saved-logs").touch()
    line = f"ab --model-path {tiny_model('wan')} --report {{}}/saved.json"
    assert "saved-logs: File exists" in refusal(line, tmp_path)


def test_home_folder_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "saved.json").write_bytes(RELEASED.read_bytes())
    assert main(["ab", "--show=~/saved.json", "--html=~/page.html"]) == 0
    assert (tmp_path / "page.html").is_file()


def test_file_that_the_system_cannot_read(refusal, tmp_path):
    (tmp_path / "config.json").symlink_to("/proc/self/mem")  # Even root cannot read its start.
    assert "Input/output error" in refusal("plan {} --gpu l4", tmp_path)


def test_endless_file(refusal, monkeypatch, tmp_path):
    monkeypatch.setattr(report, "MAX_REPORT_BYTES", MIB)
    assert "at most 1MiB" in refusal("ab --show {}", "/dev/zero")
    (tmp_path / MANIFEST_FILE).symlink_to("/dev/zero")
    assert "is damaged" in refusal("ab --model-path {}", tmp_path)


@pytest.mark.parametrize("command", ["ab", "generate", "pack model"])
def test_config_too_large_to_be_one(refusal, tmp_path, command):
    with (path := tmp_path / "weights.yaml").open("wb") as file:
        file.truncate(MIB + 1)
    assert "at most 1MiB" in refusal(command + " --config {}", path)


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("report.json", "ab --show {}/report.json"),
        ("config.json", "plan {} --gpu l4"),
        (MANIFEST_FILE, "model wan {}"),
    ],
)
@pytest.mark.parametrize(
    "content", [b"[" * 100_000, b"9" * 5000, b"", b"\xff\x00\x01"], ids=range(4)
)
def test_damaged_file(refusal, tmp_path, name, line, content):
    (tmp_path / name).write_bytes(content)
    assert name in refusal(line, tmp_path)


@pytest.mark.parametrize("change", [{"name": "other"}, {"name": []}, {"model_id": 3}])
def test_manifest_with_a_wrong_field(refusal, tmp_path, change):
    fields = {"name": "wan-tiny", "model_id": "x", "blocks": 4, "seed": 0, "small_encoders": True}
    (tmp_path / MANIFEST_FILE).write_text(json.dumps({"version": 1, **fields, **change}))
    assert "run `chunkflow model` again" in refusal("ab --model-path {}", tmp_path)


def test_cache_entry_with_a_damaged_description_can_be_removed(tmp_path):
    (entry := tmp_path / ("0" * 16)).mkdir()
    (entry / DESCRIPTION_FILE).write_text('{"x":' + "[" * 100_000)
    assert main(["pack", "--cache-dir", str(tmp_path), "--remove", "all"]) == 0
    assert not entry.exists()


def changed(saved, place, value):
    saved = copy.deepcopy(saved)
    reduce(getitem, place[:-1], saved)[place[-1]] = value
    return saved


SAMPLES = ("arms", 0, "cases", 0, "samples")


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (SAMPLES, [], "without samples"),
        ((*SAMPLES, 0, "ranks"), [], "without samples or ranks"),
        ((*SAMPLES, 0, "ranks", 0, "shards"), 0, "no shards"),
        ((*SAMPLES, 0, "request_s"), float("nan"), "samples[0].request_s` is nan"),
        ((*SAMPLES, 0, "host_bytes"), 10**400, "host_bytes` is 1000"),
    ],
    ids=["samples", "ranks", "shards", "nan", "huge"],
)
def test_report_that_no_run_wrote(refusal, tmp_path, place, value, cause):
    path = tmp_path / "report.json"
    path.write_text(json.dumps(changed(json.loads(RELEASED.read_text()), place, value)))
    assert cause in refusal("ab --show {}", path)


def places(value, place=()):
    if place:
        yield place
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*place, key))


ODD_VALUES = [0, -1, 1e-50, 1e50, 10**30, -(10**30), None, "", "\ud800\x1b", [], {}, True]


def small_report(path):
    """With every part that the table and the page draw on, and one sample an arm."""
    saved = report.load_report(RELEASED)
    del saved.arms[3:]
    for arm in saved.arms:
        del arm.cases[1:], arm.cases[0].samples[1:]
        for rank in arm.ranks:
            rank.device, rank.raw_host_bytes, rank.packed = "GPU", 2 * rank.host_bytes, True
            rank.measured.link_bytes_per_s = 5e10
            rank.last_request = Breakdown(
                2, 9, 6, 1, 1, 1, 0, 99, 0.5, 4, 4, [Span("wait", 0, 1, 2)]
            )
    report.save_report(saved, path)
    return json.loads(path.read_text())


def test_any_changed_report_is_shown_or_refused(tmp_path):
    rng, path = random.Random(0), tmp_path / "report.json"
    saved, shown = small_report(path), 0
    cases = [(place, value) for place in places(saved) for value in ODD_VALUES]
    for place, value in rng.sample(cases, 600):
        path.write_text(json.dumps(changed(saved, place, value)))
        try:
            loaded = report.load_report(path)
        except ChunkFlowError as error:
            assert str(error).isprintable()
            continue
        assert table.render(loaded).encode() and page.render(loaded).encode()
        shown += 1
    assert 100 < shown < 500


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda p: p.stem)
def test_config_prints_by_its_name_or_its_models(capsys, path):
    model_id = path.read_text().partition("model_path: ")[2].split()[0]
    for name in (path.stem, f"configs/{path.name}", model_id):
        assert main(["config", name]) == 0
        assert capsys.readouterr().out == path.read_text()
    assert main(["config"]) == 0
    assert path.stem in capsys.readouterr().out.split()


def test_config_goes_by_the_names_that_plan_takes(capsys):
    assert main(["config", "wan-5b"]) == 0
    assert "model_path: Wan-AI/Wan2.2-TI2V-5B" in capsys.readouterr().out


def test_unknown_config(refusal):
    assert "Choose from flux.1-dev, " in refusal("config {}", "../../pyproject.toml")
