"""What `chunkflow doctor` says of hosts with given facts."""

import json
from dataclasses import replace

import pytest

from sglang_chunkflow.cli.main import main
from sglang_chunkflow.device.nvml import Pcie
from sglang_chunkflow.integration.inspection import Hooks
from sglang_chunkflow.tools.doctor import gather
from sglang_chunkflow.tools.doctor.facts import (
    Facts,
    Gpu,
    GpuSurvey,
    Memory,
    NumaNode,
    Pair,
    PinTrial,
    Software,
)
from sglang_chunkflow.tools.doctor.verdict import as_text, judge
from sglang_chunkflow.units import GIB, MIB

PACKAGES = {"sglang": "0.5.23", "torch": "2.14.1+cu130", "triton": "3.8.0", "greenlet": "3.5"}
FIRST = Gpu(
    0, "H100", 80 * GIB, "0000:18:00.0", 0, 79 * GIB, Pcie(5, 16, 5), 55e9, 12e9, 30e9, 54e9
)
SECOND = replace(FIRST, index=1, numa_node=1)
HEALTHY = Facts(
    Software("3.12.3", PACKAGES, "2.14.1", numactl=True),
    Memory(512 * GIB, 500 * GIB, 2, None, 8 * MIB, 64 * GIB),
    (NumaNode(0, (0, 1)), NumaNode(1, (2, 3))),
    Hooks("0.5.23", 1, None, 37, {}, None, True, True, nearest_release="0.5.23"),
    GpuSurvey(
        "13.0",
        "580.1",
        2,
        None,
        (FIRST, SECOND),
        (Pair(0, 1, peer_access=True, nvlink=True),),
        PinTrial(4 * GIB, 4 * GIB, 1.0),
    ),
)


def host(part, base=HEALTHY, **changes):
    return replace(base, **{part: replace(getattr(base, part), **changes)})


def second(**changes):
    return host("hardware", gpus=(FIRST, replace(SECOND, **changes)))


def packages(**changes):
    return host("software", packages={**PACKAGES, **changes})


def linked(**pair):
    return host("hardware", pairs=(Pair(0, 1, **pair),))


NO_GPU = host("hardware", gpus=(), pairs=(), pin_trial=None, driver=None, driver_gpus=None)
HIDDEN_GPU = host("hardware", NO_GPU, driver="535.1", driver_gpus=1)
SHORT_PIN = host("hardware", pin_trial=PinTrial(4 * GIB, GIB, 1.0))
CAPPED = host("memory", available_bytes=60 * GIB, cgroup_limit_bytes=64 * GIB)
GEN_3 = second(pcie=Pcie(3, 16, 3), pinned_bytes_per_s=12e9)
FLAWS = [
    (host("hooks", sglang_version="0.6.0", differing=("m:A.b",)), "problem versions", "uses: A.b."),
    (host("hooks", differing=("m:A.b", "m:c")), "limit versions", "uses: A.b, c."),
    (packages(greenlet=None), "problem versions", "pip install greenlet"),
    (packages(triton=None), "problem versions", "triton is not installed"),
    (packages(torch="2.11.0"), "limit versions", "asks for torch 2.14.1"),
    (host("hooks", entry_points=0, load_error="x"), "problem hooks", "pip install ."),
    (host("hooks", entry_points=2), "problem hooks", "2 packages"),
    (host("hooks", allowed_plugins=("a",)), "problem hooks", "SGLANG_PLUGINS=a,chunkflow"),
    (host("hooks", unresolved={"a.b": "gone"}), "problem hooks", "1 of 37"),
    (host("hooks", load_error="boom"), "problem hooks", "boom"),
    (replace(HEALTHY, hooks=None, hooks_error="no libGL"), "problem hooks", "no libGL"),
    (host("hardware", kernel_error="no cc"), "problem gpu", "--chunkflow-pack off"),
    (second(error="out of memory"), "limit gpu", "GPU 1 failed"),
    (second(free_bytes=20 * GIB), "limit gpu", "75% of GPU 1"),
    (GEN_3, "limit link", "833 ms"),
    (second(pcie=Pcie(4, 16, 5), pinned_bytes_per_s=26e9), "limit pcie", "can do 5.0"),
    (second(pcie=Pcie(5, 8, 5), pinned_bytes_per_s=26e9), "limit pcie", "50% of a full"),
    (second(pinned_bytes_per_s=26e9), "limit pcie", "only 41% of its 63.0 GB/s"),
    (second(pcie=Pcie(1, 1, 5)), "unchecked pcie", "Trust the measurement"),
    (second(pcie=None), "unchecked pcie", "Neither NVML nor /sys"),
    (second(together_bytes_per_s=27.5e9), "limit uplink", "GPU 1 to 50%"),
    (linked(peer_access=True, nvlink=False), "limit topology", "share PCIe"),
    (linked(peer_access=False, nvlink=False), "limit topology", "through host memory"),
    (linked(peer_access=True, nvlink=None), "unchecked topology", "unknown"),
    (second(unified_memory=True), "problem memory", "GPU 1 (H100) has unified memory"),
    (CAPPED, "limit memory", "fit in 30.0 GiB"),
    (CAPPED, "limit memory", "docker run --memory"),
    (host("memory", available_bytes=GIB), "limit memory", "add host memory"),
    (host("memory", cgroup_version=None), "unchecked memory", "cgroup"),
    (host("memory", available_bytes=None), "unchecked memory", "/proc/meminfo"),
    (SHORT_PIN, "limit pinning", "ulimit -l unlimited"),
    (host("memory", SHORT_PIN, lock_limit_bytes=None), "limit pinning", "sandbox"),
    (host("memory", shm_free_bytes=64 * MIB), "limit shm", "--shm-size"),
    (host("software", numactl=False), "limit numa", "--numa-node 0 1"),
    (host("hooks", auto_numa_bind=False), "limit numa", "copies run at 55%"),
    (replace(HEALTHY, numa_nodes=(NumaNode(0, (0,)), NumaNode(1, ()))), "limit numa", "cpuset"),
    (replace(HEALTHY, numa_nodes=None), "unchecked numa", "/sys"),
    (second(numa_node=None), "unchecked numa", "GPU 1"),
]


