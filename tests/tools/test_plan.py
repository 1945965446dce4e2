"""`chunkflow plan`, and the hints that a server logs."""

import json
import logging
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support import ROOT

from sglang_chunkflow.cli import plan as plan_command
from sglang_chunkflow.cli.main import main
from sglang_chunkflow.device import cards
from sglang_chunkflow.device.cpu import CpuDevice
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.simulator.configs import WAN
from sglang_chunkflow.simulator.hardware import CARDS, GEFORCE, find_card
from sglang_chunkflow.simulator.hints import hints
from sglang_chunkflow.simulator.scenario import Job, Scenario, Split
from sglang_chunkflow.tools.plan import machine
from sglang_chunkflow.tools.plan.models import PRESETS, preset
from sglang_chunkflow.tools.plan.speeds import parse_speed
from sglang_chunkflow.units import GIB

MANUAL = (ROOT / "docs/plan.md").read_text()
ULYSSES = "--num-gpus 2 --ulysses-degree 2 --chunkflow"
WAN_CONFIG = {"_class_name": WAN, **PRESETS["wan-5b"].config}


@pytest.fixture
def plan(capsys):
    def run(line, *more):
        assert main(["plan", "--json", "--hardware=h100-pcie", *shlex.split(line), *more]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_manual_shows_the_real_output_and_every_card(capsys):
    examples = re.findall(r"\$ chunkflow ([^\n]*)\n(.*?)```", MANUAL, re.DOTALL)
    assert len(examples) > 1
    for command, shown in examples:
        assert main(shlex.split(command)) == 0
        printed, start = capsys.readouterr().out, shown.removesuffix("...\n")
        assert printed == shown if start == shown else printed.startswith(start)
    for name, entry in PRESETS.items():
        assert f"| `{name}` | `{entry.hub_id}` | {entry.job}, {entry.job.steps} steps" in MANUAL
    for name, card in CARDS.items():
        figures = GEFORCE.get(name, card[1:-1])
        assert f"| `{name}` | {' | '.join(f'{n:g}' if n else '-' for n in figures)} |" in MANUAL


def test_planning_loads_no_large_library():
    code = (
        "import sys; from sglang_chunkflow.cli.main import main;"
        "assert main('plan flux --gpu l4 --gpus 2'.split()) == 0;"
        "assert not {'torch', 'numpy', 'matplotlib', 'sglang', 'httpx'} & set(sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_json_holds_a_curve_that_falls_to_no_offload(plan):
    answer = plan("flux --chunkflow-memory 12g")
    assert (answer["format"], answer["version"]) == ("chunkflow-plan", 1)
    curve = answer["curve"]
    assert answer["chosen"] in curve and not answer["no_offload"]["fits"]
    assert all(point["fits"] == (point["weight_bytes"] <= 12 * GIB) for point in curve)
    assert answer["stock"]["step_ms"] > curve[0]["step_ms"] > 1.3 * curve[-1]["step_ms"]
    assert curve[-1]["step_ms"] == pytest.approx(answer["no_offload"]["step_ms"], rel=0.003)
    assert answer["flags"][2:] == ["--chunkflow", "--chunkflow-memory", "12g"]


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("wan-14b --gpus 2", "--num-gpus 2 --chunkflow"),
        ("wan-14b --gpus 2 --guidance off", f"{ULYSSES} --chunkflow-exchange v-first"),
        ("wan-14b --gpus 2 --guidance off --gpu h200", ULYSSES),
        (
            "flux --gpus 2 --gpu l40s --chunkflow-exchange v_first",
            f"{ULYSSES} --chunkflow-exchange v_first",
        ),
        (
            "flux --gpus 2 --gpu l40s --chunkflow-exchange none",
            "--num-gpus 2 --chunkflow --chunkflow-exchange none",
        ),
        ("flux --gpus 4 --gpu l40s", "--num-gpus 4 --chunkflow"),
        ("flux --gpus 3", "--num-gpus 3 --chunkflow"),
        ("flux --gpu l4", "--chunkflow --chunkflow-pack off"),
        ("flux --gpu l4 --ram 32g", "--chunkflow"),
        ("flux --gpu l4 --chunkflow-pack on", "--chunkflow --chunkflow-pack on"),
    ],
)
def test_flags_are_those_of_the_faster_way(plan, line, flags):
    assert plan(line)["flags"][2:] == flags.split()


