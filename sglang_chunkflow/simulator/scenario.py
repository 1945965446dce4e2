"""What a prediction is about: a request to a model, split over some GPUs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from sglang_chunkflow.exchange_settings import (
    TENSORS_KEPT,
    TOPOLOGY,
    V_FIRST,
    V_MAJOR,
    ExchangeSettings,
)
from sglang_chunkflow.simulator.architecture import VALUE_BYTES, Dit
from sglang_chunkflow.simulator.fabric import Fabric
from sglang_chunkflow.simulator.hardware import Hardware
from sglang_chunkflow.simulator.parts import NO_PARTS, Parts

MAX_SIDE, MAX_FRAMES, MAX_BATCH, MAX_GPUS = 8192, 1000, 256, 64
USUAL_STEPS, MAX_STEPS = 50, 1000


@dataclass(frozen=True)
class Job:
    """A request, as far as it sets the work."""

    width: int
    height: int
    frames: int = 1
    batch: int = 1
    # Passes a step: two with classifier-free guidance.
    branches: int = 1
    steps: int = USUAL_STEPS

    def __str__(self) -> str:
        frames = f"x{self.frames}" if self.frames > 1 else ""
        batch = f", batch {self.batch}" if self.batch > 1 else ""
        return f"{self.width}x{self.height}{frames}{batch}"

    @property
    def frame_pixels(self) -> int:
        """Of the whole batch."""
        return self.batch * self.width * self.height

    @property
    def pixels(self) -> int:
        return self.frames * self.frame_pixels


def as_served(dit: Dit, job: Job, gpus: int) -> Job:
    """With the size and frames that SGLang would really make."""
    if dit.takes_images and (scale := dit.max_frame_pixels / (job.width * job.height)) < 1:
        sides = (round(side * math.sqrt(scale)) // dit.side for side in (job.width, job.height))
        width, height = (side * dit.side for side in sides)
        job = replace(job, width=width, height=height)
    latent_frames = dit.latent_frames(job.frames)
    if dit.family == "hunyuan":  # Its GPUs take whole latent frames.
        latent_frames = math.ceil(latent_frames / gpus) * gpus
    elif dit.takes_images and job.frames % dit.frame_stride == 0:
        latent_frames += 1
    return replace(job, frames=dit.frames(latent_frames))


@dataclass(frozen=True)
class Split:
    """GPUs that take a guidance branch each, times GPUs that share the tokens."""

    cfg: int = 1
    sequence: int = 1
    # Gather keys and values, in place of Ulysses' all-to-alls.
    gather: bool = False
    # The factor of `sequence` that ring attention covers. Ulysses covers the rest.
    ring: int = 1

    def __str__(self) -> str:
        exchange = "K/V gather" if self.gather else "Ulysses"
        parts = [("CFG parallel", self.cfg), (exchange, self.sequence // self.ring)]
        parts.append(("ring", self.ring))
        return " x ".join(f"{name} {n}" for name, n in parts if n > 1) or "one GPU"

    @property
    def gpus(self) -> int:
        return self.cfg * self.sequence

    @property
    def ulysses(self) -> int:
        return 1 if self.gather else self.sequence // self.ring

    @property
    def takes_exchange(self) -> bool:
        """`--chunkflow-exchange` works on Ulysses alone."""
        return self.ulysses > 1 and self.ring == 1

    @property
    def flags(self) -> list[str]:
        """Beside `--num-gpus`. SGLang picks the gather itself, and only then can fall back."""
        flags = ["--cfg-parallel-size", str(self.cfg)] * (self.cfg > 1)
        if self.sequence > 1 and not self.gather:
            flags += ["--ulysses-degree", str(self.ulysses)]
        return flags + ["--ring-degree", str(self.ring)] * (self.ring > 1)


def default_split(dit: Dit, gpus: int) -> Split:
    """What SGLang does with `--num-gpus` alone."""
    is_excepted = dit.family == "ltx-2" and gpus in (4, 8)
    cfg = 2 if dit.is_guided and gpus % 2 == 0 and not is_excepted else 1
    return Split(cfg, gpus // cfg, gather=gpus // cfg == 2)


def splits(dit: Dit, gpus: int, hosts: int = 1) -> list[Split]:
    """SGLang's default, then Ulysses with and without CFG parallel, where the heads divide.

    A ring covers what Ulysses cannot, and may also cover the step from host to host.
    """
    default = default_split(dit, gpus)
    found = [default]
    for cfg in (default.cfg, 1):
        sequence = gpus // cfg
        widest = math.gcd(sequence, dit.heads)
        in_host = math.gcd(widest, gpus // hosts)
        found.append(Split(cfg, sequence, ring=sequence // in_host))
        if widest == sequence:
            found.append(Split(cfg, sequence))
    return [split for split in dict.fromkeys(found) if dit.heads % split.ulysses == 0]


@dataclass(frozen=True)
class Exchange:
    """How Ulysses' all-to-alls run."""

    v_first: bool = False
    topology: bool = False
    # V-Major's, as a mean over a request's steps. `None` without it.
    skip_share: float | None = None

    @classmethod
    def of(cls, asked: ExchangeSettings | None, steps: int = USUAL_STEPS) -> Self:
        if asked is None:
            return cls()
        mean = sum(asked.skip_share(step, steps) for step in range(steps)) / steps
        names = asked.strategies
        return cls(V_FIRST in names, TOPOLOGY in names, mean if asked.is_lossy else None)

    @property
    def names(self) -> list[str]:
        used = {
            V_FIRST: self.v_first,
            TOPOLOGY: self.topology,
            V_MAJOR: self.skip_share is not None,
        }
        return [name for name in used if used[name]]


