"""Updates to the one host copy: they reach no other rank, and use their pages again."""

import gc
import os
import random
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import toy
from support.pools import files, gather, share
from support.ranks import on_ranks

from sglang_chunkflow.device.cpu import CpuDevice
from sglang_chunkflow.device.host_memory import ScratchBuffer
from sglang_chunkflow.store.host_block import HostBlock
from sglang_chunkflow.store.memfd import Label, name_of
from sglang_chunkflow.store.pool_uses import UsesReader
from sglang_chunkflow.store.shared_pool import SPARES, HostPool

BLOCKS = 6


def weights(seed):
    """`q` is fused with `k`, and `bias` ends in padding."""
    values = torch.randn(3, 128, 128, generator=torch.Generator().manual_seed(seed)).bfloat16()
    tensors = [*values[:2].clone(), values[2].clone(), values[2, 0, :7].clone()]
    return dict(zip(["q", "k", "u", "bias"], tensors, strict=True))


def holds(block, expected):
    return all(torch.equal(value, expected[name]) for name, value in block.tensors().items())


def everyones_files():
    dist.barrier()
    return set().union(*gather(set(files())))


def pinnable_bytes(pids):
    links = [link for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()]
    labels = {Label.parse(name_of(link)) for link in links}
    return sum(label.capacity for label in labels if label and label.may_pin)


def limit_pinning(pool, nbytes, pids=None):
    """To this many bytes of files in all, among these processes."""
    pids = pids or [os.getpid()]
    pool.may_pin = lambda more: pinnable_bytes(pids) - pool.unfilled_bytes() + more <= nbytes


def inode(block):
    """Of the file that the kernel has mapped at the block's buffer."""
    start = f"{block.buffer.data_ptr():x}-"
    mappings = Path("/proc/self/maps").read_text().splitlines()
    return next(int(line.split()[4]) for line in mappings if line.startswith(start))


class Model:
    """Blocks in a pool, with SGLang's order of calls for an adapter."""

    def __init__(self, pool, pack, most_pins=99):
        self.pinned, self.scratch, self.most_pins = [], ScratchBuffer(), most_pins
        self.blocks = [
            HostBlock(
                {name: toy.parameter(value) for name, value in weights(number).items()},
                CpuDevice(),
                pack=pack,
                pin=self.pin,
                pool=pool,
                scratch=self.scratch,
            )
            for number in range(BLOCKS)
        ]
        self.bases = {}

    def pin(self, buffer):
        if self.pins >= self.most_pins:
            return False
        self.pinned.append(weakref.ref(buffer))
        return True

    @property
    def pins(self):
        return sum(buffer() is not None for buffer in self.pinned)

    def set(self, number, adapter):
        """Adapter 0 is the base."""
        block = self.blocks[number]
        if number not in self.bases:
            self.bases[number] = {
                weight.name: block.snapshot(weight.name) for weight in block.weights
            }
        expected = weights(adapter * BLOCKS + number)
        block.update(expected if adapter else self.bases[number], self.scratch)
        assert block.pinned and holds(block, expected)

    def set_all(self, adapter, between=lambda: None):
        for number in range(BLOCKS):
            self.set(number, adapter)
            between()

    def is_at(self, adapter):
        return all(holds(b, weights(adapter * BLOCKS + n)) for n, b in enumerate(self.blocks))


def update(rank, size, pack):
    def copies():
        return len(set(gather(inode(block))))

    old, new = weights(0), weights(1)
    parameters = {name: toy.parameter(value) for name, value in weights(0).items()}
    block = toy.host(parameters, CpuDevice(), pack=pack, pool=HostPool("0", gather))
    block.tensors()["u"].zero_()
    assert copies() == 1 and holds(block, old)
    for first in range(size):
        if rank == first:
            block.update(new)
        assert copies() == (2, 1)[first] and holds(block, new if rank <= first else old)
    # As a merged adapter would: only `q` is put back.
    base = block.snapshot("q")
    for seed in (2, 3, 4, 0):
        block.update(weights(seed))
    block.update({"q": base})
    assert copies() == 1 and holds(block, {**old, "q": new["q"]})


@pytest.mark.parametrize("pack", [True, False])
def test_an_update_changes_only_its_own_rank_and_is_then_shared_again(pack):
    assert on_ranks(2, update, pack) == [None, None]


