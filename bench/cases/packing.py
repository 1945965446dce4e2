"""Lossless packing: its speed on a GPU, or its sizes on trained weights."""

import argparse
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from harness import machine
from sglang_chunkflow.device import packing, unpack_kernel
from sglang_chunkflow.device.packing import Unpacking
from sglang_chunkflow.device.unpack_kernel import LAUNCH, Launch
from sglang_chunkflow.tools.text import grid

FP8 = torch.float8_e4m3fn
DTYPES = {"BF16": torch.bfloat16, "FP16": torch.float16, "FP32": torch.float32, "FP8": FP8}
# The axes that share a scale. SGLang makes FP8 by rows; checkpoints often have one a tensor.
FP8_SCALES = {"FP8 by row": (1,), "FP8 by tensor": (0, 1)}
MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google/vit-base-patch16-224",
    "google/flan-t5-small",
)
TABLES = re.compile("embed|shared|lm_head|relative_attention_bias")
# In BF16: an attention projection of FLUX, one of Wan 14B, and the fused QKV of Wan 14B.
SIZES = (2 * 3072 * 3072, 2 * 5120 * 5120, 2 * 15360 * 5120)
# A block of Wan 5B: eight projections, and the feed-forward's two.
BLOCK = (2 * 3072 * 3072,) * 8 + (2 * 3072 * 14336,) * 2
SWEEP = (
    Launch(2, 1, 64),
    Launch(4, 2, 64),
    Launch(4, 2, 128),
    Launch(8, 4, 128),
    Launch(8, 4, 256),
    Launch(16, 8, 512),
    Launch(2, 2, 64),
    Launch(4, 4, 128),
    Launch(4, 1, 128),
)
# Calls take turns among this many bytes of buffers, far more than a GPU's L2 cache holds.
ROTATED_BYTES = 400 << 20
CALLS = 60
REPEATS = 7
HEAD_START_CYCLES = 20_000_000


