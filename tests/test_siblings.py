"""Which of SGLang's ranks split their fetches, on forked gloo ranks with made-up link speeds."""

import logging
import os
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist
from ranks import on_forks
from sglang.multimodal_gen.runtime.distributed import parallel_state

from sglang_chunkflow.device import readiness
from sglang_chunkflow.device.cpu import CpuDevice
from sglang_chunkflow.engine import siblings
from sglang_chunkflow.streaming.peers import Peers

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a fork cannot use CUDA")

ORDERED = "NCCL_LAUNCH_ORDER_IMPLICIT"


def join(rank, size, ulysses=2, **degrees):
    os.environ.pop(ORDERED, None)
    parallel_state.init_distributed_environment(size, rank, backend="gloo", local_rank=0)
    parallel_state.initialize_model_parallel(
        sequence_parallel_degree=ulysses, ulysses_degree=ulysses, backend="gloo", **degrees
    )
    siblings.logger.addHandler(handler := BufferingHandler(1000))
    handler.setLevel(logging.WARNING)
    return handler.buffer


def gathered(asked=None, *, peer=100.0, host=10.0, yielding=True, timed=True):
    """The ranks whose bytes a gather brings, or `None` without sharding. Speeds are in GB/s."""
    device = CpuDevice()
    device.has_timings = timed
    Peers.measure = lambda peers, _: setattr(peers, "bytes_per_s", peer * 1e9)
    readiness.rough_link_bytes_per_s = lambda _: host * 1e9
    peers = siblings.shard_peers(device, asked, yielding=yielding)
    if peers is None:
        return None
    assert peers.group is not parallel_state.get_sp_group().device_group
    buffer = torch.full((peers.size,), dist.get_rank(), dtype=torch.uint8)
    peers.gather(device.current_stream(), buffer, 0, 1)
    device.synchronize()
    return buffer.tolist()


def test_auto_shards_only_where_peers_are_clearly_faster_than_the_host():
    def work(rank):
        join(rank, 2)
        assert [gathered(peer=peer) for peer in (5, 10, 14.9, 15)] == [None, None, None, [0, 1]]
        # The slowest host link sets the pace, and ranks on either side of the line agree.
        assert gathered(peer=20, host=(10, 20)[rank]) == [0, 1]
        assert gathered(timed=False) is None
        assert gathered(True, peer=1) == [0, 1] and gathered(False) is None

    on_forks(2, work)


def test_no_rank_shards_if_nccl_would_order_gathers_and_collectives_on_one():
    def work(rank):
        warnings = join(rank, 2)
        os.environ[ORDERED] = "0"
        assert gathered() == [0, 1] and not warnings
        os.environ[ORDERED] = str(rank)
        assert gathered(yielding=False) == [0, 1] and not warnings
        assert gathered() is None and gathered(True) is None
        assert [ORDERED in record.getMessage() for record in warnings] == [True, True]

    on_forks(2, work)


@pytest.mark.parametrize("degree", ["classifier_free_guidance_degree", "data_parallel_size"])
def test_each_ulysses_group_decides_and_gathers_for_itself(degree):
    def work(rank):
        join(rank, 4, **{degree: 2})
        return [gathered(peer=speeds[rank // 2]) for speeds in ((50, 50), (5, 50), (50, 5), (5, 5))]

    low, high = [0, 1], [2, 3]
    assert on_forks(4, work) == [[low, None, low, None]] * 2 + [[high, high, None, None]] * 2


def test_ranks_without_sequence_parallelism_say_that_they_cannot_shard():
    def work(rank):
        warnings = join(rank, 2, ulysses=1, classifier_free_guidance_degree=2)
        assert gathered() is None and not warnings
        assert gathered(True) is None and "no effect" in warnings[0].getMessage()

    on_forks(2, work)
