"""All that ends with a request, or with the steps that some requests take together."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch

from sglang_chunkflow.fetch.model import ModelGroup, StreamedModel
from sglang_chunkflow.planning.residency import Plan
from sglang_chunkflow.planning.residency_search import ResidencySearch
from sglang_chunkflow.runtime.activation_memory import StageKey, StagePeaks
from sglang_chunkflow.runtime.autotuner import TrialRun
from sglang_chunkflow.runtime.lockstep import Lockstep
from sglang_chunkflow.runtime.step_timer import Step, StepTimer, Traffic

# Less growth than this, as from a longer negative prompt, is within the plan's margins.
_HIDDEN_GROWTH, _TOTAL_GROWTH = 1.125, 1.5


class RequestSize(NamedTuple):
    """What is known of a request's size before it runs."""

    pixels: int
    # Those of one frame of each output.
    frame_pixels: int = 1
    # The images and videos that it brings.
    inputs: int = 0


class InputSize(NamedTuple):
    """What a block receives."""

    # Its largest [batch, tokens, width] tensor, or failing that its largest of any shape.
    hidden_bytes: int
    total_bytes: int = 0

    @classmethod
    def of(cls, arguments: Iterable[Any]) -> Self:
        tensors = list(_tensors(arguments))
        sequences = [tensor for tensor in tensors if tensor.ndim == 3] or tensors
        hidden_bytes = max((tensor.nbytes for tensor in sequences), default=0)
        return cls(hidden_bytes, sum(tensor.nbytes for tensor in tensors))

    @classmethod
    def of_passes(cls, sizes: Sequence["InputSize"]) -> Self:
        """One computes at a time, while the others hold their hidden states."""
        hidden = [size.hidden_bytes for size in sizes]
        return cls(max(hidden), sum(hidden))

    @property
    def key(self) -> tuple[int, int]:
        """The second measure is coarse, so that not every length of prompt is a size of its own."""
        return self.hidden_bytes, max(1, round(self.total_bytes / max(1, self.hidden_bytes)))

    def outgrows(self, old: "InputSize") -> bool:
        return (
            self.hidden_bytes > _HIDDEN_GROWTH * old.hidden_bytes
            or self.total_bytes > _TOTAL_GROWTH * max(old)
        )


def _tensors(arguments: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in arguments:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple):
            yield from _tensors(value)


@dataclass(eq=False)
class ComponentRun:
    """One group of DiTs denoising at one size. When its blocks' inputs grow, another follows."""

    group: ModelGroup
    size: InputSize
    branches: int
    can_share: bool
    is_sliced: bool
    # What was free as it began, with what ChunkFlow held.
    reach_bytes: int
    # What it would like for the text cache.
    cache_bytes: int
    search: ResidencySearch
    # Its `branches` are the passes of several requests, and its size that of all of them.
    is_shared: bool = False
    # `auto` leaves generous room until it has seen what a step of this size needs.
    is_probing: bool = False
    was_searching: bool = False
    trials: TrialRun = field(init=False)
    plan: Plan = field(init=False)
    # The plan that it had to take from another rank.
    imposed: Plan | None = None
    # Whether the plan may change between steps.
    may_move: bool = False
    steps_under_plan: int = 0
    # The block calls of its first step. A step with another number has skipped some.
    full_calls: int = 0
    # The block at which each model's inputs are sized, once a pass.
    first_blocks: dict[StreamedModel, int] = field(default_factory=dict)

    @property
    def stage(self) -> StageKey:
        passes = "shared" if self.is_shared else self.branches
        kind = self.group.architecture, self.group.variant, passes, self.is_sliced
        return StageKey(kind, self.size.key)

    def passes_of(self, step: Step) -> int:
        """How often the step fetched each block."""
        calls = round(step.block_calls / len(self.group.blocks))
        return max(1, calls // (step.branches or 1) if step.in_lockstep else calls)


@dataclass(eq=False)
class RequestState:
    """One request on one rank. With `members`, it stands for the steps that they share."""

    size: RequestSize
    timer: StepTimer
    peaks: StagePeaks
    # The rank's counters as it began, and as its latest step ended.
    first_traffic: Traffic
    traffic: Traffic
    # Whether this attempt ran out of memory on this rank, and whether an earlier one did.
    ran_out: bool = False
    at_minimum: bool = False
    # Whether it would run again, and nobody would see anything of this attempt.
    may_spoil: bool = False
    # It goes on with wrong values, only so that other ranks are not left waiting.
    is_spoilt: bool = False
    # SGLang runs no encoder for a prompt that it has cached.
    has_encoded: bool = False
    # Its DiT's blocks run their activations in slices.
    is_sliced: bool = False
    runs: list[ComponentRun] = field(default_factory=list)
    # The open one, and whether SGLang has said within a step that it is done with its model.
    run: ComponentRun | None = None
    is_released: bool = False
    # The stages outside denoising, which residents must sit through, and the memory in reach there.
    idle_reach: dict[StageKey, int] = field(default_factory=dict)
    # Even once they are freed, what was allocated among them may leave the memory in pieces.
    had_residents: bool = False
    # The running step's guidance branches, and what they hold while they wait for each other.
    branches: int = 1
    lockstep: Lockstep | None = None
    waiting_bytes: int = 0
    # For its latest plan, from steps that ran before that plan did.
    predicted_step_ms: float | None = None
    # Whether others were in flight with it. While it has no run of its own for their sake, the
    # DiTs that it denoises with, and the stage that will follow them.
    had_company: bool = False
    paused: tuple[ModelGroup, StageKey] | None = None
    # The request of each of a shared step's passes, and what their first block has received.
    members: Sequence["RequestState"] = ()
    member_sizes: list[InputSize] = field(default_factory=list)

    def add_run(self, run: ComponentRun, *, due_bytes: int = 0) -> None:
        """Once its plan is in force, but for `due_bytes` that its blocks will allocate."""
        self.peaks.begin(run.stage, due_bytes=due_bytes)
        self.runs.append(run)
        self.run = run

    @property
    def keeps_no_residents(self) -> bool:
        return self.at_minimum or self.is_spoilt

    @property
    def is_in_mid_step(self) -> bool:
        """Whether blocks have run in the current step."""
        return bool(self.timer.current.block_calls and (self.timer.in_step or self.lockstep))

    @property
    def is_denoising(self) -> bool:
        return self.timer.in_step or self.run is not None

    @property
    def latest_stage(self) -> StageKey:
        if self.runs and self.is_denoising:
            return self.runs[-1].stage
        return next(reversed(self.idle_reach), self.first_stage)

    @property
    def first_stage(self) -> StageKey:
        """Encoding an image or a video takes far more than encoding a prompt."""
        return StageKey(("before", self.size.inputs > 0), self.size, may_be_skipped=True)

    def pause(self, group: ModelGroup, size: InputSize) -> None:
        self.paused = group, StageKey("after", (size.hidden_bytes, self.size.frame_pixels))

    def first_runs(self) -> Sequence[ComponentRun]:
        """Each group's first, in the order that they ran. Groups that have joined are left out."""
        first: dict[ModelGroup, ComponentRun] = {}
        for run in self.runs:
            if run.group.models[0].group is run.group:
                first.setdefault(run.group, run)
        return list(first.values())
