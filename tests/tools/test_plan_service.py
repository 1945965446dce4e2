"""`chunkflow plan --concurrency`."""

import argparse

import pytest

from sglang_chunkflow import settings

SLOW_LINK = "flux --gpu 4070 --link 6 --size 512x512 --steps 20"


def ways(answer):
    """Each layout's chosen way, by its number of replicas."""
    return {
        layout["replicas"]: next((w for w in layout["ways"] if w["way"] == layout["way"]), None)
        for layout in answer["service"]["layouts"]
    }


def test_many_clients_get_replicas_and_one_gets_all_the_gpus(plan):
    line = "flux --gpu l40s --gpus 4 --concurrency"
    many, one = plan(f"{line} 8"), plan(f"{line} 1")
    assert (many["service"]["replicas"], one["service"]["replicas"]) == (4, 1)
    replicas, split = ways(many)[4], ways(many)[1]
    assert "--num-gpus 4 --dp-size 4" in replicas["command"] and "--dp-size" not in split["command"]
    assert split["requests_per_s"] < 0.7 * replicas["requests_per_s"]
    # A replica works all the time, and each of its two clients waits for the other.
    assert replicas["requests_per_s"] == pytest.approx(4 / replicas["alone_s"], rel=0.001)
    assert replicas["latency_s"] == pytest.approx(2 * replicas["alone_s"], rel=0.001)
    assert ways(one)[4]["requests_per_s"] == pytest.approx(1 / replicas["alone_s"], rel=0.001)


def test_requests_share_fetches_until_compute_is_the_limit(plan):
    answer = plan(f"{SLOW_LINK} --concurrency 8")
    shared = ways(answer)[1]
    assert shared["flags"][-1] == "--chunkflow"
    assert 1 < shared["together"] < 8 and shared["limit"] == "compute"
    assert "timed on FLUX" in answer["warnings"][-1]
    in_turn = ways(plan(f"{SLOW_LINK} --concurrency 8 --chunkflow-concurrency 1"))[1]
    assert in_turn["together"] == 1 and shared["requests_per_s"] > 2 * in_turn["requests_per_s"]
    compute_s = 20 * answer["no_offload"]["step_ms"] / 1e3
    assert shared["requests_per_s"] < 1 / compute_s


@pytest.mark.parametrize(
    ("line", "together", "value"),
    [
        (f"{SLOW_LINK} --concurrency 2", 2, "--chunkflow"),
        (f"{SLOW_LINK} --concurrency 8 --chunkflow-concurrency 5", 5, "5"),
        (f"{SLOW_LINK} --concurrency 2 --chunkflow-concurrency auto", 2, "--chunkflow"),
        (f"{SLOW_LINK} --concurrency 8 --chunkflow-slice on", 1, "on"),
        (f"{SLOW_LINK} --concurrency 8 --guidance on --chunkflow-lockstep off", 1, "off"),
        (f"{SLOW_LINK} --concurrency 2 --gpus 2", 2, "--chunkflow"),
        (f"{SLOW_LINK} --concurrency 2 --gpus 2 --chunkflow-exchange v-first", 1, "v-first"),
        ("flux2 --gpu 4090 --link 6 --size 512x512 --concurrency 8", 1, "--chunkflow"),
    ],
)
def test_sharing_is_as_the_clients_the_flag_and_the_server_allow(plan, line, together, value):
    way = ways(plan(line))[1]
    assert (way["way"], way["together"], way["flags"][-1]) == ("chunkflow", together, value)


def test_replicas_share_their_hosts_ram(plan):
    line = "wan-14b --gpu l40s --gpus 4 --size 832x480x81 --concurrency 4 --chunkflow-memory 8g"
    ample, tight = (plan(f"{line} --ram {ram}")["service"]["layouts"][0] for ram in ("256g", "64g"))
    stock, ours = ample["ways"]
    assert stock["host_bytes"] > 2.5 * ours["host_bytes"]
    assert (ample["way"], tight["way"]) == ("stock", "chunkflow")


def test_layouts_that_do_not_run_are_shown_and_passed_over(printed):
    text = printed("wan-14b --gpu 4060 --size 1280x720x161 --gpus 16 --concurrency 2")
    assert "2 replicas of 8 GPUs" in text and text.count("  -   does not fit") == 3
    assert "behind a load balancer" in text and "--num-gpus 8 " in text and "--nnodes" not in text
    assert "refused" in printed(
        "flux --gpu l4 --gpus 2 --concurrency 2 --chunkflow-exchange v-first"
    )
    assert printed("wan-14b --gpu 4060 --size 1080p --concurrency 2").startswith("It does not run")


def test_sglang_knows_every_flag_that_is_advised(plan):
    from sglang.multimodal_gen.runtime.server_args import ServerArgs

    parser = argparse.ArgumentParser(conflict_handler="resolve")
    ServerArgs.add_cli_args(parser)
    settings.add_flags(parser)
    seen = set()
    for line in (
        "flux --gpu l40s --gpus 2 --quantization fp8",
        "flux --gpu l4 --gpus 2",
        SLOW_LINK,
    ):
        for layout in plan(f"{line} --concurrency 4")["service"]["layouts"]:
            for way in layout["ways"]:
                args = parser.parse_args(way["flags"])
                assert args.dp_size == layout["replicas"]
                seen.add(way["way"])
    assert len(seen) == 3