def test_ulysses_wins_on_nvlink_unless_its_collectives_cross_pcie(plan):
    line = "wan-14b --gpu a100-sxm --gpus 2 --size 832x480x1 --link 5 --chunkflow-resident 0"
    line += " --chunkflow-shard on"
    splits = {split["name"]: split["chosen"] for split in plan(line)["splits"]}
    assert splits["Ulysses 2"]["lockstep"] and not splits["CFG parallel 2"]["lockstep"]
    # Only GPUs that share the tokens split a fetch.
    assert 2 * splits["Ulysses 2"]["wire_bytes"] == splits["CFG parallel 2"]["wire_bytes"]
    assert plan(line)["split"] == "Ulysses 2" != plan(line, "--peers=pcie")["split"]
    on_pcie = plan(line, "--peers=PCIe")["splits"][1]["chosen"]
    assert on_pcie["collective_ms"] > 10 * splits["Ulysses 2"]["collective_ms"]


def test_a_host_pins_one_copy_for_each_numa_node(plan):
    one = plan("flux")["host_bytes"]
    for line, copies, gpus in (
        ("--gpus 4", 1, 4),
        ("--gpus 8", 2, 8),
        ("--gpus 8 --numa-nodes 1", 1, 8),
        ("--gpus 2 --numa-nodes 4", 2, 2),
        ("--gpus 8 --nnodes 4", 1, 2),
    ):
        answer = plan(f"flux {line} --chunkflow-pack on")
        assert (answer["host_bytes"], answer["host_copies"]) == (copies * one, copies)
        assert answer["stock_host_bytes"] == gpus * preset("flux-dev").dit.block_bytes


def test_many_hosts_get_a_ring_and_the_flags_to_meet(plan):
    answer = plan("wan-14b --gpu h100-sxm --gpus 64")
    assert " ".join(answer["flags"][2:]) == (
        "--num-gpus 64 --nnodes 8 --node-rank RANK --dist-init-addr HOST:PORT "
        "--cfg-parallel-size 2 --ulysses-degree 8 --ring-degree 4 --chunkflow"
    )
    assert len(answer["warnings"]) == 1
    assert not any(split["is_sglang_default"] for split in answer["splits"])
    # The server refuses an exchange beside a ring.
    assert [(v["sharded"], v["exchange"]) for v in answer["variants"]] == [(False, []), (True, [])]
    slow = plan("wan-14b --gpu h100-sxm --gpus 64 --network 100GbE")
    assert slow["chosen"]["step_ms"] > 2 * answer["chosen"]["step_ms"]


def test_v_major_appears_only_when_asked_for(plan):
    line = "hunyuan --gpus 24 --size 480p"
    exact = plan(line)
    assert exact["chosen"]["limit"] == "collectives" and "v-major" not in json.dumps(exact)
    lossy = plan(line, "--chunkflow-exchange=v-major", "--chunkflow-v-major-skip=0.8")
    assert lossy["chosen"]["step_ms"] < 0.7 * exact["chosen"]["step_ms"]
    assert lossy["chosen"]["weight_bytes"] > lossy["exchange_cache_bytes"] > GIB
    compared = {",".join(point["exchange"]) for point in lossy["variants"]}
    assert compared == {"v-major", "", "v-first", "topology", "v-first,topology"}
    assert plan(line, "--chunkflow-exchange=v-major", "--steps=1")["skip_share"] == 0


def test_the_other_sharding_gets_the_packing_and_residents_that_suit_it(plan):
    line = "wan-14b --gpu a100-40gb-sxm --gpus 8 --size 832x480x21 --chunkflow-memory 8g"
    alone, sharded, *_ = plan(line)["variants"]
    assert sharded["sharded"] and not sharded["packed"]
    assert alone["packed"] and alone["weight_bytes"] > 2 * sharded["weight_bytes"]


