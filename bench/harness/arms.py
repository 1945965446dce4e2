"""An arm is one way to serve a model. This says what its server is started with."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from sglang_chunkflow.environment import MEASURE
from sglang_chunkflow.tools.ab.comparison import OFF, REPEATABLE, RESIDENT_FLAGS
from sglang_chunkflow.tools.ab.report import Arm, Kind
from sglang_chunkflow.tools.ab.stock_settings import StockSettings
from sglang_chunkflow.tools.client import Request
from sglang_chunkflow.tools.server import Server

T = TypeVar("T")

# An idle server must not spin, and every arm gets the same placement of the encoders and VAE.
SIDE_BY_SIDE_FLAGS = ("--performance-mode=manual", "--sleep-on-idle")
# SGLang's own limit on torch's allocator, in GiB.
GPU_CAP = "SGLANG_DIFFUSION_TEST_CAP_DEVICE_MEMORY_GIB"


@dataclass(frozen=True)
class Spec:
    """What sets one arm apart from the others. Equal specs share a process."""

    kind: Kind
    name: str
    flags: tuple[str, ...] = ()
    # Environment variables that are set to 1.
    switches: tuple[str, ...] = ()
    # Keeps otherwise equal arms apart, such as those of two models.
    only_for: str = ""

    @property
    def environment(self) -> dict[str, str]:
        mode = "stock" if self.kind == "stock" else "1"
        return {MEASURE: mode, **dict.fromkeys(self.switches, "1")}

    def new_arm(self) -> Arm:
        return Arm(self.kind, self.name, list(self.flags), self.environment)


NO_OFFLOAD_ARM = Spec("resident", "no offload", RESIDENT_FLAGS)
# With the encoders and the VAE on the GPU too.
ALL_RESIDENT_ARM = Spec("resident", "no offload", (*RESIDENT_FLAGS, "--performance-mode=speed"))


def stock_pipeline_arm(resident: float, *flags: str) -> Spec:
    """Stock offload of the DiT and the text encoder, with this share of the DiT resident."""
    settings = StockSettings(1, resident, "permanent" if resident else "forward")
    streamed = "--layerwise-offload-components=dit,text_encoder"
    return Spec("stock", f"stock ({settings})", (OFF, *settings.flags, streamed, *flags))


@dataclass(frozen=True)
class Setup:
    """What the servers of all the arms on one model have in common."""

    flags: Sequence[str]
    # The user's environment overrides `defaults`, and `overrides` beats all else.
    defaults: Mapping[str, str] = field(default_factory=REPEATABLE.copy)
    overrides: Mapping[str, str] = field(default_factory=dict)
    server: type[Server] = Server

    def environment(self, spec: Spec) -> dict[str, str]:
        return {**self.defaults, **os.environ, **spec.environment, **self.overrides}

    def start(self, spec: Spec, log: Path) -> Server:
        return self.server([*self.flags, *spec.flags], log, self.environment(spec))


def ulysses_flags(ranks: int) -> list[str]:
    return [f"--num-gpus={ranks}", f"--ulysses-degree={ranks}"]


def compile_kernels(server: Server, request: Request) -> None:
    """At a size from which `auto` learns nothing about `request`."""
    shape = replace(request.shape, width=request.shape.width - 32)
    server.client.generate(replace(request, shape=shape, steps=2))


def turns(arms: Sequence[T], rounds: int) -> Iterator[T]:
    """There and back, so that a drift in the link's speed falls on every arm alike."""
    for number in range(rounds):
        yield from reversed(arms) if number % 2 else arms
