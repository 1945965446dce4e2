"""Everything that `chunkflow plan` answers."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import NamedTuple

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.simulator import paper
from sglang_chunkflow.simulator.architecture import Dit
from sglang_chunkflow.simulator.copy_stream import SUSTAINED_SHARE
from sglang_chunkflow.simulator.hardware import Hardware
from sglang_chunkflow.simulator.options import Option, best_option, variants
from sglang_chunkflow.simulator.parts import Parts
from sglang_chunkflow.simulator.prediction import (
    CLOSE_ENOUGH,
    NoRoomError,
    Point,
    Predictor,
)
from sglang_chunkflow.simulator.remedies import remedies
from sglang_chunkflow.simulator.request import shortages_of
from sglang_chunkflow.simulator.scenario import (
    MAX_GPUS,
    Exchange,
    Job,
    Scenario,
    as_served,
    splits,
    workloads,
)
from sglang_chunkflow.simulator.step import Step, without_offload
from sglang_chunkflow.simulator.stock import stock_step
from sglang_chunkflow.simulator.verdict import Verdict, judge

# Offload counts as free within this much of no offload. Unpacking keeps it above 1.
FREE = 1.03
_SHARES = [eighths / 8 for eighths in range(9)]


class Question(NamedTuple):
    """What the user asks about. With no `exchange` given, the best exact one is picked."""

    dit: Dit
    parts: Parts
    job: Job
    hardware: Hardware
    gpus: int
    settings: Settings
    exchange: Exchange | None = None


@dataclass(frozen=True)
class Advice:
    """Every way to serve a request, and the best. The fields after `best` describe that one."""

    asked: Job
    verdict: Verdict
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


def _with_remedies(error: ChunkFlowError, scenario: Scenario, settings: Settings) -> ChunkFlowError:
    if not isinstance(error, NoRoomError) or not (changes := remedies(scenario, settings)):
        return error
    ways = " or ".join(change.flags for change in changes)
    return ChunkFlowError(f"{error} This request would run with {ways}.")


def _options(question: Question) -> list[Option]:
    dit, parts, job, hardware, gpus, settings, exchange = question
    job = as_served(dit, job, gpus)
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
        scenario = Scenario(dit, job, hardware, split, exchange or Exchange(), parts)
        try:
            options.append(best_option(scenario, settings, picks_exchange=exchange is None))
        except ChunkFlowError as error:  # V-Major's caches may fit with one split only.
            refusals.append(error)
    if not options:
        raise _with_remedies(refusals[0], scenario, settings)
    return options


def compare_splits(question: Question) -> tuple[list[Option], Option]:
    """Every split, and the best of those that fit, if any does."""
    options = _options(question)
    fitting = [option for option in options if not shortages_of(option.predictor)]
    if not fitting:
        return options, min(options, key=lambda option: option.predictor.activations)
    # SGLang's default comes first, and stays unless another is really faster.
    goal_s = CLOSE_ENOUGH * min(option.chosen.step.seconds for option in fitting)
    return options, next(option for option in fitting if option.chosen.step.seconds <= goal_s)


def advise(question: Question) -> Advice:
    options, best = compare_splits(question)
    scenario = best.scenario
    return Advice(
        asked=question.job,
        verdict=judge(options, best),
        options=options,
        best=best,
        variants=variants(best, question.settings),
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


def nothing_resident(scenario: Scenario, settings: Settings) -> Step:
    """With room for the activations on the card, and for the weights on the host."""
    lockstep = settings.lockstep is not False
    roomy = replace(scenario, hardware=replace(scenario.hardware, host_memory_bytes=None))
    settings = replace(settings, resident=0, lockstep=lockstep, slicing=False, host_memory=None)
    return Predictor(roomy, settings).at_share(0).step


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
