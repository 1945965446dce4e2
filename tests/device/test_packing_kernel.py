"""The Triton kernel: interpreted and compiled anywhere, and run where there is a GPU."""

import ctypes
import os
import re
import subprocess
import sys
from functools import partial
from itertools import accumulate

import pytest
import torch
from support import script_path
from support.packing_cases import CASES, KINDS, as_kind, assert_restores, noise, weights

from sglang_chunkflow.device import packing
from sglang_chunkflow.device.packing import FORMATS, TILE, Unpacking

triton = pytest.importorskip("triton")

from sglang_chunkflow.device import unpack_kernel  # noqa: E402

every_kind = pytest.mark.parametrize("kind", KINDS)


def unpack_one(packed, layout, out, launch=unpack_kernel.LAUNCH):
    unpack_kernel.unpack([Unpacking(packed, 0, layout, out)], launch)


def assert_restores_many(device):
    """More of one kind than a launch takes, among other kinds and raw bytes, from one buffer."""
    kinds = [*KINDS, *["torch.bfloat16"] * unpack_kernel.TENSORS, *KINDS]
    raws, parts, layouts = [], [], []
    for n, kind in enumerate(kinds):
        values = as_kind(kind, partial(weights, count=(4 + n % 6) * TILE + n % 3 * 256, seed=n))
        raws.append(values.view(torch.uint8).to(device))
        packed, layout = (raws[-1], None) if n == 9 else packing.pack(raws[-1], values.dtype)
        parts.append(packed)
        layouts.append(layout)
    buffer, expected = torch.cat(parts), torch.cat(raws)
    starts, lane = accumulate(map(len, parts), initial=0), ~expected
    outs = lane.split([len(raw) for raw in raws])
    unpack_kernel.unpack(list(map(partial(Unpacking, buffer), starts, layouts, outs)))
    assert torch.equal(lane, expected)


@pytest.mark.parametrize(("at", "fault"), [(8, "aligned to 16"), (32, "the buffers hold")])
def test_buffers_that_a_kernel_would_overrun_are_refused(at, fault):
    raw = weights(torch.bfloat16, 4 * TILE).view(torch.uint8)
    packed, layout = packing.pack(raw, torch.bfloat16)
    with pytest.raises(ValueError, match=fault):
        unpack_kernel.unpack([Unpacking(torch.cat([packed, packed[:16]]), at, layout, raw)])


def test_the_interpreted_kernel_restores_every_bit():
    # Triton reads the variable as it is imported, so this takes a process of its own.
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": script_path()}
    run = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert len(run.stdout.splitlines()) == len(KINDS) * len(CASES) + 1


def compile_for_h100(dtype, widens, launch=unpack_kernel.LAUNCH):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    constants = {
        "WIDTH": FORMATS[dtype].width,
        "MANTISSA": FORMATS[dtype].mantissa,
        "WIDENS": widens,
        "TILES": launch.tiles,
        "ESCAPES": launch.escapes,
    }
    function = unpack_kernel.unpack_tiles
    if FORMATS[dtype] is packing.FP8:
        function, constants = unpack_kernel.unpack_fp8_tiles, {"TILES": launch.tiles}
    tensors = unpack_kernel.TENSORS
    signature = dict.fromkeys(("sources", "targets"), ("*u8",) * tensors)
    signature |= dict.fromkeys(("raw_rows", "firsts"), ("i32",) * tensors)
    signature |= dict.fromkeys(constants, "constexpr")
    aligned = {(side, n): [["tt.divisibility", 16]] for side in (0, 1) for n in range(tensors)}
    source = ASTSource(function, signature, constants, aligned)
    options = {"num_warps": launch.warps}
    return triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)


@every_kind
def test_the_compiled_kernel_moves_16_bytes_at_a_time(kind):
    dtype, _ = KINDS[kind]
    kernel = compile_for_h100(dtype, widens=kind == "widened")
    ptx = kernel.asm["ptx"]
    stores = re.findall(r"st\.global\S*", ptx)
    assert len(stores) >= FORMATS[dtype].width and all(".v4." in store for store in stores)
    assert len(re.findall(r"ld\.global\S*\.v4\.", ptx)) >= FORMATS[dtype].kept
    assert kernel.metadata.shared == 0
    # The interpreter has no threads, so only this notices a missing barrier without a GPU.
    corrections = r"st\.global.*\bbar(rier)?\.\S*sync.*(atom|red)\.\S*xor"
    assert FORMATS[dtype] is packing.FP8 or re.search(corrections, ptx, re.DOTALL)


@pytest.mark.gpu
@every_kind
@pytest.mark.parametrize("case", CASES)
def test_the_kernel_restores_every_bit(case, kind):
    assert_restores(unpack_one, as_kind(kind, CASES[case]), "cuda")


@pytest.mark.gpu
def test_a_launch_restores_many_tensors():
    assert_restores_many("cuda")


@pytest.mark.gpu
@every_kind
def test_escapes_never_race_with_stores_on_a_full_gpu(kind):
    tiles = as_kind(kind, lambda dtype: weights(dtype, 16_000 * TILE)).view(-1, TILE)
    tiles[::40] = as_kind(kind, lambda dtype: noise(dtype, 400 * TILE)).view(-1, TILE)
    raw = tiles.flatten().view(torch.uint8).cuda()
    packed, layout = packing.pack(raw, tiles.dtype)
    out = torch.empty_like(raw)
    for poison in range(50):
        unpack_one(packed, layout, out.fill_(poison))
        assert torch.equal(out, raw)


@pytest.mark.gpu
def test_other_sizes_neither_compile_nor_wait_nor_allocate(monkeypatch):
    dtype = torch.bfloat16
    assert_restores(unpack_one, weights(dtype, 3 * TILE + 256), "cuda")
    compiled = []
    hook = "jit_post_compile_hook"
    monkeypatch.setattr(triton.knobs.runtime, hook, lambda **details: compiled.append(details))

    def unpack(packed, layout, out):
        # A graph can hold only work that is on the current stream and waits for nothing.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
            unpack_one(packed, layout, out)
            assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
        graph.replay()

    for case in ("one tile", "whole programs", "shortest tail", "longest tail"):
        assert_restores(unpack, CASES[case](dtype), "cuda")
    assert not compiled


class Interpreted:
    """Stands for a compiled kernel, which takes addresses where the interpreter wants tensors."""

    def __init__(self, function, *_, **__):
        self.function = function

    def __getitem__(self, grid):
        def at(address):
            byte = ctypes.c_uint8.from_address(address) if address else ctypes.c_uint8()
            return torch.frombuffer(byte, dtype=torch.uint8)

        def launch(sources, targets, *rest):
            self.function[grid](tuple(map(at, sources)), tuple(map(at, targets)), *rest)

        return launch


if __name__ == "__main__":
    for function in (unpack_kernel.unpack_tiles, unpack_kernel.unpack_fp8_tiles):
        function.warmup = partial(Interpreted, function)
    for kind in KINDS:
        for name, make in CASES.items():
            print(kind, name, flush=True)
            values = as_kind(kind, make)
            # The interpreter's time goes by programs, so long inputs get larger ones.
            is_long = len(values) > 62 * TILE
            launch = unpack_kernel.Launch(64, 32, 4096) if is_long else unpack_kernel.LAUNCH
            assert_restores(partial(unpack_one, launch=launch), values)
    assert_restores_many("cpu")
    print("many")
