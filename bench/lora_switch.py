"""Time and host memory of LoRA calls: stock offload against ChunkFlow, through real servers.

chunkflow model wan-5b --blocks 4 --small-encoders MODEL
python bench/lora_switch.py MODEL --model-id Wan2.2-TI2V-5B-Diffusers [further server flags]
"""

import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from sglang_chunkflow.environment import MEASURE
from sglang_chunkflow.lab.server import Server
from sglang_chunkflow.units import MIB

RANK, SWITCHES = 32, 5
ARMS = {
    "Stock offload": ["--dit-layerwise-offload", "true"],
    "ChunkFlow": ["--chunkflow"],
    "ChunkFlow, packing off": ["--chunkflow", "--chunkflow-pack", "off"],
}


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
    save_file(tensors, path)


def held_mib(server: Server) -> float:
    """What the kernel cannot drop. Stock pins shared memory, and ChunkFlow anonymous memory."""
    return server.host_bytes() / MIB


def seconds(server: Server, route: str, **body: object) -> float:
    start = time.perf_counter()
    server.client.http.post(f"/v1/{route}", json=body).raise_for_status()
    return time.perf_counter() - start


def measure(server: Server, adapters: list[Path]) -> str:
    before = held_mib(server)
    first, *switches = (
        seconds(
            server, "set_lora", lora_nickname=path.stem, lora_path=str(path), merge_mode="merge"
        )
        for path in (adapters[turn % 2] for turn in range(1 + SWITCHES))
    )
    after, unmerge = held_mib(server), seconds(server, "unmerge_lora_weights")
    switch = f"{statistics.median(switches):.2f} ({min(switches):.2f}-{max(switches):.2f})"
    times = f"{first:.2f} | {switch} | {unmerge:.2f}"
    return f"{times} | {before:.0f} | {after:.0f}"


def main(model: str, *flags: str) -> None:
    print("| | First merge, s | Switch, s | Unmerge, s | Host MiB before | Host MiB merged |")
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        adapters = [Path(folder, f"{name}.safetensors") for name in "ab"]
        for path in adapters:
            write_adapter(Path(model), path)
        servers = {}
        for name, own in ARMS.items():
            arguments = ["--model-path", model, "--sleep-on-idle", *own, *flags]
            server = Server(arguments, Path(folder, f"{name}.log"), {MEASURE: "1"})
            servers[name] = stack.enter_context(server)
        for server in servers.values():
            server.wait_ready()
        for name, server in servers.items():
            print(f"| {name} | {measure(server, adapters)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