def test_sharding_is_shown_but_never_chosen_and_comes_with_a_warning_when_asked_for(plan):
    line = "flux --gpus 4 --link 6 --chunkflow-resident 0 --peer-link 20GB/s"
    answer, asked = plan(line), plan(line, "--chunkflow-shard=on")
    chosen, sharded, *_ = answer["variants"]
    assert sharded["sharded"] and sharded["step_ms"] < 0.9 * chosen["step_ms"]
    assert not answer["chosen"]["sharded"] and "--chunkflow-shard" not in answer["flags"]
    assert asked["chosen"]["sharded"]
    assert ["deadlock" in " ".join(a["warnings"]) for a in (answer, asked)] == [False, True]


@pytest.mark.parametrize(
    "text", ["400Gb/s", " 400 gbps", "400GbE", "400 Gbit/s", "8x50Gbps", "50GB/s", "0,4Tb/s"]
)
def test_networks_as_people_write_them(text):
    assert parse_speed(text, is_network=True) == pytest.approx(50e9)


@pytest.mark.parametrize(
    "typed",
    [
        "' WAN 5B ' --size '832 X 480' --frames ' 17' --link 12",
        "Wan-AI/Wan2.2-TI2V-5B-Diffusers --request 832*480*17 --link '12 gb/s'",
        "wan_5b --size 480P --frames 17 --link 12,0GB --gpu 'NVIDIA H100 PCIe' --guidance ON",
    ],
)
def test_what_people_type(plan, typed):
    assert plan(typed) == plan("wan-5b --size 832x480x17 --link 12GB/s")


@pytest.mark.parametrize(
    ("card", "gib", "link"), [("rtx-3060", 12, 25e9), ("rtx-4060", 8, 12.5e9), ("5060ti", 8, 25e9)]
)
def test_small_cards_get_an_answer(plan, card, gib, link):
    answer = plan(f"flux --hardware {card}")
    assert answer["chosen"]["fits"] and not answer["no_offload"]["fits"]
    assert 0.9 * gib < answer["hardware"]["memory_bytes"] / GIB < gib
    assert answer["hardware"]["link_bytes_per_s"] == link


def test_cards_go_by_the_drivers_names():
    names = {
        "NVIDIA H100 80GB HBM3": "h100-sxm",
        "NVIDIA GeForce RTX 4090": "rtx-4090",
        "NVIDIA GeForce RTX 4070 Ti SUPER": "rtx-4070-ti-super",
        "3060": "rtx-3060",
        "3060 12GB": "rtx-3060",
        "RTX 3060 8G": "rtx-3060-8gb",
        "4060Ti (16 GB)": "rtx-4060-ti-16gb",
        "NVIDIA A100-SXM4-40GB": "a100-40gb-sxm",
        "NVIDIA A100-SXM4-80GB": "a100-sxm",
        "NVIDIA A100 80GB PCIe": "a100-pcie",
    }
    for text, name in (*names.items(), *zip(CARDS, CARDS, strict=True)):
        assert find_card(text).name == name


