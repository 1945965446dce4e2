"""Which of SGLang's ranks split their fetches, on forked gloo ranks."""

import logging
import os
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist
from sglang.multimodal_gen.runtime.distributed import parallel_state
from support.ranks import on_forks

from sglang_chunkflow.device.cpu import CpuDevice
from sglang_chunkflow.fetch.shard_group import ShardGroup
from sglang_chunkflow.integration import siblings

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


def gathered(asked, *, yielding=False):
    """The ranks whose bytes a gather brings, or `None` without sharding."""
    device = CpuDevice()
    # As on NVLink.
    device.has_timings = True
    ShardGroup.measure = lambda peers, _: setattr(peers, "bytes_per_s", 1e15)
    peers = siblings.shard_peers(device, asked, yielding=yielding)
    if peers is None:
        return None
    assert peers.group is not parallel_state.get_sp_group().device_group
    buffer = torch.full((peers.size,), dist.get_rank(), dtype=torch.uint8)
    peers.gather(device.current_stream(), buffer, 0, 1)
    device.synchronize()
    return buffer.tolist()


def test_auto_opens_no_second_communicator_and_on_warns_of_it():
    def work(rank):
        warnings = join(rank, 2)
        groups = dist.get_pg_count()
        assert gathered(None) is None and gathered(False) is None
        assert dist.get_pg_count() == groups and not warnings
        assert gathered(True) == [0, 1] and "may deadlock" in warnings[0].getMessage()

    on_forks(2, work)


def test_no_rank_shards_if_nccl_would_hold_collectives_behind_paused_copies_on_one():
    def work(rank):
        warnings = join(rank, 2)
        os.environ[ORDERED] = "1"
        assert gathered(True) == [0, 1] and not warnings
        os.environ[ORDERED] = str(rank)
        assert gathered(True, yielding=True) is None
        assert "does not shard" in warnings[0].getMessage()

    on_forks(2, work)


@pytest.mark.parametrize(
    ("degree", "replica_size"), [("classifier_free_guidance_degree", 4), ("data_parallel_size", 2)]
)
def test_each_ulysses_group_gathers_and_each_replica_is_monitored_by_itself(degree, replica_size):
    def work(rank):
        join(rank, 4, **{degree: 2})
        monitor = siblings.stall_monitor(CpuDevice())
        monitor.close()
        return gathered(True), dist.get_process_group_ranks(monitor._group)

    for rank, (peers, monitored) in enumerate(on_forks(4, work)):
        assert peers == ([0, 1] if rank < 2 else [2, 3])
        assert rank in monitored and len(monitored) == replica_size


def test_ranks_without_sequence_parallelism_say_that_they_cannot_shard():
    def work(rank):
        warnings = join(rank, 2, ulysses=1, classifier_free_guidance_degree=2)
        assert gathered(None) is None and not warnings
        assert gathered(True) is None and "no effect" in warnings[0].getMessage()

    on_forks(2, work)
