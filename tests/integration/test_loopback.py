"""Where the ranks of one host listen. `test_serving_failures.py` checks a whole server."""

import os
import socket
from types import SimpleNamespace

import psutil
import pytest
import torch.distributed as dist

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.integration import loopback
from sglang_chunkflow.integration.activation import ATTRIBUTE


@pytest.fixture
def meet(monkeypatch):
    """As rank 0 of a server that is not measured. Gives the store's address and new listeners."""
    rank = SimpleNamespace(server_args=SimpleNamespace(nnodes=1))
    monkeypatch.setattr(loopback, "current_worker", lambda: rank)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "absent0")
    monkeypatch.setenv("NCCL_RAS_ADDR", "elsewhere:1234")

    def listening():
        sockets = psutil.Process().net_connections()
        return {s.laddr for s in sockets if s.status == psutil.CONN_LISTEN}

    before = listening()

    def original(distributed_init_method, **_):
        if distributed_init_method is None:
            return None, listening() - before
        store, *_ = next(dist.rendezvous(distributed_init_method, 0, 1))
        return ("127.0.0.1", store.port), listening() - before

    return lambda address, size: loopback.rendezvous(
        original, distributed_init_method=address, rank=0, world_size=size
    )


def test_torch_takes_up_a_store_on_loopback_and_the_libraries_are_sent_there(meet):
    address, listeners = meet("tcp://127.0.0.1:1", 1)
    assert listeners == {address}
    names = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_RAS_ADDR"
    assert [os.environ[name] for name in names] == ["lo", "lo", "localhost:1234"]


def test_a_rank_that_needs_no_rendezvous_opens_none(meet):
    assert meet(None, 1) == (None, set())


def test_a_port_that_is_taken_is_named(meet):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ChunkFlowError, match=f"{port} .* --master-port"):
            meet(f"tcp://127.0.0.1:{port}", 2)


@pytest.mark.parametrize(
    ("is_ours", "hosts", "host"), [(True, 1, "127.0.0.1"), (True, 2, "own"), (False, 1, "own")]
)
def test_schedulers_of_one_host_do_not_listen_where_http_does(is_ours, hosts, host):
    server_args = SimpleNamespace(nnodes=hosts, **{ATTRIBUTE: object() if is_ours else None})
    endpoint = loopback.scheduler_endpoint(lambda *_: "tcp://own:5555", server_args, 0)
    assert endpoint == f"tcp://{host}:5555"