def flaws(facts):
    return {f"{found.level} {found.check}" for found in judge(facts) if found.level != "ok"}


def said(facts):
    return " ".join(as_text(facts, judge(facts)).split())


@pytest.mark.parametrize(
    "facts",
    [
        HEALTHY,
        host("hooks", allowed_plugins=("a", "chunkflow")),
        host("memory", host("hardware", gpus=(FIRST,), pairs=()), shm_free_bytes=64 * MIB),
        replace(host("software", numactl=False), numa_nodes=(NumaNode(0, (0,)),)),
    ],
)
def test_healthy_host_is_left_alone(facts):
    assert flaws(facts) == set()
    assert "| 0 | H100 | 80 | 5.0 x16 | 0 | 55.0 | 12.0 | 54.0 |" in said(facts)


@pytest.mark.parametrize(("facts", "flaw", "words"), FLAWS, ids=[row[2] for row in FLAWS])
def test_one_flaw_is_named_alone(facts, flaw, words):
    assert flaws(facts) == {flaw}
    assert words in said(facts)
    assert all(found.advice for found in judge(facts) if found.level in ("limit", "problem"))


@pytest.mark.parametrize(
    ("facts", "status", "words"),
    [
        (HEALTHY, 0, "can serve here. Nothing holds"),
        (GEN_3, 0, "within those limits"),
        (NO_GPU, 0, "There is no NVIDIA GPU"),
        (HIDDEN_GPU, 1, "that the driver runs CUDA 13.0"),
        (host("hardware", HIDDEN_GPU, torch_cuda=None), 1, "built without CUDA"),
        (host("hardware", gpus=(replace(FIRST, error="busy"),), pairs=()), 1, "busy"),
        (replace(HEALTHY, hardware=None, hardware_error="it died"), 1, "it died"),
        (replace(packages(sglang=None), hooks=None), 1, "The hooks need SGLang"),
    ],
)
def test_exit_status_and_json_agree(facts, status, words, monkeypatch, capsys):
    monkeypatch.setattr(gather, "gather", lambda *_: facts)
    assert main(["doctor"]) == status
    assert words in " ".join(capsys.readouterr().out.split())
    assert main(["doctor", "--json"]) == status
    saved = json.loads(capsys.readouterr().out)
    assert (saved["format"], saved["version"]) == ("chunkflow-doctor", 1)
    assert saved["can_serve"] is (status == 0)
    assert saved["findings"][0].keys() == {"check", "level", "message", "advice"}


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        (HEALTHY, "on each of 2 NUMA nodes. As packed, it must fit in 250.0 GiB"),
        (second(numa_node=0), "one copy of the DiT. As packed, it must fit in 500.0 GiB"),
        (host("hooks", auto_numa_bind=False), "must fit in 500.0 GiB"),
        (replace(HEALTHY, numa_nodes=None), "must fit in 500.0 GiB"),
    ],
)
def test_ranks_need_one_host_copy_for_each_node_that_they_are_bound_to(facts, words):
    assert words in said(facts)


def test_sharding_is_offered_only_where_nvlink_works():
    assert "split each fetch over NVLink" in said(GEN_3)
    for pair in (Pair(0, 1, True, nvlink=False), Pair(0, 1, peer_access=False, nvlink=True)):
        words = said(host("hardware", GEN_3, pairs=(pair,)))
        assert "NVLink" not in words and "1/N" not in words


def test_two_phases_are_offered_across_islands_of_nvlink():
    pairs = tuple(Pair(a, b, True, nvlink=a // 2 == b // 2) for b in range(4) for a in range(b))
    assert "--chunkflow-exchange topology" in said(host("hardware", pairs=pairs))
    assert "--chunkflow-exchange" not in said(HEALTHY)


def test_an_error_cannot_steer_the_terminal():
    assert "\x1b" not in said(second(error="\x1b[2J"))