def switch_in_step(rank, size, pack):
    model = Model(HostPool("0", gather), pack)
    for adapter in (1, 2):
        model.set_all(adapter, dist.barrier)
    warm, pins = everyones_files(), len(model.pinned)
    assert len(warm) <= 2 * BLOCKS + SPARES
    for adapter in (3, 1, 0, 2, 0, 4, 5):
        model.set_all(adapter, dist.barrier)
        assert everyones_files() == warm and len(model.pinned) == pins
        assert len(set(gather(tuple(map(inode, model.blocks))))) == 1


@pytest.mark.parametrize("pack", [True, False])
def test_later_adapters_and_unmerging_take_no_new_pages_and_pin_nothing(pack):
    assert on_ranks(3, switch_in_step, pack) == [None] * 3


def switch_in_turn(rank, size):
    model = Model(HostPool("0", gather), pack=True)
    for adapter in (1, 2, 3):
        for turn in range(size):
            if rank == turn:
                model.set_all(adapter)
            dist.barrier()
            assert model.is_at(adapter if rank <= turn else adapter - 1)
            dist.barrier()
        assert len(everyones_files()) <= 2 * BLOCKS + size * SPARES


def test_replicas_that_switch_in_turn_keep_their_bytes_and_end_with_one_copy():
    assert on_ranks(2, switch_in_turn) == [None, None]


def wander(rank, size, seed):
    rng, model = random.Random(10 * seed + rank), Model(HostPool("0", gather), pack=seed % 2)
    adapters = [0] * BLOCKS
    for _ in range(80):
        number = rng.randrange(BLOCKS)
        adapters[number] = rng.randrange(3)
        model.set(number, adapters[number])
        for number, adapter in enumerate(adapters):
            assert holds(model.blocks[number], weights(adapter * BLOCKS + number))
    model.set_all(0)
    dist.barrier()
    assert model.is_at(0) and len(set(gather(tuple(map(inode, model.blocks))))) == 1


@pytest.mark.parametrize("seed", range(4))
def test_ranks_that_update_at_random_never_disturb_each_other(seed):
    assert on_ranks(3, wander, seed) == [None] * 3


def test_updates_without_an_adapter_keep_one_copy_and_the_spares():
    gc.collect()
    before, model = len(files()), Model(HostPool("0", lambda own: [own]), pack=True)
    for seed in range(BLOCKS, 5 * BLOCKS):
        model.blocks[seed % BLOCKS].update(weights(seed))
        assert len(files()) - before <= BLOCKS + SPARES
    assert model.is_at(4)


@pytest.mark.parametrize("pack", [True, False])
def test_unmerging_copies_nothing_unless_another_weight_has_changed(pack):
    model = Model(HostPool("0", lambda own: [own]), pack)
    block, base = model.blocks[0], weights(0)
    bases = {name: block.snapshot(name) for name in "qku"}
    untouched = model.scratch.take(block.nbytes, 0, model.pin)
    for changed in ({}, {"bias": weights(2)["bias"]}):
        block.update({name: weights(1)[name] for name in bases} | changed)
        untouched.fill_(7)
        block.update(bases, model.scratch)
        assert block.pinned and holds(block, base | changed)
        assert untouched.eq(7).all() == (not changed)


def test_a_block_that_is_raw_by_now_does_not_go_back_to_its_packed_base():
    model = Model(HostPool("0", lambda own: [own]), pack=True)
    block = model.blocks[0]
    base = block.snapshot("bias")
    block.unpack()
    block.update({"bias": base})
    assert block.nbytes == block.raw_bytes and holds(block, weights(0))


def test_what_the_scratch_buffer_held_before_does_not_reach_the_digest():
    model = Model(HostPool("0", lambda own: [own]), pack=True)
    block, digest = model.blocks[0], model.blocks[0].digest
    model.scratch.take(block.nbytes, 0, model.pin).fill_(7)
    block.update(weights(0), model.scratch)
    assert block.digest == digest


def within_budget(rank, size, copies):
    pool = HostPool("0", gather)
    model = Model(pool, pack=False)
    dist.barrier()
    limit_pinning(pool, copies * BLOCKS * model.blocks[0].nbytes, gather(os.getpid()))
    for adapter in (1, 2, 0, 3):
        for number in range(BLOCKS):
            for turn in range(size):  # So the second rank never makes a file.
                if rank == turn:
                    model.set(number, adapter)
                dist.barrier()
    model.scratch.free()
    return model.pins


