"""`--enable-torch-compile` through real servers, against compiled stock offload."""

import re
from collections import Counter
from dataclasses import replace

import pytest
from support.served_outputs import assert_identical
from support.servers import TWO_RANKS, environment, model_flags, outputs, running, two_requests

pytestmark = [pytest.mark.server, pytest.mark.thorough]

STOCK = ["--dit-layerwise-offload", "true"]
# On a GPU, `auto` would spend steps on trying lockstep off.
OURS = ["--chunkflow", "--chunkflow-resident=0.4", "--chunkflow-lockstep=on"]
TRACED = "logged_graphs eager_vae"


def compare(folder, logs, family, aids, *, flags=(), ours=(), two_sizes=False):
    """Our ranks' stats and graphs, once both have proved equal to stock's."""
    variables = environment(ranks=2 if "--num-gpus" in flags else 1)
    variables |= {"TEST_AIDS": aids, "SGLANG_TORCH_COMPILE_MODE": "default"}
    flags = [*model_flags(folder), "--enable-torch-compile", "true", *flags]
    specs = {"stock": ([*flags, *STOCK], variables), "ours": ([*flags, *OURS, *ours], variables)}
    first, second = two_requests(family)
    # A second size makes SGLang's graphs dynamic, some only when the first size comes again.
    early = [first, second, first] if two_sizes else [first]
    late = [replace(second if two_sizes else first, seed=3)]
    with running(specs, logs) as servers:
        before = outputs(servers, early)
        graphs, stock_graphs = graphs_of(servers["ours"]), graphs_of(servers["stock"])
        after = outputs(servers, late)
        assert graphs_of(servers["ours"]) == graphs
    assert_identical(before["ours"] + after["ours"], before["stock"] + after["stock"])
    # Stock moves the weights of FP32 norms, so it also compiles their casts, of two calls each.
    assert not graphs - stock_graphs and {calls for calls, _ in stock_graphs - graphs} <= {"2"}
    return after["ours"][0][1], graphs


def graphs_of(server):
    return Counter(re.findall(r"GRAPH (\d+) (\d+)", server.log.read_text()))


def test_wan_compiles_to_stocks_graphs(tiny_model, tmp_path):
    (stats,), graphs = compare(tiny_model("wan"), tmp_path, "wan", TRACED, two_sizes=True)
    assert graphs and stats.lockstep and stats.packed and stats.cache_bytes == 0


def test_two_ranks_pause_inside_their_graphs(tiny_model, tmp_path):
    flags, ours = [*TWO_RANKS, "--regional-compile", "true"], ["--chunkflow-yield=on"]
    ranks, graphs = compare(tiny_model("wan"), tmp_path, "wan", TRACED, flags=flags, ours=ours)
    # Two requests of two steps and two branches, and an exchange on each side of attention.
    least = 2 * 2 * 2 * 2 * ranks[0].block_lists[0].blocks
    assert graphs and ranks[0].pauses == ranks[1].pauses >= least


def test_with_inductor(tiny_model, tmp_path):
    (stats,), _ = compare(tiny_model("wan"), tmp_path, "wan", "eager_vae")
    assert stats.active and stats.wire_bytes_per_step > 0
