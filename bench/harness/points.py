"""What is asked of a server that runs `bench/plugin`."""

import math
from dataclasses import dataclass, replace

from bench_options import COPY_ENGINE, KERNEL, ONE_GPU, Options
from harness.models import tiny_model
from sglang_chunkflow.tools.client import Request, Shape
from sglang_chunkflow.tools.models.catalog import MODELS

TRANSPORTS = (ONE_GPU, COPY_ENGINE, KERNEL)
EMULATED = (COPY_ENGINE, KERNEL)


@dataclass(frozen=True)
class Point:
    """One case: a request on a model, over a transport, at an amount of weight memory."""

    group: str
    model: str
    blocks: int
    workload: str
    # Of the whole request. An emulated rank gets half its width.
    shape: Shape
    steps: int
    batch: int = 1
    in_paper: bool = False
    transport: str = ONE_GPU
    # A cap, as a share of the blocks' bytes. At 0 there is no cap, and nothing is resident.
    memory: float = 0
    extras: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        last = f"{self.memory:.0%}" if self.group.endswith("-memory") else self.transport
        return f"{self.group}/{self.workload}/{last}".lower().replace(" ", "-")

    @property
    def emulated(self) -> bool:
        return self.transport != ONE_GPU

    @property
    def family(self) -> str:
        return MODELS[self.model].family

    @property
    def branches(self) -> int:
        """Forward passes a step. FLUX and HunyuanVideo have their guidance distilled."""
        return 1 if self.family in ("flux", "hunyuan") else 2

    @property
    def grid(self) -> tuple[int, int, int]:
        """Frames, rows and columns of an output's tokens."""
        side = 32 if self.model == "wan-5b" else 16
        frames = ((self.shape.frames or 1) + 3) // 4
        return frames, self.shape.height // side, self.shape.width // side

    @property
    def tokens(self) -> int:
        """Image tokens of the whole request."""
        return self.batch * math.prod(self.grid)

    @property
    def request(self) -> Request:
        shape = replace(self.shape, width=self.shape.width // (2 if self.emulated else 1))
        return Request(shape, self.steps, prompt=Options(self.transport, self.batch, True).prompt)


def shrink(point: Point) -> Point:
    """The same case, under the same name, on a tiny model that a CPU can run."""
    model = tiny_model(point.model)
    frames = point.shape.frames and (5 if point.shape.frames < 40 else 9)
    shape, batch = Shape(192, 32, frames), min(point.batch, 2)
    return replace(point, model=model.name, blocks=model.blocks, shape=shape, batch=batch, steps=2)
