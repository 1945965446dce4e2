"""The verdict that `chunkflow plan` starts with."""

import re

import pytest

from sglang_chunkflow.units import GIB, parse_size


@pytest.fixture
def verdict(plan):
    return lambda line: plan(line)["verdict"]


@pytest.mark.parametrize(
    ("line", "first", "gain", "last"),
    [
        ("flux --gpu l40s", "without", "whole model fits", "--performance-mode speed"),
        ("flux --gpu 5090", "without", "the DiT fits", "--layerwise-offload-components text_"),
        ("wan-14b --gpu 4090", "without", "stock offload is as fast", "dit,text_encoder"),
        ("wan-14b --gpu 4090 --ram 32GB", "with", "GiB of RAM, and has 29.8", "--chunkflow"),
        ("wan-14b --gpu 3060", "with", "does not run: denoising needs", "--chunkflow"),
        ("flux --gpu h200 --chunkflow-gpu-memory 16g", "with", "x the speed of", "--chunkflow"),
        ("flux --gpu h200 --chunkflow-resident 0", "with", "x the speed of", "--chunkflow"),
    ],
)
def test_it_starts_with_the_verdict_and_ends_with_that_command(printed, line, first, gain, last):
    lines = printed(line).splitlines()
    assert lines[0].startswith(f"It runs {first} ChunkFlow, in ") and gain in lines[5]
    assert last in lines[-1] and ("--chunkflow" in lines[-1]) == (first == "with")
    assert max(map(len, lines[:6])) <= 100


def test_stock_needs_the_ram_to_convert_all_of_wans_weights(verdict):
    found = verdict("wan-a14b --gpu 4090 --ram 64GB --size 480p")
    stock = found["ways"][1]
    assert found["way"] == "chunkflow" and stock["shortages"][0]["stage"] == "loading"
    assert stock["resident_share"] > 0 and stock["host_bytes"] > 64 * GIB


def test_a_cap_on_host_memory_holds_for_stock_too(verdict):
    line = "flux --gpu 3060 --chunkflow-host-memory"
    assert [verdict(f"{line} {cap}")["way"] for cap in ("8g", "24g")] == ["chunkflow", "stock"]


def test_stock_is_told_to_stream_an_image_encoder(verdict):
    assert "dit,text_encoder,image_encoder" in verdict("wan-i2v-14b --gpu 4090")["ways"][1]["flags"]


def test_steps_change_only_the_denoising(verdict):
    four, eight = (verdict(f"flux --gpu l4 --steps {n}")["ways"][1] for n in (4, 8))
    assert eight["seconds"] - four["seconds"] == pytest.approx(four["denoise_s"], abs=0.003)
    stages = (four[key] for key in ("encode_s", "denoise_s", "decode_s", "file_s"))
    assert sum(stages) == pytest.approx(four["seconds"], abs=0.003)


@pytest.mark.parametrize(
    ("line", "memory", "kinds"),
    [
        ("wan-14b --gpu 4060 --size 1080p", "gpu", ["--size", "--gpu-memory"]),
        (
            "wan-14b --gpu 4060 --size 1280x720x241",
            "gpu",
            ["--size", "--size", "--gpu-m", "--num-gpus"],
        ),
        ("wan-14b --gpu 4090 --ram 6g --size 480p", "host", ["--host-memory"]),
        ("wan-14b --gpu 4060 --ram 6g --size 1080p", "gpu", ["--size", "--gpu-memory"]),
        ("ltx-2 --gpu 3060 --ram 32g", "gpu", ["--size", "--size", "--gpu-memory"]),
        ("flux --gpu 4060 --batch 8", "gpu", ["--batch", "--size", "--gpu-memory"]),
        ("wan-14b --gpu 3060 --chunkflow-slice off", "gpu", ["--chunkflow-slice", "--size", "--g"]),
        ("wan-14b --gpu l4 --chunkflow-gpu-memory 4g", "gpu", ["--chunkflow-gpu-m", "--size"]),
    ],
)
def test_each_change_that_is_named_makes_it_run(verdict, printed, line, memory, kinds):
    found = verdict(line)
    assert not found["runs"] and found["ways"][2]["shortages"][0]["memory"] == memory
    changes = [change["flags"] for change in found["changes"]]
    assert all(change.startswith(kind) for change, kind in zip(changes, kinds, strict=True))
    assert all(verdict(f"{line} {change}")["ways"][2]["runs"] for change in changes)
    text = printed(line)
    assert text.startswith("It does not run") and changes[0] in text and "sglang serve" not in text
    assert "fits only in slices" not in text and "chosen\n" not in text.partition("Step time")[2]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("ltx-2 --gpu 3060 --ram 32g", "and has 11.0.\nAlso, loading needs 5"),
        ("wan-a14b --gpu 4090 --ram 32g", "and has 22.1.\n          Also, "),
        ("wan-a14b --gpu 4090 --ram 32g", "fills all but 1 GiB of RAM"),
        ("flux --gpu 3060 --chunkflow-host-memory 8g", "of RAM, and the cap is 8.0"),
        ("hunyuan --gpu 3060", " h) from prompt to file"),
        ("hunyuan --gpu 3060", "also pay for slices"),
    ],
)
def test_it_names_each_limit(printed, line, words):
    assert words in printed(line)