@pytest.mark.parametrize("named", ["", "transformer", "transformer/config.json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_folder_with_only_a_config(plan, tmp_path, named, encoding):
    folder = tmp_path / "it's $(mine); \N{SNOWMAN}"
    (folder / "transformer").mkdir(parents=True)
    text = json.dumps(WAN_CONFIG, indent=1).replace("\n", "\r\n")
    (folder / "transformer/config.json").write_bytes(text.encode(encoding))
    answer = plan("", str(folder / named))
    assert answer["curve"] == plan("wan-5b")["curve"]
    assert shlex.split(answer["command"])[2:4] == ["--model-path", str(folder)]


def test_second_expert_doubles_host_memory(plan, tmp_path):
    for name in ("transformer", "transformer_2"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(WAN_CONFIG))
    assert plan(str(tmp_path))["host_bytes"] == 2 * plan("wan-5b")["host_bytes"]


@pytest.mark.parametrize(
    ("index", "count", "warns"),
    [
        (None, 1, True),
        ({}, 1, False),
        ({"transformer_2": [None, None]}, 1, False),
        ({"transformer_2": ["diffusers", WAN]}, 2, False),
    ],
)
@pytest.mark.parametrize("name", ["transformer/config.json", "config.json"])
def test_one_experts_config_counts_both_or_says_so(plan, tmp_path, name, index, count, warns):
    (config := tmp_path / name).parent.mkdir(exist_ok=True)
    config.write_text(json.dumps({"_class_name": WAN, **PRESETS["wan-14b"].config}))
    if index is not None:
        (tmp_path / "model_index.json").write_text(json.dumps(index))
    answer, one = (plan(f"{model} --size 64x64x1") for model in (config, "wan-14b"))
    assert answer["host_bytes"] == count * one["host_bytes"]
    assert any("A14B has two" in warning for warning in answer["warnings"]) == warns


@pytest.mark.parametrize(("card", "fits"), [("l40s", True), ("l4", False)])
def test_it_says_when_the_dit_needs_no_offload(capsys, card, fits):
    assert main(["plan", "flux-dev", f"--hardware={card}", "--num-gpus=4"]) == 0
    printed = capsys.readouterr().out
    assert ("needs no offload" in printed) == fits and "v-first" not in printed


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("wan-14b --gpu l4 --size 1080p", "fits only in slices"),
        ("flux --gpus 2 --chunkflow-exchange v-first", "outweighed the gain"),
        ("flux --gpus 2 --chunkflow-exchange v-major", "outweighed the gain"),
        ("wan-5b --size 720p", "rounded down to a multiple of 32"),
        ("wan-i2v-a14b --size 1080p", "scales this model's frames down to 1280x720."),
        ("wan-5b --size 480p", "Given an input image"),
        ("ltx-2", "its VAE's memory are assumed"),
        ("wan-5b --frames 120", "makes 121 frames in place of 120."),
        ("wan-14b --frames 80", "makes 77 frames in place of 80."),
        ("hunyuan --gpus 8 --frames 5", "makes 29 frames in place of 5, so that"),
        ("flux --gpus 4 --chunkflow-exchange topology", "simulated as the flat exchange"),
        ("flux --gpus 2 --chunkflow-exchange v-major", "v-major is lossy"),
        ("flux --gpus 16", "8 GPU(s) run this request at least as fast"),
        ("flux --gpus 5", "Ring attention needs"),
        ("flux --chunkflow-shard on", "has no effect"),
        ("wan-5b --chunkflow-memory 500m", "weights stay raw"),
        ("wan-5b --chunkflow-memory 600m", "cannot overlap"),
    ],
)
def test_warnings(plan, line, warning):
    assert any(warning in text for text in plan(line)["warnings"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("wan", "The presets are wan-5b"),
        ("/absent/flux-dev", "neither a folder nor a preset"),
        ("flux --gpu h100", "Choose from h100-pcie, h100-sxm."),
        ("flux --gpu rtx-4060-laptop", "`--hardware measure` times any card"),
        ("flux --gpu measure", "no GPU to measure"),
        ("flux --frames 5", "makes images"),
        ("flux --size big", "such as 1280x720"),
        ("flux --size 9000x512", "sides go from 16 to 8192"),
        ("wan-5b --size 832x480x0", "frames go from 1"),
        ("wan-5b --size 832x480x5 --frames 9", "Give one"),
        ("flux --link 100Gbps", "is in bits"),
        ("flux --link 25Gb/s", "is in bits"),
        ("flux --link fast", "such as 12GB/s"),
        ("flux --link 0", "expected 0.1 to"),
        ("flux --peer-link 1,800", "could mean 1800 or 1.800"),
        ("flux --gpus 16 --network 400", "bits or bytes?"),
        ("flux --gpus 16 --network 400gb/s", "bits or bytes?"),
        ("flux --gpus 16 --network=", "expected a speed"),
        ("flux --gpus 2 --network 100GbE", "no effect on one host"),
        ("flux --gpus 4 --nnodes 3", "cannot be spread evenly"),
        ("flux --chunkflow-exchange v-first", "allow on 2, 3, 4, 6, 8, 12, 24 GPUs, not on 1."),
        ("flux --gpus 16 --chunkflow-exchange topology", "without a ring"),
        ("flux --gpus 2 --chunkflow-exchange tapa", "is not one of"),
        ("wan-14b --gpus 4 --chunkflow-exchange v-major", "V-Major's caches take"),
        ("flux --nnodes 2", "counts those of all hosts"),
        ("flux --peers nvlink", "No NVLink speed"),
        ("flux --plot curve.txt", "must end in .png"),
        ("flux --plot /absent/curve.png", "Cannot write"),
        ("flux --chunkflow off", "Leave out --chunkflow"),
        ("flux --chunkflow-memory 100m", "The smallest value that works is"),
        ("wan-14b --chunkflow-resident 1 --chunkflow-pack off", "Lower --chunkflow-resident"),
    ],
)
def test_bad_flags_are_refused(line, message, capsys, monkeypatch):
    monkeypatch.setattr(cards, "gpu_memory_bytes", lambda: None)
    assert main(["plan", "--gpu=l4", *line.split()]) == 2
    assert message in capsys.readouterr().err