def time_calls(calls: list[Callable[[], object]]) -> tuple[float, float]:
    """Median seconds a call, on the device and on the host."""
    on_device, on_host = [], []
    for _ in range(1 + REPEATS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The calls queue up behind this, so that the device never waits for Python.
        torch.cuda._sleep(HEAD_START_CYCLES)
        start.record()
        began = time.perf_counter()
        for index in range(CALLS):
            calls[index % len(calls)]()
        on_host.append((time.perf_counter() - began) / CALLS)
        end.record()
        end.synchronize()
        on_device.append(start.elapsed_time(end) / 1e3 / CALLS)
    return statistics.median(on_device[1:]), statistics.median(on_host[1:])


def gaussian(dtype: torch.dtype, size: int) -> torch.Tensor:
    values = 0.02 * torch.randn(size // dtype.itemsize, device="cuda")
    values = quantised(values.view(-1, 1024), (1,))[0] if dtype == FP8 else values.to(dtype)
    return values.flatten().view(torch.uint8)


def quantised(matrix: torch.Tensor, axes: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """The FP8 weights, and their scales."""
    scales = matrix.float().abs().amax(axes, keepdim=True).clamp(min=1e-10) / torch.finfo(FP8).max
    return (matrix / scales).to(FP8), scales


def copy_rate(size: int) -> float:
    """Bytes read and written a second."""
    count = -(-ROTATED_BYTES // size)
    sources = [gaussian(torch.bfloat16, size) for _ in range(count)]
    seconds, _ = time_calls([partial(torch.empty_like(s).copy_, s) for s in sources])
    return 2 * size / seconds


def time_pack(raw: torch.Tensor, dtype: torch.dtype) -> tuple[float, int]:
    """Median seconds, and the most bytes held besides the input and the result."""
    seconds = []
    for _ in range(REPEATS):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        result = packing.pack(raw, dtype)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
        temporary = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        del result
    return statistics.median(seconds), temporary


def time_unpack(
    raws: list[torch.Tensor], dtype: torch.dtype, launch: Launch
) -> tuple[float, float, packing.Layout]:
    calls = []
    for raw in raws:
        packed, layout = packing.pack(raw, dtype)
        out = ~raw
        calls.append(partial(unpack_kernel.unpack, [Unpacking(packed, 0, layout, out)], launch))
        calls[-1]()
        if not torch.equal(out, raw):
            raise SystemExit(f"{launch} did not restore {len(raw)} bytes of {dtype}.")
    return (*time_calls(calls), layout)


def time_block() -> list[list[str]]:
    tensors = []
    for size in BLOCK:
        packed, layout = packing.pack(raw := gaussian(torch.bfloat16, size), torch.bfloat16)
        tensors.append(Unpacking(packed, 0, layout, raw))
    ways = {
        "One launch": partial(unpack_kernel.unpack, tensors),
        "One for each tensor": lambda: [unpack_kernel.unpack([tensor]) for tensor in tensors],
    }
    rows = [[way, *(f"{s * 1e6:.0f}" for s in time_calls([call]))] for way, call in ways.items()]
    return [["A block of Wan 5B", "Unpack us", "Host us"], *rows]


def report_speed(names: list[str], launches: tuple[Launch, ...]) -> None:
    torch.manual_seed(0)
    ceiling = copy_rate(1 << 30)
    copies = {size: copy_rate(size) for size in SIZES}
    packs = [["Type", "MB", "Packed", "Pack ms", "GB/s", "Temporary MB"]]
    unpacks = [
        ["Type", "MB", "Launch", "Unpack us", "GB/s", "Of 1 GiB copy", "Of equal copy", "Host us"]
    ]
    for name, size in ((name, size) for name in names for size in SIZES):
        dtype, case = DTYPES[name], [name, f"{size / 1e6:.0f}"]
        raws = [gaussian(dtype, size) for _ in range(-(-ROTATED_BYTES // size))]
        for launch in launches:
            seconds, on_host, layout = time_unpack(raws, dtype, launch)
            rate = (layout.nbytes + size) / seconds
            speed = ["/".join(map(str, launch)), f"{seconds * 1e6:.1f}", f"{rate / 1e9:.0f}"]
            shares = [f"{rate / ceiling:.0%}", f"{rate / copies[size]:.0%}"]
            unpacks.append([*case, *speed, *shares, f"{on_host * 1e6:.0f}"])
        seconds, temporary = time_pack(raws[0], dtype)
        speed = [f"{seconds * 1e3:.2f}", f"{size / seconds / 1e9:.1f}"]
        packs.append([*case, f"{layout.nbytes / size:.3f}", *speed, f"{temporary / 1e6:.0f}"])
    print(
        f"{torch.cuda.get_device_name()}: a 1 GiB copy reads and writes {ceiling / 1e9:.0f} GB/s.",
        grid(packs),
        "Every result was exact. A launch is tiles/warps/escapes.",
        grid(unpacks),
        grid(time_block()),
        sep="\n\n",
    )


def trained_tensors(model: str) -> Iterator[tuple[str, torch.Tensor]]:
    with safe_open(hf_hub_download(model, "model.safetensors"), "pt") as file:
        yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118


def packed_share(tensors: Iterable[torch.Tensor]) -> str:
    raw_bytes = sent_bytes = 0
    for tensor in tensors:
        raw = tensor.flatten().view(torch.uint8)
        raw_bytes += len(raw)
        raw = torch.nn.functional.pad(raw, (0, -len(raw) % packing.ROW_BYTES))
        result = packing.pack(raw, tensor.dtype)
        sent_bytes += len(result[0] if result else raw)
        if result:
            out = ~raw
            packing.unpack(*result, out)
            if not torch.equal(out, raw):
                raise SystemExit(f"A {tensor.dtype} tensor was not restored.")
    return f"{sent_bytes / raw_bytes:.3f}"


def report_sizes() -> None:
    wide = {name: dtype for name, dtype in DTYPES.items() if dtype != FP8}
    rows = [["Model", *wide, *FP8_SCALES]]
    for model in MODELS:
        tensors = dict(trained_tensors(model))
        # Only linear layers are quantised, and their scales travel too.
        linear = [t for name, t in tensors.items() if t.dim() == 2 and not TABLES.search(name)]
        forms = [[tensor.to(dtype) for tensor in tensors.values()] for dtype in wide.values()]
        forms += [[p for t in linear for p in quantised(t, axes)] for axes in FP8_SCALES.values()]
        rows.append([model, *map(packed_share, forms)])
    print(grid(rows))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--sweep", action="store_true", help="compare launch shapes, on BF16 and FP8")
    mode.add_argument("--sizes", action="store_true", help="pack trained weights, on the CPU")


def run(args: argparse.Namespace) -> int:
    if args.sizes:
        report_sizes()
        return 0
    machine.require_gpu("--sizes")
    if args.sweep:
        report_speed(["BF16", "FP8"], SWEEP)
    else:
        report_speed(list(DTYPES), (LAUNCH,))
    return 0