@pytest.mark.parametrize(("copies", "pins"), [(1.05, BLOCKS), (3, 2 * BLOCKS + 1)])
def test_bases_and_spares_stay_pinned_only_within_the_budget(copies, pins):
    assert on_ranks(2, within_budget, copies) == [pins] * 2


def test_bases_give_up_their_pins_when_the_host_refuses_more():
    model = Model(HostPool("0", lambda own: [own]), pack=False, most_pins=BLOCKS + 3)
    for adapter in (1, 2, 0, 3):
        model.set_all(adapter)
        assert all(block.pinned for block in model.blocks)
        assert model.pins == BLOCKS + 1  # And the scratch buffer.


@pytest.mark.parametrize("pinned", [0, 2])
def test_a_model_that_is_pinned_in_part_stays_so(pinned):
    gc.collect()
    pool = HostPool("0", lambda own: [own])
    one = HostBlock({n: toy.parameter(v) for n, v in weights(0).items()}, CpuDevice()).nbytes
    limit_pinning(pool, pinnable_bytes([os.getpid()]) + pinned * one)
    model = Model(pool, pack=False)
    model.scratch.free()
    for seed in range(BLOCKS, 4 * BLOCKS):
        model.blocks[seed % BLOCKS].update(weights(seed))
        assert [block.pinned for block in model.blocks] == [n < pinned for n in range(BLOCKS)]
        assert model.pins == pinned
    assert pinned or not model.pinned


def test_a_block_keeps_its_bytes_and_its_pin_when_its_twin_changes():
    pool = HostPool("0", lambda own: [own])
    model = Model(pool, pack=False)
    first, twin, *_ = model.blocks
    pool.may_pin = lambda _: False
    twin.update(weights(0))
    for seed in (7, 8, 9):
        twin.update(weights(seed))
    pinned = {buffer.data_ptr() for ref in model.pinned if (buffer := ref()) is not None}
    assert holds(first, weights(0)) and first.buffer.data_ptr() in pinned


@pytest.mark.parametrize("failing", ["share", "pin", "release"])
def test_a_failed_update_leaves_the_block_whole(monkeypatch, failing):
    def fail(*arguments):
        original(*arguments)
        raise MemoryError

    pool = HostPool("0", lambda own: [own])
    model, original = Model(pool, pack=False), getattr(pool, failing)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(pool, failing, fail)
        model.blocks[0].update(weights(BLOCKS))
    for seed in range(2 * BLOCKS, 3 * BLOCKS):
        model.blocks[1].update(weights(seed))
        assert holds(model.blocks[0], weights(BLOCKS if failing == "release" else 0))


@pytest.mark.parametrize("trouble", ["hidden", "unreadable"])
def test_no_file_is_written_again_while_another_rank_may_be_using_it_unseen(trouble):
    hidden = trouble == "hidden"
    pool = HostPool("0", lambda own: [own, replace(own, name="another")][: 1 + hidden])
    if not hidden:
        pool._ranks.neighbours.append(UsesReader(next(iter(pool._ranks.uses)).uses_file, "another"))
    first = share(pool, 1)
    share(pool, 3, share(pool, 2, first))
    assert first.buffer.eq(1).all() and not (hidden and pool._spares)


def test_adapters_on_ever_more_layers_keep_one_old_copy_and_stay_pinned():
    gc.collect()
    pool, names = HostPool("0", lambda own: [own]), "qkud"
    old = {name: torch.randn(128, 128).bfloat16() for name in names}
    limit_pinning(pool, pinnable_bytes([os.getpid()]) + 1.5 * sum(v.nbytes for v in old.values()))
    parameters = {name: toy.parameter(value.clone()) for name, value in old.items()}
    block, bases, before = toy.host(parameters, CpuDevice(), pool=pool), {}, len(files()) - 1
    for name in names:
        bases[name] = block.snapshot(name)
        block.update({merged: torch.randn(128, 128).bfloat16() for merged in bases})
        # The base, the merged block, and the spare that it moves to next.
        assert block.pinned and len(files()) - before == min(1 + len(bases), 3)
    block.update(bases)
    assert len(files()) - before == 3
    assert holds(block, old)