def test_the_smallest_cap_that_is_named_works(plan, capsys):
    assert main(["plan", "flux", "--gpu=l4", "--chunkflow-memory=1m"]) == 2
    smallest = capsys.readouterr().err.split()[-1].rstrip(".")
    assert plan("flux", f"--chunkflow-memory={smallest}")["chosen"]["fits"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "holds neither"),
        ("{", "not valid JSON"),
        ("[]", "not a JSON object"),
        pytest.param(" " * (2 << 20), "at most 1MiB", id="huge"),
        ({"_class_name": "SanaTransformer2DModel"}, "no vae/config.json"),
        ({"_class_name": 7}, "has no _class_name"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"ffn_dim": None}, "has no ffn_dim"),
        ({"num_layers": 10**9}, "num_layers must be a number from 1 to 256"),
        ({"num_layers": 2.5}, "whole number"),
    ],
)
def test_bad_configs_are_refused(tmp_path, content, message, capsys):
    if content is not None:
        text = content if isinstance(content, str) else json.dumps(WAN_CONFIG | content)
        (tmp_path / "config.json").write_text(text)
    assert main(["plan", str(tmp_path), "--gpu=l4"]) == 2
    assert message in capsys.readouterr().err


def test_plot_shows_both_pictures(plan, tmp_path, monkeypatch, capsys):
    plan("hunyuan --gpus 16", f"--plot={tmp_path}/plan.SVG")
    picture = (tmp_path / "plan.SVG").read_text()
    assert "Step time against memory" in picture and "Roofline" in picture
    monkeypatch.setattr(plan_command, "find_spec", lambda _: None)
    assert main(["plan", "flux", "--gpu=l4", f"--plot={tmp_path}/other.png"]) == 2
    assert "pip install matplotlib" in capsys.readouterr().err


def test_measured_rates_are_work_over_time(monkeypatch):
    device = CpuDevice()
    monkeypatch.setattr(device, "elapsed_ms", lambda *_: 1000)
    monkeypatch.setattr(machine, "link_bandwidth", lambda *_: 7e9)
    hardware = machine.measure(device, tokens=16, heads=1)
    assert hardware.gemm_flops_per_s == 2 * 16 * 128 * 512
    assert hardware.attention_flops_per_s == 4 * 16 * 16 * 128
    assert hardware.elementwise_bytes_per_s == 2 * 16 * 512 * 2
    assert (hardware.link_bytes_per_s, hardware.nvlink_bytes_per_s) == (7e9, None)


@pytest.mark.gpu
def test_this_machine_can_be_planned_for(plan):
    hardware = plan("wan-5b --hardware measure")["hardware"]
    assert "measured" in hardware["source"] and hardware["gemm_flops_per_s"] > 1e12


