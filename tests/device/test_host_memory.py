"""How much is pinned under a container's limit, and what a fork does to host buffers."""

import ctypes
import gc
import mmap
import os
import re
import subprocess
from pathlib import Path

import pytest
from sglang.multimodal_gen.runtime.managers.memory_managers import host_memory_budget as stock
from support.ranks import on_forks
from support.system_trees import V2, tree
from torch import nn

from sglang_chunkflow.device import cgroups, host_memory
from sglang_chunkflow.device.host_memory import host_buffer
from sglang_chunkflow.device.system_files import read_number
from sglang_chunkflow.store import host_budget
from sglang_chunkflow.units import GIB, KIB, MIB

BLOCK_BYTES, ROOM_BYTES = 8 * MIB, 44 * MIB
LIMIT_BYTES = 64 * GIB
on_a_cpu = pytest.mark.parametrize("make_device", ["cpu"], indirect=True)


def anonymous_bytes():
    return read_number(Path("/proc/self/status"), "RssAnon:") * KIB


@pytest.fixture
def enter_container(tmp_path, monkeypatch):
    """Its limit leaves `ROOM_BYTES` above SGLang's reserve, and page cache fills all of that.

    What this process really allocates and frees from then on counts. Gives SGLang's budget.
    """
    limits = cgroups.limits

    def enter():
        gc.collect()
        host_memory.trim_heap()
        start = anonymous_bytes()

        def read():
            cached = stock.MIN_HOST_RESERVE_BYTES + ROOM_BYTES - (anonymous_bytes() - start)
            stat = f"file {cached + GIB}\nshmem {GIB}\nactive_file {MIB}\n"
            files = {
                "proc/self/cgroup": "0::/\n",
                V2 + "memory.max": str(LIMIT_BYTES),
                V2 + "memory.current": str(LIMIT_BYTES),
                V2 + "memory.stat": f"{stat}inactive_file {cached - MIB}\n",
            }
            return limits(tree(tmp_path, files))

        read()
        monkeypatch.setattr(host_budget, "RESERVE_BYTES", 0)  # Or the blocks would go to disk.
        monkeypatch.setattr(cgroups, "limits", read)
        mount = (str(tmp_path / V2), "memory.max", "memory.current")
        monkeypatch.setattr(stock, "_CGROUP_MOUNTS", (mount,))
        return stock.HostPinBudget()

    return enter


def converted_dit(rank):
    """Twelve blocks that lie in no file, in tensors small enough for the C library's heap."""
    rank.pair()  # First uses take memory too.
    layers = [[nn.Linear(1024, 1024, bias=False).bfloat16() for _ in range(4)] for _ in range(12)]
    return rank.model({"blocks": nn.ModuleList(nn.Sequential(*four) for four in layers)})


def pinned_blocks(rank):
    return sum(block.pinned for block in rank.streamer.models[-1].blocks)


@on_a_cpu
def test_page_cache_and_freed_weights_are_room_to_pin(worker, enter_container):
    rank = worker(pack=True)
    model, budget = converted_dit(rank), enter_container()
    rank.offload(model, pin_budget=budget)
    saved = sum(block.raw_bytes - block.nbytes for block in rank.streamer.models[-1].blocks)
    assert pinned_blocks(rank) == 12 and saved > 3 * BLOCK_BYTES
    assert budget.spendable_bytes == pytest.approx(ROOM_BYTES + saved, abs=BLOCK_BYTES)


@on_a_cpu
def test_weights_that_are_not_freed_make_no_room(worker, enter_container):
    rank = worker(pack=False)
    model = converted_dit(rank)
    _held, budget = model.state_dict(), enter_container()
    rank.offload(model, pin_budget=budget)
    assert pinned_blocks(rank) == ROOM_BYTES // BLOCK_BYTES and budget.spendable_bytes == 0


@on_a_cpu
def test_an_encoder_that_comes_first_gets_its_ranks_share(worker, enter_container):
    from sglang_chunkflow.integration.worker import current_worker

    rank = worker()
    current_worker().server_args.num_gpus = 2
    model, budget = rank.dit(), enter_container()
    rank.offload(model, "text_encoder", pin_budget=budget)
    assert budget.spendable_bytes == pytest.approx(ROOM_BYTES / 2, abs=2 * MIB)


def test_a_holder_of_our_pages_sees_what_is_written_after_a_fork():
    """A pipe holds the page here, as a driver does. `preexec_fn` makes Python really fork."""
    buffer, (reader, writer) = host_buffer(4 * KIB).fill_(1), os.pipe()
    span = (ctypes.c_size_t * 2)(buffer.data_ptr(), buffer.nbytes)
    with os.fdopen(reader, "rb") as held, os.fdopen(writer, "wb"):
        assert ctypes.CDLL(None).vmsplice(writer, span, ctypes.c_size_t(1), 0) == buffer.nbytes
        subprocess.run(["true"], preexec_fn=os.setpgrp, check=True)
        buffer.fill_(2)
        assert held.read(1) == b"\x02"


def test_a_fork_that_drops_inherited_buffers_keeps_its_own():
    inherited = [host_buffer(64 * MIB)]

    def work(_):
        own = [host_buffer(MIB).fill_(3) for _ in range(128)]  # Some take the same addresses.
        inherited.clear()
        return all(buffer.eq(3).all() for buffer in own)

    assert on_forks(1, work) == [True]


@pytest.mark.gpu
def test_the_gpu_reads_what_is_written_after_a_fork():
    from sglang_chunkflow.device.cuda import CudaDevice

    device, buffer = CudaDevice(), host_memory.touched_buffer(4 * MIB)
    assert device.pin(buffer)
    subprocess.run(["true"], preexec_fn=os.setpgrp, check=True)
    assert device.upload(buffer.fill_(2)).eq(2).all()


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="it has none")
@pytest.mark.skipif(mmap.PAGESIZE != 4 * KIB, reason="the counts are for pages of 4 KiB")
@pytest.mark.parametrize(("largest", "is_asked"), [("2 1", True), ("1 1", False), (None, False)])
def test_huge_pages_are_asked_for_only_if_enough_are_free(tmp_path, monkeypatch, largest, is_asked):
    """Asking for more made a load on a full host take minutes."""
    monkeypatch.setattr(host_memory, "_FREE_BLOCKS", file := tmp_path / "buddyinfo")
    if largest:
        zones = {"DMA32": "0 " * 10 + "700", "Normal": "9000 " * 9 + largest}
        file.write_text("".join(f"Node 0, zone {name} {free} \n" for name, free in zones.items()))
    buffer = host_buffer(8 * MIB)
    for mapping in re.split(r"(?m)^(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text())[1:]:
        start, end = (int(address, 16) for address in mapping.split()[0].split("-"))
        if start <= buffer.data_ptr() < end:
            flags = mapping.partition("VmFlags:")[2].split()
    assert ("hg" in flags) == is_asked
