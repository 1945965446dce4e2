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
from sglang_chunkflow.lab import subject
from sglang_chunkflow.lab.client import Request, Shape
from sglang_chunkflow.lab.models.write import write_model
from sglang_chunkflow.lab.server import Server
from sglang_chunkflow.units import GIB

CARD_GIB = 24
SHAPES = (Shape(832, 480, 17), Shape(832, 480, 81))


def describe(server: Server, shape: Shape) -> str:
    server.client.generate(Request(shape, steps=2))
    (stats,) = server.client.stats()
    measured = stats.measured
    assert measured is not None and measured.latents_finite
    memory = {
        "residents": stats.resident_bytes,
        "DiT weights": stats.weight_bytes,
        "denoising peak": measured.denoise_peak_bytes,
        "request peak": measured.request_peak_bytes,
        "pinned for the DiT": stats.pinned_bytes,
        "host in all": server.host_bytes(),
    }
    sizes = ", ".join(f"{name} {nbytes / GIB:.1f}" for name, nbytes in memory.items())
    return f"{shape}: {measured.step_ms[-1] / 1e3:.2f} s a step. GiB: {sizes}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--log", type=Path, default=Path("small-card.log"))
    args, server_flags = parser.parse_known_args()
    if not (args.folder / "model_index.json").exists():
        write_model("wan-14b", args.folder)
    model = subject.at_path(str(args.folder))
    surplus = max(0, torch.cuda.mem_get_info()[0] - CARD_GIB * GIB)
    ballast = torch.empty(surplus, dtype=torch.uint8, device="cuda")
    environment = {MEASURE: "1", "SGLANG_DIFFUSION_TEST_CAP_DEVICE_MEMORY_GIB": str(CARD_GIB)}
    # SGLang's default warm-up, and a text encoder that runs for every request.
    flags = [*model.flags, "--chunkflow", "--warmup-mode=server", "--disable-conditioning-cache"]
    started = time.perf_counter()
    with Server([*flags, *server_flags], args.log, environment) as server:
        server.wait_ready()
        print(f"{model.name}: ready after {time.perf_counter() - started:.0f} s", flush=True)
        for shape in SHAPES:
            print(describe(server, shape), flush=True)
    del ballast


if __name__ == "__main__":
    main()
