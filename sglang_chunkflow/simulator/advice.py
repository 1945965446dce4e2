"""Everything that `chunkflow plan` answers."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.simulator import paper
from sglang_chunkflow.simulator.architecture import Dit
from sglang_chunkflow.simulator.copy_stream import SUSTAINED_SHARE
from sglang_chunkflow.simulator.hardware import Hardware
from sglang_chunkflow.simulator.options import Option, best_option, variants
from sglang_chunkflow.simulator.prediction import CLOSE_ENOUGH, Point, Predictor, stock_step
from sglang_chunkflow.simulator.scenario import (
    FRAME_STRIDE,
    MAX_BATCH,
    MAX_FRAMES,
    MAX_GPUS,
    Exchange,
    Job,
    Scenario,
    as_served,
    splits,
)
from sglang_chunkflow.simulator.step import Step, without_offload

# Offload counts as free within this much of no offload. Unpacking keeps it above 1.
FREE = 1.03
_SHARES = [eighths / 8 for eighths in range(9)]


@dataclass(frozen=True)
class Advice:
    """Every way to serve a request, and the best. The fields after `best` describe that one."""

    asked: Job
    options: list[Option]
    best: Option
    variants: list[Option]
    curve: list[Point]
    no_offload: Step
    stock: Step
    # The smallest request at this size that needs no residents, if any does within the limits.
    free_from: Job | None
    # The paper's threshold, in frames for a video and as a batch for an image.
    closed_form: float


def _options(
    dit: Dit, job: Job, hardware: Hardware, gpus: int, settings: Settings, exchange: Exchange | None
) -> list[Option]:
    ways = splits(dit, gpus, hardware.hosts)
    if (
        exchange
        and exchange.names
        and not (ways := [split for split in ways if split.takes_exchange])
    ):
        more = (n for n in range(2, MAX_GPUS + 1) if any(s.takes_exchange for s in splits(dit, n)))
        raise ChunkFlowError(
            f"--chunkflow-exchange needs Ulysses without a ring, which this model's {dit.heads} "
            f"heads allow on {', '.join(map(str, more)) or 'no number of'} GPUs, not on {gpus}. "
            "Change --num-gpus, or leave it out."
        )
    options, refusals = [], []
    for split in ways:
        scenario = Scenario(dit, job, hardware, split, exchange or Exchange())
        try:
            options.append(best_option(scenario, settings, picks_exchange=exchange is None))
        except ChunkFlowError as error:  # V-Major's caches may fit with one split only.
            refusals.append(error)
    if not options:
        raise refusals[0]
    return options


def advise(
    dit: Dit, job: Job, hardware: Hardware, gpus: int, settings: Settings, exchange: Exchange | None
) -> Advice:
    """With no `exchange` given, it picks among the exact ones."""
    options = _options(dit, as_served(dit, job, gpus), hardware, gpus, settings, exchange)
    # SGLang's default comes first, and stays unless another is really faster.
    goal_s = CLOSE_ENOUGH * min(option.chosen.step.seconds for option in options)
    best = next(option for option in options if option.chosen.step.seconds <= goal_s)
    scenario = best.scenario
    return Advice(
        asked=job,
        options=options,
        best=best,
        variants=variants(best, settings),
        curve=_curve(best),
        no_offload=without_offload(scenario),
        stock=stock_step(scenario),
        free_from=free_from(scenario, best.settled),
        closed_form=_closed_form(scenario),
    )


def _curve(option: Option) -> list[Point]:
    """By memory. Raw residents appear once they beat every point that takes less."""
    at_share, chosen = option.predictor.at_share, option.chosen
    packed = [at_share(share, packed_residents=True) for share in _SHARES]
    raw = [at_share(share) for share in _SHARES[1:]] if packed[-1].plan.packed_residents else []
    curve: list[Point] = []
    for point in sorted([*packed, *raw], key=lambda point: point.weight_bytes):
        if not curve or point.step.seconds < 0.998 * curve[-1].step.seconds:
            curve.append(point)
    others = [point for point in curve if point.plan != chosen.plan]
    return sorted([chosen, *others], key=lambda point: point.weight_bytes)


def workloads(scenario: Scenario) -> Sequence[Job]:
    """Every length of clip, or every batch of images, at this size."""
    job = scenario.job
    if scenario.dit.is_video:
        clips = (replace(job, frames=n) for n in range(1, MAX_FRAMES + 1, FRAME_STRIDE))
        return [
            clip for clip in clips if clip == as_served(scenario.dit, clip, scenario.split.gpus)
        ]
    return [replace(job, batch=n) for n in range(1, MAX_BATCH + 1)]


def nothing_resident(scenario: Scenario, settings: Settings) -> Step:
    """On a card with room for the activations."""
    lockstep = settings.lockstep is not False
    return Predictor(scenario, replace(settings, resident=0, lockstep=lockstep)).at_share(0).step


def free_from(scenario: Scenario, settings: Settings) -> Job | None:
    def is_free(job: Job) -> bool:
        other = replace(scenario, job=job)
        return nothing_resident(other, settings).seconds <= FREE * without_offload(other).seconds

    jobs = workloads(scenario)
    index = bisect_left(jobs, True, key=is_free)
    return jobs[index] if index < len(jobs) else None


def _closed_form(scenario: Scenario) -> float:
    dit, rates, ranks = scenario.dit, scenario.hardware, scenario.split.sequence
    link = rates.link_bytes_per_s * SUSTAINED_SHARE
    flops = paper.critical_flops(dit.block_bytes / sum(dit.depths), rates.gemm_flops_per_s, link)
    if not dit.is_video:
        return paper.critical_batch(dit, scenario.tokens, ranks, flops)
    frames = paper.critical_frames(dit, scenario.frame_tokens, scenario.job.batch, ranks, flops)
    return max(frames, 1)