@dataclass(frozen=True)
class Scenario:
    """A request to a model on some hardware, with the work split in one way."""

    dit: Dit
    job: Job
    hardware: Hardware
    split: Split
    exchange: Exchange = Exchange()
    parts: Parts = NO_PARTS

    @property
    def fabric(self) -> Fabric:
        return Fabric(self.hardware, self.split.gpus)

    @property
    def host_ranks(self) -> int:
        return self.fabric.host_gpus * self.hardware.replicas

    @property
    def frame_tokens(self) -> int:
        return (self.job.width // self.dit.side) * (self.job.height // self.dit.side)

    @property
    def tokens(self) -> int:
        """Of one image or clip."""
        return self.frame_tokens * self.dit.latent_frames(self.job.frames) + self.dit.input_tokens

    @property
    def rank_tokens(self) -> int:
        """Rows of one rank's hidden states."""
        text = self.dit.text_tokens * self.dit.joins_text
        return self.job.batch * math.ceil((self.tokens + text) / self.split.sequence)

    @property
    def rank_branches(self) -> int:
        return math.ceil(self.job.branches / self.split.cfg)

    @property
    def hidden_bytes(self) -> int:
        return self.rank_tokens * self.dit.width * VALUE_BYTES

    @property
    def cache_bytes(self) -> int:
        if not self.dit.caches_text:
            return 0
        text_bytes = self.job.batch * self.dit.text_tokens * self.dit.width * VALUE_BYTES
        return 2 * text_bytes * sum(self.dit.depths) * self.rank_branches

    @property
    def exchange_cache_bytes(self) -> int:
        if self.exchange.skip_share is None:
            return 0
        return TENSORS_KEPT * self.hidden_bytes * sum(self.dit.depths) * self.rank_branches


def workloads(scenario: Scenario) -> Sequence[Job]:
    """Every length of clip, or every batch of images, at this size."""
    job = scenario.job
    if scenario.dit.is_video:
        clips = (
            replace(job, frames=n) for n in range(1, MAX_FRAMES + 1, scenario.dit.frame_stride)
        )
        return [
            clip for clip in clips if clip == as_served(scenario.dit, clip, scenario.split.gpus)
        ]
    return [replace(job, batch=n) for n in range(1, MAX_BATCH + 1)]
