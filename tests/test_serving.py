"""The main promise, through real servers and HTTP: the same bytes with and without ChunkFlow."""

import ipaddress
import json
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
from servers import ON_GPU, TWO_RANKS, environment, model_flags, outputs, running, two_requests

from sglang_chunkflow.lab.client import ServerError

pytestmark = pytest.mark.server

SHARES = ("0", "0.4", "1")
FAMILIES = [
    pytest.param(family, marks=pytest.mark.xdist_group(family))
    for family in ("wan", "flux", "hunyuan")
]
only_wan = pytest.mark.parametrize("served", FAMILIES[:1], indirect=True)
each_family = pytest.mark.parametrize("served", FAMILIES, indirect=True)


@pytest.fixture(scope="module")
def served(request, tiny_model, tmp_path_factory):
    family, logs = request.param, tmp_path_factory.mktemp(f"{request.param}-logs")
    model, config = model_flags(tiny_model(family)), logs / "config.json"
    options = {"chunkflow": True, "chunkflow-resident": "40 %", "chunkflow_chunk_size": "256 KiB"}
    config.write_text(json.dumps(options), encoding="utf-8-sig")
    specs = {
        "resident": (model, environment()),
        "0": ([*model, "--chunkflow", "--chunkflow-resident", "0"], environment("failing_prompt")),
        "0.4": ([*model, "--config", str(config)], environment(measure=False)),
        "1": ([*model, "--chunkflow", "--chunkflow-resident=1"], environment()),
    }
    with running(specs, logs) as servers:
        requests = two_requests(family)
        yield SimpleNamespace(
            servers=servers, requests=requests, results=outputs(servers, requests)
        )


def assert_identical(results, reference):
    assert reference[0][0] != reference[1][0]
    for (file, ranks), (expected_file, expected_ranks) in zip(results, reference, strict=True):
        assert file == expected_file
        expected = expected_ranks[0].measured
        assert expected.latents_sha256 and expected.latents_finite
        if ranks[0].measured:  # A video codec could hide a difference; latents cannot.
            assert ranks[0].measured.latents_sha256 == expected.latents_sha256


@each_family
@pytest.mark.parametrize("share", SHARES)
def test_bytes_equal_no_offload(served, share):
    assert_identical(served.results[share], served.results["resident"])


@each_family
@pytest.mark.parametrize("share", SHARES)
def test_stats_account_for_every_byte(served, share):
    (stats,) = served.results[share][-1][1]
    passes = 2 if len(stats.block_lists) == 1 else 1  # Wan runs guidance as two passes.
    assert stats.active
    assert stats.host_bytes == pytest.approx(sum(b.nbytes for b in stats.block_lists), rel=2e-3)
    assert float(share) - 0.01 <= stats.resident_bytes / stats.host_bytes <= float(share)
    assert stats.streamed_bytes_per_step == passes * (stats.host_bytes - stats.resident_bytes)
    assert stats.wire_bytes_per_step == stats.streamed_bytes_per_step
    assert stats.weight_bytes == stats.fixed_bytes + stats.resident_bytes + stats.buffer_bytes
    assert stats.idle_bytes <= stats.fixed_bytes + stats.resident_bytes
    assert (stats.buffer_bytes == 0) == (share == "1")
    assert (stats.on_demand_loads, stats.pauses) == (0, 0)


@only_wan
def test_config_file_sets_the_chunk_size(served):
    assert served.results["0.4"][0][1][0].chunk_bytes == 256 * 1024


@only_wan
def test_server_without_the_flag_is_inactive(served):
    (stats,) = served.results["resident"][-1][1]
    assert (stats.active, stats.host_bytes, stats.buffer_bytes) == (False, 0, 0)


@only_wan
def test_request_after_a_fault_inside_a_block_is_right(served):
    client = served.servers["0"].client
    with pytest.raises(ServerError, match="injected fault"):
        client.generate(replace(served.requests[0], prompt="fail"))
    (stats,) = client.stats()
    assert stats.idle_bytes == stats.fixed_bytes
    assert client.generate(served.requests[0]) == served.results["resident"][0][0]


@only_wan
def test_lora_and_weight_updates_are_refused_and_change_nothing(served, tiny_model):
    client = served.servers["0.4"].client
    for route, body, feature in (
        ("/v1/set_lora", {"lora_nickname": "a", "lora_path": str(tiny_model("wan"))}, "LoRA"),
        ("/v1/merge_lora_weights", {}, "LoRA"),
        ("/v1/unmerge_lora_weights", {}, "LoRA"),
        ("/update_weights_from_disk", {"model_path": str(tiny_model("wan"))}, "weight updates"),
        ("/update_weights_from_tensor", {"serialized_named_tensors": ["x"]}, "weight updates"),
    ):
        reply = client.http.post(route, json=body)
        assert reply.is_error
        assert f"ChunkFlow does not support {feature}" in reply.text
    assert client.generate(served.requests[0]) == served.results["resident"][0][0]


@only_wan
def test_weights_read_back_as_without_offload(served):
    ours, resident = (
        served.servers[name].client.http.post("/get_weights_checksum", json={}).json()
        for name in ("0.4", "resident")
    )
    assert len(ours["transformer"]) == 64
    assert ours["transformer"] == resident["transformer"]


@only_wan
def test_stats_route_has_the_apps_access_rules(served):
    http = served.servers["0"].client.http
    ours, stock = (
        http.get(route, headers={"Origin": "http://localhost"}).headers
        for route in ("/v1/chunkflow/stats", "/v1/models")
    )
    assert ours["access-control-allow-origin"] == stock["access-control-allow-origin"]
    assert http.post("/v1/chunkflow/stats").status_code == 405


def assert_on_loopback(server):
    listening = [
        connection.laddr
        for process in server.processes()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert listening
    assert [a for a in listening if not ipaddress.ip_address(a.ip).is_loopback] == []


@pytest.mark.parametrize(
    "family",
    ["wan", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("flux", "hunyuan"))],
)
def test_two_ulysses_ranks(family, tiny_model, tmp_path):
    flags = [*model_flags(tiny_model(family)), *TWO_RANKS]
    variables = environment("one_gpu") if torch.cuda.device_count() == 1 else environment()
    ours = [*flags, "--chunkflow", "--chunkflow-resident", "0.4"]
    if ON_GPU:  # `auto` would not pause on NVLink.
        ours += ["--chunkflow-yield", "on"]
    if torch.cuda.device_count() == 1:
        variables["SGLANG_DIFFUSION_IPC_A2A"] = "0"
    specs = {"resident": (flags, variables), "ours": (ours, variables)}
    requests, results = two_requests(family), {}
    # Idle ranks spin, so on a CPU the servers take turns.
    for names in [list(specs)] if ON_GPU else [[name] for name in specs]:
        with running({name: specs[name] for name in names}, tmp_path) as servers:
            results |= outputs(servers, requests)
            for server in servers.values():
                assert_on_loopback(server)

    assert_identical(results["ours"], results["resident"])
    (_, first), (_, last) = results["ours"]
    assert [(rank.rank, rank.active) for rank in last] == [(0, True), (1, True)]
    blocks = sum(entry.blocks for entry in last[0].block_lists)
    for before, after in zip(first, last, strict=True):
        # An exchange on each side of every block's attention, at the least.
        assert after.pauses - before.pauses >= 2 * blocks * requests[1].steps
    assert last[0].pauses == last[1].pauses
