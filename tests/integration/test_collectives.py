"""Each of SGLang's collective paths runs with the gate shut.

The transports are fakes: one process has no peer, and the IPC path needs two GPUs with NVLink.
"""

import pkgutil
from types import SimpleNamespace

import pytest
import torch
from support import toy
from support.releases import only_on

from sglang_chunkflow.device.cpu import CpuDevice
from sglang_chunkflow.integration import plugin, targets, versions
from sglang_chunkflow.settings import Settings


@pytest.fixture
def gate(monkeypatch):
    """`gate.transport` stands in for a transport, and notes whether the gate was shut."""
    plugin.install({**targets.COLLECTIVES, **versions.current().SERVER})
    from sglang_chunkflow.integration import worker as ranks

    server_args = SimpleNamespace(enable_layerwise_nvtx_marker=False)
    rank = ranks.Worker(
        server_args, SimpleNamespace(settings=Settings(yielding=True), measured=False)
    )
    rank.device = CpuDevice()
    model = rank.start_streaming().add(
        [toy.host({"w": toy.parameter(torch.ones(8))}, rank.device)], 0
    )
    rank.streamer.enter(model, 0)
    monkeypatch.setattr(ranks, "_current", rank)
    gate, shut = rank.streamer.gate, []

    def transport(*args, **kwargs):
        shut.append(bool(gate._words[1]))
        return SimpleNamespace(wait=lambda: None)

    yield SimpleNamespace(transport=transport, shut=shut, gate=gate)
    assert not gate._words[1]


def sglang(name):
    return pkgutil.resolve_name(f"sglang.multimodal_gen.runtime.{name}")


@pytest.fixture
def usp(gate, monkeypatch):
    usp = sglang("layers.usp")
    group = SimpleNamespace(ulysses_group=object(), ulysses_shm_handle=None)
    monkeypatch.setattr(usp, "get_sp_group", lambda: group)
    monkeypatch.setattr(usp, "get_ulysses_parallel_world_size", lambda: 2)
    for name in ("all_to_all_single", "all_gather_into_tensor", "all_reduce", "broadcast"):
        monkeypatch.setattr(torch.distributed, name, gate.transport)
    return usp


X = torch.ones(1, 4, 2, 8)


@pytest.mark.parametrize(
    "call",
    [
        lambda usp: usp._usp_all_to_all_single(X),
        lambda usp: usp._usp_all_to_all_single_varlen(X, [32, 32], [32, 32]),
        lambda usp: usp._usp_all_gather(X),
    ],
)
def test_ulysses(gate, usp, call):
    call(usp)
    assert gate.shut == [True]


@pytest.mark.parametrize(
    "call",
    [
        lambda usp: usp._ipc_varlen_fast(X, [4, 4], 2, "input"),
        lambda usp: usp._ipc_varlen_fast(X, [2, 2], 2, "output"),
        lambda usp: usp._ipc_input_a2a_qkv(X, X, X),
        lambda usp: usp._ipc_input_a2a_qkv_segmented(*[X] * 6, 0),
    ],
)
def test_two_rank_ipc(gate, usp, monkeypatch, call):
    ipc = sglang("distributed.device_communicators.ipc_a2a.IPC_A2A")
    monkeypatch.setattr(usp, "_ipc_ready_group", lambda: None)
    assert call(usp) is None
    assert gate.gate.pauses == 0

    def exchange(group, sent, shape):
        gate.transport()
        return sent

    fakes = {
        "inited": True,
        "rank": 0,
        "exchange": exchange,
        "get_staging": lambda *_: (torch.zeros(2, 1024), torch.zeros(2, 1024)),
        "next_slot": lambda: 0,
        "signal": lambda: None,
        "wait": gate.transport,
        "signal_and_wait": gate.transport,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(ipc, name, fake)
    monkeypatch.setattr(usp, "_ipc_ready_group", object)
    assert call(usp) is not None
    assert gate.shut == [True]


@pytest.mark.parametrize(
    "method", ["all_to_all_4D", "all_gather", "all_reduce", "_all_reduce_out_of_place", "broadcast"]
)
def test_group_coordinator(gate, usp, monkeypatch, method):
    module = sglang("distributed.group_coordinator")
    monkeypatch.setattr(module, "all_gather_single", gate.transport)
    group = object.__new__(module.GroupCoordinator)
    vars(group).update(
        world_size=2,
        ranks=[0, 1],
        device_group=None,
        shm_handle=None,
        srt_custom_allreduce=SimpleNamespace(disabled=True),
        device_communicator=SimpleNamespace(all_to_all_4D=gate.transport),
    )
    getattr(group, method)(X)
    assert gate.shut == [True]
    group.world_size = 1
    getattr(group, method)(X)
    assert gate.gate.pauses == 1


def test_side_stream_exchange_until_its_stream_finishes(gate, usp, monkeypatch):
    caller = SimpleNamespace(wait_stream=gate.transport)
    fake = SimpleNamespace(stream=torch.cpu.stream, current_stream=lambda: caller)
    monkeypatch.setattr(torch, "get_device_module", lambda: fake)
    sglang("layers.attention.layer").async_a2a_communicate([X, X], 2, None, None, True)
    assert gate.shut == [True] * 3


@only_on("1.0.1")
def test_partial_sums_of_two_tensor_parallel_ranks(gate, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    partials = sglang("distributed.device_communicators.tp_peer_partial.TpPeerPartials")()
    partials.memops = SimpleNamespace(write=gate.transport, wait=gate.transport)
    partials.publish_and_wait()
    assert gate.shut == [True] * 2


@only_on("1.0.1")
def test_two_rank_ipc_gather_of_keys_and_values(gate):
    state = sglang("distributed.device_communicators.ipc_kv_gather._State")
    with pytest.raises(AttributeError):
        state.gather(None, X, X)
    assert gate.gate.pauses == 1


def test_replicated_text_gather_opens_the_gate_when_it_raises(gate):
    with pytest.raises(ValueError, match="not been initialized"):
        torch.distributed.all_gather([X, X], X)
    assert gate.gate.pauses == 1


@pytest.mark.parametrize(
    ("gpus", "nodes", "nvlink", "yields"),
    [(1, 1, False, False), (2, 1, False, True), (2, 1, True, False), (2, 2, True, True)],
)
def test_auto_yields_only_for_traffic_on_the_host_link(monkeypatch, gpus, nodes, nvlink, yields):
    from sglang_chunkflow.integration import worker as ranks

    platform = SimpleNamespace(is_cpu=lambda: False, is_full_nvlink=lambda _: nvlink)
    monkeypatch.setattr(ranks, "current_platform", platform)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    server_args = SimpleNamespace(
        num_gpus=gpus, dp_size=1, nnodes=nodes, enable_layerwise_nvtx_marker=False
    )
    rank = ranks.Worker(server_args, SimpleNamespace(settings=Settings()))
    rank.device = CpuDevice()
    assert (rank.start_streaming().gate is not None) == yields
