"""Does full-size Wan 14B serve on a 24 GB card with bare `--chunkflow`?

    python bench/small_card.py MODEL_FOLDER [SERVER FLAGS]

The model is written first if the folder lacks it (40 GB). On a larger card, this process holds all
but 24 GiB, so that SGLang chooses its placements as on the small card, and the server's allocator
is limited to the same.
"""

import argparse
import time
from pathlib import Path

import torch

from sglang_chunkflow.environment import MEASURE
from sglang_chunkflow.lab import subject, table
from sglang_chunkflow.lab.client import Request, Shape
from sglang_chunkflow.lab.models.write import write_model
from sglang_chunkflow.lab.server import Server
from sglang_chunkflow.units import GIB

CARD_GIB = 24
SHAPES = (Shape(832, 480, 17), Shape(832, 480, 81))
HEADER = ("Request", "Last step s", "Residents GiB", "Weights GiB", "Denoise GiB", "Request GiB")


def serve(server: Server, shape: Shape) -> list[str]:
    server.client.generate(Request(shape, steps=2))
    (stats,) = server.client.stats()
    measured = stats.measured
    assert measured is not None and measured.latents_finite
    memory = (
        stats.resident_bytes,
        stats.weight_bytes,
        measured.denoise_peak_bytes,
        measured.request_peak_bytes,
    )
    return [str(shape), f"{measured.step_ms[-1] / 1e3:.2f}", *(f"{n / GIB:.1f}" for n in memory)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--log", type=Path, default=Path("small-card.log"))
    args, server_flags = parser.parse_known_args()
    if not args.folder.exists():
        write_model("wan-14b", args.folder)
    model = subject.at_path(str(args.folder))
    surplus = max(0, torch.cuda.mem_get_info()[0] - CARD_GIB * GIB)
    ballast = torch.empty(surplus, dtype=torch.uint8, device="cuda")
    environment = {MEASURE: "1", "SGLANG_DIFFUSION_TEST_CAP_DEVICE_MEMORY_GIB": str(CARD_GIB)}
    started = time.perf_counter()
    with Server([*model.flags, "--chunkflow", *server_flags], args.log, environment) as server:
        server.wait_ready()
        print(f"{model.name}: ready after {time.perf_counter() - started:.0f} s", flush=True)
        print(table.grid([HEADER, *(serve(server, shape) for shape in SHAPES)]), flush=True)
        print(f"Host memory: {server.host_bytes() / GIB:.1f} GiB")
    del ballast


if __name__ == "__main__":
    main()