def test_a_change_is_the_least_that_works(verdict):
    line = "wan-14b --gpu 4060 --size 1280x720x241"
    shorter, _, larger, _ = (change["flags"] for change in verdict(line)["changes"])
    frames, gib = int(shorter.rpartition("x")[2]), parse_size(larger.split()[1]) // GIB
    assert not verdict(f"wan-14b --gpu 4060 --size 1280x720x{frames + 4}")["runs"]
    assert not verdict(f"{line} --gpu-memory {gib - 1}g")["runs"]


def test_weights_are_capped_where_the_vae_needs_the_hosts_memory(verdict):
    line = "wan-14b --gpu 3060 --ram 24g"
    ours = verdict(line)["ways"][2]
    assert ours["flags"][-2] == "--chunkflow-host-memory" and ours["host_bytes"] <= 23 * GIB
    assert verdict(f"{line} --size 480p")["ways"][2]["flags"][-1] == "--chunkflow"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ram 32", "with its unit"),
        ("--gpu-memory lots", "expected a size"),
        ("--disk fast", "expected a speed"),
        ("--gpu-memory 1g", "would run with --gpu-memory 8GiB"),
        ("--chunkflow-gpu-memory 1g", "Raise --chunkflow-gpu-memory"),
    ],
)
def test_bad_memory_is_refused(flags, message, refusal):
    assert message in refusal(f"wan-14b --gpu=l4 {flags}")


@pytest.mark.parametrize(
    ("line", "needs"),
    [
        ("--gpu 4090", r"--chunkflow\."),
        ("--gpu 4070", None),
        ("--gpu 4060", r"a smaller picture \(--size \w+\)\."),
        ("--gpu 4070 --ram 24GiB", r"--chunkflow-host-memory \d+MiB\."),
        ("--gpu 4080 --ram 32GiB --chunkflow-slice off", r".*\(--chunkflow-slice auto\)\."),
        ("--gpu 4060 --size 832x480x17 --chunkflow-resident 0.3", r".*-resident auto\)\."),
    ],
)
def test_a_command_says_what_it_lacks_for_wans_larger_vae(plan, line, needs):
    size = "" if "--size" in line else "--size 1280x720x17"
    warnings = plan(f"wan-14b {size} {line}")["warnings"]
    found = [text.rpartition("it needs ")[2] for text in warnings if "0.5.23" in text]
    assert [bool(re.fullmatch(needs, text)) for text in found] == [True] * bool(needs)


@pytest.mark.parametrize(
    ("line", "words", "is_given"),
    [
        ("wan-14b --gpu h100-sxm --size 1280x720x17", "On SGLang 0.5.23", False),
        ("qwen-image --gpu 3090 --size 1328x1328", "attention mask", True),
        ("qwen-image --gpu 3090 --size 1328x1328 --guidance off", "attention mask", False),
        ("qwen-image --gpu h200 --size 1328x1328", "attention mask", False),
    ],
)
def test_a_command_without_chunkflow_says_where_it_may_not_do(plan, line, words, is_given):
    answer = plan(line)
    assert answer["verdict"]["way"] in ("stock", "no offload")
    assert any(words in warning for warning in answer["warnings"]) == is_given
