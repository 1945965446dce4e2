"""One host copy among real processes."""

import fcntl
import gc
import os
import random
import stat
from functools import partial

import pytest
import torch
import torch.distributed as dist
import toy
from ranks import on_ranks, pool_files
from test_host_faults import from_checkpoint, leave_host_memory

from sglang_chunkflow.device import numa
from sglang_chunkflow.device.cpu import CpuDevice
from sglang_chunkflow.engine import pinning
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.streaming import pool as pools
from sglang_chunkflow.streaming.peers import gather_objects
from sglang_chunkflow.streaming.pool import HostPool, digest_of
from sglang_chunkflow.units import GIB, KIB

SIZE = 64 * KIB
gather = partial(gather_objects, group=None)


def files():
    return pool_files([os.getpid()])


def share(pool, value):
    private = torch.full((SIZE,), value, dtype=torch.uint8)
    shared = pool.share(private, digest_of(private))
    assert torch.equal(shared.buffer, private)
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
        fcntl.flock(pool._lock, fcntl.LOCK_EX)
        return None
    while pool._members[0].lock.exists():
        pass
    return share(pool, 2).buffer.sum().item(), held.buffer.sum().item()


def test_a_rank_that_ends_with_the_lock_blocks_nobody_and_takes_no_bytes_along():
    assert on_ranks(2, outlive)[1] == (2 * SIZE, SIZE)


def test_a_half_written_file_is_not_trusted():
    pool = HostPool("0", lambda own: [own])
    private = torch.ones(SIZE, dtype=torch.uint8)
    broken = pools._create(pools._Entry("0", digest_of(private), SIZE, True), private * 0)
    assert share(pool, 1).buffer.all() and not broken.any()


def test_ranks_that_cannot_see_each_other_say_so(caplog):
    def with_strangers(own):
        hidden = pools._Member(own.machine, own.lock, "another name")
        return [own, hidden, pools._Member("another machine", own.lock, own.lock_name)]

    assert HostPool("0", with_strangers).ranks == 1
    assert "cannot share its host copy with 1 of" in caplog.text


class Budget:
    available_bytes, reserve_bytes, committed_bytes = 12 * SIZE, 2 * SIZE, 0


def pin(rank, size, values):
    pool, budget = HostPool("0", gather), Budget()
    pinning.share_budget(pool, budget)
    held = [share(pool, value) for value in values[rank]]
    dist.barrier()
    pinning.share_budget(pool, budget)
    dist.barrier()
    return sum(shared.may_pin for shared in held), budget.available_bytes - budget.reserve_bytes


def test_ranks_share_one_pin_budget():
    assert on_ranks(2, pin, [range(8)] * 2) == [(8, SIZE)] * 2
    assert on_ranks(2, pin, [range(14)] * 2) == [(10, 0)] * 2
    assert sum(pinned for pinned, _ in on_ranks(2, pin, [range(8), range(8, 16)])) == 10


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


def update(rank, size, pack):
    def weights(seed):
        values = torch.randn(3, 128, 128, generator=torch.Generator().manual_seed(seed)).bfloat16()
        return dict(zip("qku", [*values[:2].clone(), values[2].clone()], strict=True))

    def holds(expected):
        return all(torch.equal(v, expected[name]) for name, v in block.tensors().items())

    def copies():
        gc.collect()
        return len(set().union(*gather(set(files()))))

    old, new = weights(0), weights(1)
    parameters = {name: toy.parameter(value) for name, value in weights(0).items()}
    block = toy.host(parameters, CpuDevice(), pack=pack, pool=HostPool("0", gather))
    block.tensors()["u"].zero_()
    assert copies() == 1 and holds(old)
    for first in range(size):
        if rank == first:
            block.update(new)
        assert copies() == (2, 1)[first] and holds(new if rank <= first else old)
    # As a merged adapter would: `q` is fused with `k`, and only `q` is put back.
    base = block.snapshot("q")
    block.update(old)
    assert copies() == 2
    block.update({"q": base})
    del base
    assert copies() == 1 and holds({**old, "q": new["q"]})


@pytest.mark.parametrize("pack", [True, False])
def test_an_update_changes_only_its_own_rank_and_is_then_shared_again(pack):
    assert on_ranks(2, update, pack) == [None, None]


def test_adapters_on_ever_more_layers_keep_one_old_copy_and_stay_pinned():
    gc.collect()
    pool, names = HostPool("0", lambda own: [own]), "qkud"
    old = {name: torch.randn(128, 128).bfloat16() for name in names}
    room = pool.held_bytes() + 1.5 * sum(value.nbytes for value in old.values())
    pool.may_pin = lambda nbytes: nbytes <= room
    parameters = {name: toy.parameter(value.clone()) for name, value in old.items()}
    block, bases, before = toy.host(parameters, CpuDevice(), pool=pool), {}, len(files()) - 1
    for name in names:
        bases[name] = block.snapshot(name)
        block.update({merged: torch.randn(128, 128).bfloat16() for merged in bases})
        assert block.pinned and len(files()) - before == 2
    block.update(bases)
    assert len(files()) - before == 1
    assert all(torch.equal(value, old[name]) for name, value in block.tensors().items())
