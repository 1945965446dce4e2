"""One host copy among real processes."""

import gc
import os
import random
import stat
import time
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, pool_files
from test_host_faults import from_checkpoint, leave_host_memory

from sglang_chunkflow.device import numa
from sglang_chunkflow.engine import pinning
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.streaming.peers import gather_objects
from sglang_chunkflow.streaming.pool import HostPool, digest_of
from sglang_chunkflow.units import GIB, KIB, MIB

SIZE = 64 * KIB
gather = partial(gather_objects, group=None)


def files():
    return pool_files([os.getpid()])


def share(pool, value, replaced=None):
    private = torch.full((SIZE,), value, dtype=torch.uint8)
    shared = pool.share(private, replaced)
    assert torch.equal(shared, private)
    if replaced is not None:
        pool.release(replaced)
    return shared


def hold(rank, size, homes, values):
    pool = HostPool(homes[rank], gather)
    order = random.Random(rank).sample(values[rank], len(values[rank]))
    held = [share(pool, value) for value in order]
    dist.barrier()
    result = set(files()), {stat.S_IMODE(file.st_mode) for file in files().values()}
    total = pool.held_bytes()
    dist.barrier()
    del held
    dist.barrier()
    return *result, total, pool.held_bytes()


@pytest.mark.parametrize(
    ("homes", "values", "copies"),
    [
        ("0000", [range(20)] * 4, 20),
        ("0011", [range(20)] * 4, 40),
        ("00", [[1, 2], [2, 3]], 3),
    ],
    ids=["one node", "two nodes", "different bytes"],
)
def test_equal_bytes_are_held_once_for_each_numa_node(homes, values, copies):
    inodes, modes, held, left = zip(*on_ranks(len(homes), hold, homes, values), strict=True)
    assert len(set().union(*inodes)) == copies and set(held) == {copies * SIZE}
    assert set().union(*modes) == {0o600} and not any(left)


def test_a_ranks_home_is_the_nodes_of_its_cores(tmp_path, monkeypatch):
    for cpu, node in enumerate("0011"):
        (tmp_path / f"cpu{cpu}" / f"node{node}").mkdir(parents=True)
    for cores, home in [({0, 1}, "0"), ({3}, "1"), ({1, 2}, "0,1"), ({9}, "0")]:
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cores=cores: cores)
        assert numa.home_nodes(tmp_path) == home


def outlive(rank, size):
    pool = HostPool("0", gather)
    held = share(pool, 1)
    dist.barrier()
    if rank == 0:
        pool.locks = [pool._roster.lock_home(), pool._roster.lock_machine()]
        for lock in pool.locks:
            lock.__enter__()
        outlive.pool = pool
        return None
    while pool._roster.members[0].board.exists():
        pass
    return share(pool, 2).sum().item(), held.sum().item()


def test_a_rank_that_ends_with_the_lock_blocks_nobody_and_takes_no_bytes_along():
    assert on_ranks(2, outlive)[1] == (2 * SIZE, SIZE)


def test_a_half_written_file_is_not_trusted(monkeypatch):
    def fail(*_):
        raise MemoryError

    pool = HostPool("0", lambda own: [own])
    held = share(pool, 2, share(pool, 1))
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(torch.Tensor, "copy_", lambda target, _: fail(target[:9].zero_()))
        share(pool, 3, held)
    assert held.eq(2).all() and share(pool, 1).eq(1).all() and share(pool, 3).eq(3).all()


def test_a_digest_covers_every_byte_in_order_on_any_number_of_threads(monkeypatch):
    first = torch.zeros(16 * MIB + 1, dtype=torch.uint8)
    first[0] = 1
    buffers = [first, first[:-1], first.roll(8 * MIB), first.roll(-1)]
    digests = list(map(digest_of, buffers))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    assert len(set(digests)) == 4 and digests == list(map(digest_of, buffers))


def test_ranks_that_cannot_see_each_other_say_so(caplog):
    def with_strangers(own):
        return [own, replace(own, name="another name"), replace(own, machine="another machine")]

    assert HostPool("0", with_strangers).ranks == 1
    assert "cannot share its host copy with 1 of" in caplog.text


class Budget:
    available_bytes, reserve_bytes, committed_bytes = 12 * SIZE, 2 * SIZE, 0


def pin(rank, size, values, homes="00"):
    pool, budget = HostPool(homes[rank], gather), Budget()
    pinning.share_budget(pool, budget)
    may_pin = pool.may_pin
    pool.may_pin = lambda nbytes: time.sleep(0.05) or may_pin(nbytes)  # Time for a race.
    dist.barrier()
    held = [share(pool, value) for value in values[rank]]
    dist.barrier()
    pinning.share_budget(pool, budget)
    dist.barrier()
    pinned = sum(pool.pin(shared, lambda _: True) for shared in held)
    return pinned, budget.available_bytes - budget.reserve_bytes


def test_ranks_share_one_pin_budget():
    assert on_ranks(2, pin, [range(8)] * 2) == [(8, SIZE)] * 2
    assert on_ranks(2, pin, [range(14)] * 2) == [(10, 0)] * 2
    assert sum(pinned for pinned, _ in on_ranks(2, pin, [range(8), range(8, 16)])) == 10


def test_ranks_of_different_homes_do_not_both_take_the_last_of_the_budget():
    assert sum(pinned for pinned, _ in on_ranks(3, pin, [range(5)] * 3, "012")) == 10


def test_encoders_cannot_pin_what_the_pool_has_grown_by():
    gc.collect()
    pool, budget = HostPool("0", lambda own: [own]), Budget()
    budget.available_bytes += pool.held_bytes(only_pinned=True)
    held = [share(pool, value) for value in range(6)]
    pinning.share_budget(pool, budget)
    left, merged = [], []
    for value, base in enumerate(held, 6):
        merged.append(pool.share(torch.full_like(base, value), base))
        left.append((budget.available_bytes - budget.reserve_bytes) // SIZE)
    # Past the budget the bases are unpinned.
    assert left == [3, 2, 1, 0, 4, 4]


@pytest.fixture
def container(worker, monkeypatch):
    """Gives a pooled rank whose memory limit leaves `spare` bytes and two and a half blocks."""
    from sglang.multimodal_gen.runtime.managers.memory_managers import host_memory_budget as host

    from sglang_chunkflow.engine import siblings

    def make(spare=host.HOST_COPY_RESERVE_BYTES):
        gc.collect()
        rank, pool = worker(resident=0.0, pack=False), HostPool("0", lambda own: [own])
        block = sum(parameter.nbytes for parameter in rank.dit().a[0].parameters())
        limit = GIB + pool.held_bytes() + spare + 5 * block // 2
        monkeypatch.setattr(siblings, "host_pool", lambda: pool)
        # As the kernel has it: the pool is among the cached files, so the use never grows.
        monkeypatch.setattr(host, "cgroup_memory_limit_bytes", lambda **_: (limit, GIB))
        leave_host_memory(monkeypatch, limit - GIB)
        return rank

    return make


def test_the_pool_counts_against_a_containers_limit(container, tmp_path):
    rank = container()
    rank.assert_serves(*rank.pair(from_checkpoint(rank.dit(), tmp_path / "dit.safetensors")))
    blocks = rank.streamer.models[0].blocks
    assert sorted(block.mapped_bytes > 0 for block in blocks) == [0, 0, 1, 1, 1]


def test_a_pool_that_would_outgrow_its_container_is_refused(container):
    with pytest.raises(ChunkFlowError, match="the container's limit"):
        container(spare=GIB).pair()
