"""The arms of a case. Arms that are equal share a process, whichever case they belong to."""

import json
import struct
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench_options import HAS_PEER, NO_PROBE
from sglang_chunkflow.environment import MEASURE
from sglang_chunkflow.stats import BlockList
from sglang_chunkflow.tools.ab import stock_settings
from sglang_chunkflow.tools.ab.comparison import OFF, RESIDENT_FLAGS
from sglang_chunkflow.tools.ab.report import Arm, Kind
from sweep.suite import PACK_OFF, PAPER_CHUNK, STARTUP, WHOLE, YIELD_OFF, YIELD_ON, Point

NO_OFFLOAD, STOCK, PAPER, DEFAULTS = "no offload", "best stock", "paper's method", "ChunkFlow"
DIFFUSERS_RESIDENT, DIFFUSERS = "diffusers, resident", "diffusers, group offload"

_VARIANTS = {PACK_OFF: "pack=off", YIELD_ON: "yield=on", YIELD_OFF: "yield=off"}
_GATE_ALONE = ("pack=off", "lockstep=off", "text-cache=off", "yield=on")
# Two of buffers, and under two for the text cache and the waiting branch. With few blocks, those
# last would buy stock a share of the model that they do not at full depth, so it gets none.
_WHOLE_MODELS_BLOCKS = 4


@dataclass(frozen=True)
class Spec:
    kind: Kind
    name: str
    flags: tuple[str, ...] = ()
    has_peer: bool = False
    # `auto` learns by request shape, so each transport needs a server of its own.
    tunes_for: str | None = None

    @property
    def is_diffusers(self) -> bool:
        return self.name in (DIFFUSERS_RESIDENT, DIFFUSERS)

    @property
    def environment(self) -> dict[str, str]:
        switches = {HAS_PEER: self.has_peer, NO_PROBE: self.kind == "chunkflow"}
        environment = {name: "1" for name, on in switches.items() if on}
        return {MEASURE: "stock" if self.kind == "stock" else "1", **environment}

    def new_arm(self) -> Arm:
        return Arm(self.kind, self.name, list(self.flags), self.environment)


@dataclass(frozen=True)
class Sizes:
    """A DiT's weights, known before any server starts."""

    lists: list[BlockList]
    fixed_bytes: int

    @property
    def block_bytes(self) -> int:
        return sum(entry.nbytes for entry in self.lists)

    @classmethod
    def read(cls, folder: Path) -> "Sizes":
        lists: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        fixed = 0
        for path in (folder / "transformer").glob("*.safetensors"):
            with path.open("rb") as file:
                header = json.loads(file.read(*struct.unpack("<Q", file.read(8))))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                start, end = entry["data_offsets"]
                owner, index, *_ = *name.split("."), ""
                if owner.endswith("blocks"):
                    lists[owner][index] += end - start
                else:
                    fixed += end - start
        found = [BlockList("transformer", len(s), sum(s.values())) for s in lists.values()]
        return cls(found, fixed)


def chunk_arm(size: str) -> str:
    return PAPER if size == PAPER_CHUNK else f"{PAPER}, {size}"


def stock_arms(lists: Sequence[BlockList], allowance: int) -> list[Spec]:
    """With one transformer, the residents' lifetime changes only a request's first step."""
    found = stock_settings.candidates(lists, allowance)
    return [
        Spec("stock", f"stock ({settings})", (OFF, *settings.flags))
        for settings in found
        if settings.lifetime == "permanent" or not settings.resident
    ]


def arms_of(point: Point, sizes: Sizes) -> list[Spec]:
    allowance = int(point.memory * sizes.block_bytes)
    # Servers share the GPU, so nothing may depend on how much of it is free.
    memory = f"memory={sizes.fixed_bytes + allowance}" if point.memory else "resident=0"

    def flags(*options: str) -> tuple[str, ...]:
        return ("--chunkflow=on", *(f"--chunkflow-{option}" for option in (memory, *options)))

    def tuned(name: str, *options: str) -> Spec:
        return Spec("chunkflow", name, flags(*options), point.emulated, point.transport)

    def paper(chunk: str) -> Spec:
        return Spec("chunkflow", chunk_arm(chunk), flags(*_GATE_ALONE, f"chunk-size={chunk}"))

    if point.group == WHOLE:
        allowance = _WHOLE_MODELS_BLOCKS * sizes.block_bytes // point.blocks + 1
    specs = [*stock_arms(sizes.lists, allowance), tuned(DEFAULTS)]
    if point.group == STARTUP:
        return specs
    specs += [Spec("resident", NO_OFFLOAD, RESIDENT_FLAGS), paper(PAPER_CHUNK)]
    specs += [tuned(x, _VARIANTS[x]) if x in _VARIANTS else paper(x) for x in point.extras]
    if point.has_diffusers:
        specs += [Spec("resident", DIFFUSERS_RESIDENT), Spec("stock", DIFFUSERS)]
    return specs
