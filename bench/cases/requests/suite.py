"""The whole models, the machines that serve them, and what `chunkflow plan` says of each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from sglang_chunkflow.settings import Settings
from sglang_chunkflow.simulator import stock
from sglang_chunkflow.simulator.hardware import Hardware
from sglang_chunkflow.simulator.options import Option
from sglang_chunkflow.simulator.prediction import Predictor
from sglang_chunkflow.simulator.request import Run, chunkflow_run
from sglang_chunkflow.simulator.scenario import Job, Scenario, Split
from sglang_chunkflow.tools.client import Request, Shape
from sglang_chunkflow.tools.plan.models import load_model
from sglang_chunkflow.units import GIB


@dataclass(frozen=True)
class Machine:
    """One server's limits: on torch's allocator, and on the weights in RAM."""

    way: Literal["stock", "chunkflow"]
    gpu_gib: int
    weights_gib: int | None = None

    def __str__(self) -> str:
        name = "Stock" if self.way == "stock" else "ChunkFlow"
        return f"{name}, {self.gpu_gib}" + (f" and {self.weights_gib}" if self.weights_gib else "")


@dataclass(frozen=True)
class Group:
    """The machines for one model. Every one takes every size, with the model's usual guidance."""

    model: str
    steps: int
    shapes: Sequence[Shape]
    machines: Sequence[Machine]

    @property
    def requests(self) -> list[Request]:
        return [Request(shape, self.steps) for shape in self.shapes]


def _both(gpu_gib: int) -> list[Machine]:
    return [Machine("chunkflow", gpu_gib), Machine("stock", gpu_gib)]


GROUPS = {
    group.model: group
    for group in (
        Group(
            "wan-5b",
            5,
            [Shape(768, 512, 25), Shape(704, 416, 33), Shape(896, 512, 17)],
            [*_both(15), Machine("chunkflow", 11, 7)],
        ),
        Group("wan-i2v-14b", 3, [Shape(832, 480, 17), Shape(768, 512, 25)], _both(9)),
        Group(
            "flux-dev",
            5,
            [Shape(1280, 720), Shape(512, 512), Shape(1536, 1536)],
            _both(11),
        ),
        Group(
            "z-image-turbo", 9, [Shape(1024, 1024), Shape(768, 768), Shape(1536, 1024)], _both(7)
        ),
        Group(
            "hunyuan-video",
            4,
            [Shape(640, 368, 17), Shape(512, 320, 9), Shape(832, 480, 17)],
            _both(11),
        ),
        Group(
            "qwen-image-20b",
            4,
            # Stock keeps the same share at all three, as two of its servers would fill the host.
            [Shape(1024, 1024), Shape(1152, 1152), Shape(1280, 960)],
            _both(11),
        ),
    )
}


def predict(
    group: Group, request: Request, machine: Machine, hardware: Hardware, share: float | None = None
) -> Run:
    """`share` is that of stock's resident blocks. Without it, as many stay as fit."""
    found, shape, cap = load_model(group.model), request.shape, machine.gpu_gib * GIB
    job = Job(shape.width, shape.height, shape.frames or 1)
    job = replace(job, branches=found.default_job.branches, steps=request.steps)
    dit = replace(found.dit, has_16_bit_files=True)
    scenario = Scenario(dit, job, hardware, Split(), parts=found.parts)
    if machine.way == "stock":
        return stock.stock_run(scenario, cap, share=share)
    weights = machine.weights_gib and machine.weights_gib * GIB
    predictor = Predictor(scenario, Settings(gpu_memory=cap, host_memory=weights))
    return chunkflow_run(Option(predictor, predictor.choose()))
