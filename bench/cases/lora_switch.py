"""Time and host memory of LoRA calls: stock offload against ChunkFlow, through real servers.

chunkflow model wan-5b --blocks 4 --small-encoders MODEL
python bench/run.py lora-switch MODEL --model-id Wan2.2-TI2V-5B-Diffusers
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from harness.arms import Setup, Spec
from harness.pool import Pool
from sglang_chunkflow.environment import MEASURE
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.tools.ab.figures import Spread
from sglang_chunkflow.tools.ab.table import spread
from sglang_chunkflow.tools.server import Server
from sglang_chunkflow.tools.text import grid
from sglang_chunkflow.units import MIB

RANK, SWITCHES, UNMERGES = 32, 7, 3
ARMS = (
    Spec("stock", "Stock offload", ("--dit-layerwise-offload", "true")),
    Spec("chunkflow", "ChunkFlow", ("--chunkflow",)),
    Spec("chunkflow", "ChunkFlow, packing off", ("--chunkflow", "--chunkflow-pack", "off")),
)
_HEADER = ("", "First merge s", "Switch s", "Unmerge s", "Merge again s", "Host MiB", "Once merged")


def write_adapter(model: Path, path: Path) -> None:
    """A random one, for every matrix in the blocks."""
    tensors = {}
    for shard in model.glob("transformer/*.safetensors"):
        with safe_open(shard, "pt") as weights:
            for name in weights.keys():  # noqa: SIM118
                shape = weights.get_slice(name).get_shape()
                if "blocks." in name and name.endswith(".weight") and len(shape) == 2:
                    for side, size in (("A", (RANK, shape[1])), ("B", (shape[0], RANK))):
                        key = name.replace(".weight", f".lora_{side}.weight")
                        tensors[key] = (0.02 * torch.randn(size)).bfloat16()
    if not tensors:
        raise ChunkFlowError(f"{model} has no blocks in transformer/*.safetensors. Name a model.")
    save_file(tensors, path)


def seconds(server: Server, adapter: Path | None) -> float:
    """To merge an adapter, or to unmerge for `None`."""
    start, post = time.perf_counter(), server.client.http.post
    if adapter:
        body = {"lora_nickname": adapter.stem, "lora_path": str(adapter), "merge_mode": "merge"}
        post("/v1/set_lora", json=body).raise_for_status()
    else:
        post("/v1/unmerge_lora_weights", json={}).raise_for_status()
    # Only the first rank has answered. It takes no further request until the others are done.
    server.client.http.get("/v1/list_loras").raise_for_status()
    return time.perf_counter() - start


def summary(times: list[float]) -> str:
    return spread(Spread.of(times), 2) if len(times) > 1 else f"{times[0]:.2f}"


def measure(servers: dict[str, Server], adapters: list[Path]) -> list[list[str]]:
    """The servers take each call in turn, so that a busy moment on the host slows them all."""
    calls = [("first", adapters[0])]
    calls += [("switch", adapters[turn % 2]) for turn in range(1, 1 + SWITCHES)]
    calls += [("unmerge", None), ("again", adapters[0])] * UNMERGES
    times = {name: defaultdict(list) for name in servers}
    before = {name: server.host_bytes() for name, server in servers.items()}
    for kind, adapter in calls:
        for name, server in servers.items():
            times[name][kind].append(seconds(server, adapter))
    rows = []
    for name, server in servers.items():
        memory = (f"{nbytes / MIB:,.0f}" for nbytes in (before[name], server.host_bytes()))
        rows.append([name, *map(summary, times[name].values()), *memory])
    return rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a model's folder")


def run(args: argparse.Namespace) -> int:
    flags = ["--model-path", str(args.model), "--sleep-on-idle", *args.server_flags]
    # Stock's arm offloads by its own flag, and not through CHUNKFLOW_MEASURE.
    setup = Setup(flags, defaults={}, overrides={MEASURE: "1"})
    with tempfile.TemporaryDirectory(prefix="chunkflow-") as scratch, Pool[Server]() as pool:
        adapters = [Path(scratch, f"{name}.safetensors") for name in "ab"]
        for path in adapters:
            write_adapter(args.model, path)
        for spec in ARMS:
            pool.launch(spec, setup.start)
        pool.wait_ready()
        print(grid([_HEADER, *measure({spec.name: pool[spec] for spec in ARMS}, adapters)]))
    return 0
