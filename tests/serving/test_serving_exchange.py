"""`--chunkflow-exchange` through real servers. With one GPU, their ranks share it over NCCL."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
from support.servers import environment, model_flags, outputs, running, ulysses_requests

from sglang_chunkflow.tools.client import ServerError, Shape

pytestmark = [pytest.mark.server, pytest.mark.xdist_group("exchange")]

FAMILIES = ["wan", *(pytest.param(f, marks=pytest.mark.thorough) for f in ("flux", "hunyuan"))]


@pytest.fixture(scope="module")
def serve(tiny_model, tmp_path_factory):
    @contextmanager
    def serve(family, ranks, flags="", *faults, measure=True):
        variables = environment(*faults, measure=measure, ranks=ranks)
        common = f"--num-gpus {ranks} --ulysses-degree {ranks}"
        spec = [*model_flags(tiny_model(family)), *common.split(), *flags.split()], variables
        with running({"server": spec}, tmp_path_factory.mktemp("logs")) as servers:
            yield servers["server"]

    return serve


def ask(server, requests):
    return outputs({"server": server}, requests)["server"]


def requests_of(family):
    requests = ulysses_requests(family)
    return [requests[name] for name in ("first", "second", "large") if name in requests]


@pytest.fixture(scope="module")
def stock(ulysses_reference):
    return lambda family: [ulysses_reference(family)[request] for request in requests_of(family)]


def fingerprint(result):
    file, (first, *_) = result
    assert first.measured.latents_finite
    return file, first.measured.latents_sha256


@pytest.mark.parametrize("family", FAMILIES)
def test_v_first_under_offload_gives_stock_bytes(serve, stock, family):
    expected = list(map(fingerprint, stock(family)))
    flags = "--chunkflow --chunkflow-resident 0.4 --chunkflow-yield on --chunkflow-lockstep on"
    flags += " --chunkflow-shard on --chunkflow-exchange v-first,topology"
    with serve(family, 2, flags) as server:
        *results, again = ask(server, [*requests_of(family), requests_of(family)[0]])
        assert "nothing to split, as two phases need at least 4 ranks" in server.log.read_text()
    assert list(map(fingerprint, [*results, again])) == [*expected, expected[0]]
    for before, rank in zip(results[-1][1], again[1], strict=True):
        calls = 2 * (2 if family == "wan" else 1) * sum(entry.blocks for entry in rank.block_lists)
        assert (
            rank.shards == 2 and rank.lockstep == (family == "wan") and rank.exchange.groups is None
        )
        # HunyuanVideo's double-stream blocks send the text's V apart.
        assert rank.exchange.early_sends == calls * (1.5 if family == "hunyuan" else 1)
        assert rank.exchange.sent_bytes == rank.exchange.full_bytes > 0
        # Each call pauses for its early V, for Q and K, and for the output.
        assert rank.pauses - before.pauses >= 2 * calls + rank.exchange.early_sends
        assert rank.gate_escapes == before.gate_escapes


@pytest.mark.thorough
@pytest.mark.parametrize("family", FAMILIES)
def test_topology_without_offload_gives_stock_bytes_on_four_ranks(serve, family):
    with serve(family, 4) as server:
        expected = ask(server, requests_of(family))
    flags = "--chunkflow-exchange topology,v-first --chunkflow-topology-groups 0,2/1,3"
    with serve(family, 4, flags, measure=False) as server:
        results = ask(server, requests_of(family))
    assert [file for file, _ in results] == [file for file, _ in expected]
    for rank in results[0][1]:
        assert not rank.active and rank.exchange.groups == [[0, 2], [1, 3]]
        assert rank.exchange.two_phase_exchanges > 2 * rank.exchange.early_sends > 0


@pytest.mark.thorough
def test_v_major_stays_under_the_cap_and_forgets_each_request(serve, stock):
    small, _, large = requests_of("wan")
    exact = stock("wan")
    reference = exact[0][1][0]
    cap = reference.fixed_bytes  # With no offload that is the whole DiT.
    flags = f"--chunkflow --chunkflow-memory {cap} --chunkflow-pack off --chunkflow-lockstep on"
    flags += (
        " --chunkflow-exchange v-major --chunkflow-v-major-skip 50% --chunkflow-v-major-warmup 2"
    )
    with serve("wan", 2, flags, "failing_prompt") as server:
        in_warmup, first = ask(server, [small, large])
        with pytest.raises(ServerError, match=r"caches take .* needs --chunkflow-memory"):
            server.client.generate(replace(large, shape=Shape(512, 256, 9)))
        with pytest.raises(ServerError, match="injected fault"):
            server.client.generate(replace(large, prompt="fail second"))
        *_, second = ask(server, [replace(large, seed=4), large])
        assert "v-major is lossy" in server.log.read_text()

    assert fingerprint(in_warmup) == fingerprint(exact[0])
    assert fingerprint(first) == fingerprint(second)
    assert fingerprint(first)[1] != fingerprint(exact[2])[1]
    for roomy, rank in zip(in_warmup[1], second[1], strict=True):
        traffic = rank.exchange
        assert traffic.sent_bytes / traffic.full_bytes == pytest.approx(5 / 6, abs=0.002)
        # Four tensors, two branches and four blocks, of 216 tokens and 512 channels.
        assert rank.lockstep and traffic.cache_bytes == 4 * 2 * 4 * 216 * 512 * 2
        assert rank.weight_bytes + traffic.cache_bytes <= cap
        assert roomy.weight_bytes + traffic.cache_bytes > cap
