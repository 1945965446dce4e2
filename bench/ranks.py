"""Host memory and host-to-device bytes on several ranks: stock offload against ChunkFlow.

chunkflow model flux-dev MODEL --blocks 2 --small-encoders
python bench/ranks.py MODEL RANKS [--model-id FLUX.1-dev, or further server flags]
"""

import re
import sys
import tempfile
from pathlib import Path

from sglang_chunkflow.tools.ab.comparison import REPEATABLE
from sglang_chunkflow.tools.client import Request, Shape
from sglang_chunkflow.tools.server import Server
from sglang_chunkflow.units import KIB, MIB

STREAMED = ["--chunkflow", "--chunkflow-resident=0"]
ARMS = {
    "Stock offload": ([], "stock"),
    "`--chunkflow-shard off`": ([*STREAMED, "--chunkflow-shard=off"], "1"),
    "`--chunkflow-shard on`": ([*STREAMED, "--chunkflow-shard=on"], "1"),
}
_POOL_MAPPING = re.compile(r"chunkflow-pool.*?^Pss: +(\d+)", re.MULTILINE | re.DOTALL)


def pool_bytes(server: Server) -> int:
    """As the kernel counts them: a page that N processes map is 1/N in each."""
    maps = (Path(f"/proc/{process.pid}/smaps").read_text() for process in server.processes())
    return KIB * sum(int(kib) for text in maps for kib in _POOL_MAPPING.findall(text))


def measure(server: Server) -> list[int | str]:
    shape = Shape(64, 64, None if server.client.makes_images else 5)
    server.client.generate(Request(shape, steps=3, seed=1))
    ranks = server.client.stats()
    # Stock keeps no count. Each of its ranks holds every block, and fetches it in each pass.
    raw = sum(blocks.nbytes for blocks in ranks[0].block_lists)
    held = pool_bytes(server) if ranks[0].active else len(ranks) * raw
    sent = max(rank.wire_bytes_per_step for rank in ranks) if ranks[0].active else raw
    return [
        len(ranks),
        f"{held / MIB:,.0f} ({held / raw:.2f})",
        f"{server.host_bytes() / MIB:,.0f}",
        f"{sent / MIB:,.0f} ({sent / raw:.3f})",
        ranks[0].measured.latents_sha256[:8],
    ]


def main(model: str, ranks: str, *flags: str) -> None:
    print("| Arm | Ranks | DiT on the host, MiB | Whole server, MiB | Sent to a rank | Latents |")
    common = ["--model-path", model, f"--num-gpus={ranks}", f"--ulysses-degree={ranks}", *flags]
    with tempfile.TemporaryDirectory() as folder:
        for name, (own, mode) in ARMS.items():
            variables = {"CHUNKFLOW_MEASURE": mode, **REPEATABLE}
            with Server(
                [*common, "--sleep-on-idle", *own], Path(folder, "log"), variables
            ) as server:
                server.wait_ready()
                print("", name, *measure(server), "", sep=" | ", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3 or not sys.argv[2].isdecimal() or int(sys.argv[2]) < 2:
        sys.exit(f"Give a model and a count of ranks, from 2 up.\n\n{__doc__}")
    main(*sys.argv[1:])