def test_hints_name_only_what_is_clearly_faster():
    wan = preset("wan-14b").dit
    server = Scenario(wan, Job(832, 480, 81, 1, 2), find_card("l40s"), Split(cfg=2))
    assert hints(server, Settings()) == []
    (hint,) = hints(replace(server, split=Split(sequence=2)), Settings())
    assert hint.startswith("CFG parallel 2 (--cfg-parallel-size 2) in place of Ulysses 2")
    (hint,) = hints(replace(server, job=Job(832, 480, 81)), Settings())
    assert "--ulysses-degree 2" in hint
    alone = replace(server, split=Split())
    assert hints(alone, Settings(resident=0)) == []
    (hint,) = hints(alone, Settings(resident=0, pack=False, lockstep=False))
    assert "leaving out --chunkflow-pack and --chunkflow-lockstep" in hint


@pytest.mark.parametrize(
    ("change", "level", "message"),
    [
        ({}, logging.INFO, "(--cfg-parallel-size 2) in place of Ulysses 2 would run"),
        ({"gpu": "Some GPU"}, logging.INFO, "no preset for Some GPU"),
        ({"dit": "SanaTransformer2DModel"}, logging.INFO, "cost model only for"),
        ({"tp_size": 2}, logging.INFO, "tensor parallelism"),
        ({"nnodes": 2}, logging.INFO, "network's speed"),
        ({"sp_degree": None}, logging.WARNING, "serves as asked"),
        ({"sp_degree": 1}, None, None),
    ],
)
def test_start_up_survives_whatever_it_serves(
    tiny_model, caplog, monkeypatch, change, level, message
):
    import torch

    from sglang_chunkflow.integration import hints as server_hints

    args = SimpleNamespace(tp_size=1, ring_degree=1, nnodes=1, sp_degree=2, kv_gather_degree=1)
    vars(args).update(enable_cfg_parallel=False, cfg_parallel_degree=1, backend="auto")
    vars(args).update(model_path=str(tiny_model("wan")), model_id=None, **change)
    device = SimpleNamespace(name=change.get("gpu", "NVIDIA L40S"), free_bytes=lambda: 40 * GIB)
    rank = SimpleNamespace(server_args=args, settings=Settings(), device=device)
    rank.activation = SimpleNamespace(exchange=None)
    rank._collectives_cross_host_link = lambda: True
    dit = type(change.get("dit", WAN_CONFIG["_class_name"]), (torch.nn.Module,), {})()
    dit.hf_config = PRESETS["wan-14b"].config
    worker = SimpleNamespace(pipeline=SimpleNamespace(modules={"transformer": dit}))
    monkeypatch.setattr(server_hints.probes, "rough_link_bytes_per_s", lambda _: 25e9)
    with caplog.at_level(logging.INFO, server_hints.logger.name):
        server_hints.log_hints(rank, SimpleNamespace(worker=worker))
    logged = [record for record in caplog.records if record.name == server_hints.logger.name]
    assert [record.levelno for record in logged] == ([level] if level else [])
    assert all(message in record.getMessage() for record in logged)


def test_no_row_is_both_faster_and_smaller_than_the_chosen_one(plan):
    answer = plan("hunyuan-video", "--hardware=l40s", "--num-gpus=16")
    chosen = answer["chosen"]
    smaller = [row for row in answer["curve"] if row["weight_bytes"] < chosen["weight_bytes"]]
    assert smaller and all(row["step_ms"] > chosen["step_ms"] for row in smaller)


def test_a_request_whose_activations_exceed_the_card_does_not_fit(plan):
    assert not plan("wan-14b", "--hardware=3060", "--size=1080p")["chosen"]["fits"]


@pytest.mark.parametrize(
    ("size", "warns"), [("256x256x1", True), ("832x448x37", True), ("1280x704x41", False)]
)
def test_a_step_that_launches_may_set_is_called_a_guess(plan, size, warns):
    answer = plan(f"wan-5b --size {size} --hardware h100-sxm --gpu-memory 24GiB")
    assert any("CPUs differ" in warning for warning in answer["warnings"]) == warns
