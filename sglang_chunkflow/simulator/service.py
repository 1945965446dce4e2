"""Throughput and latency for several clients, over each way to divide the GPUs into replicas.

Each client sends its next request as soon as it has an answer, and replicas get equal numbers of
clients. So the layout with the most throughput also has the least mean latency.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.planning import budget
from sglang_chunkflow.planning.admission import Admission, LinkTimes, Waiting
from sglang_chunkflow.planning.forecast import StepTimes
from sglang_chunkflow.planning.residency import Plan
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.simulator.advice import Question, compare_splits
from sglang_chunkflow.simulator.options import Option
from sglang_chunkflow.simulator.prediction import CLOSE_ENOUGH, Predictor
from sglang_chunkflow.simulator.request import Run, chunkflow_run, denoising_s, keeps_encoders
from sglang_chunkflow.simulator.verdict import AS_FAST, judge

MAX_CLIENTS = 4096


@dataclass(frozen=True)
class Replica:
    """One way for a replica to work through its queue."""

    # For one request, and then for each larger number that share their steps.
    runs: tuple[Run, ...]
    # ChunkFlow's, for the last of them.
    option: Option

    @property
    def run(self) -> Run:
        return self.runs[-1]

    @property
    def together(self) -> int:
        return len(self.runs)

    def requests_per_s(self, clients: int) -> float:
        if not (count := min(clients, self.together)):
            return 0
        run = self.runs[count - 1]
        in_turn_s = run.seconds - run.denoise_s + run.refill_s
        return count / (run.denoise_s + count * in_turn_s)


@dataclass(frozen=True)
class Layout:
    """The GPUs as equal replicas. `question` is about one of them."""

    question: Question
    replicas: int
    clients: int
    # Without offload, under stock and under ChunkFlow, as far as each fits.
    ways: tuple[Replica, ...] = ()
    # Why the server would refuse it.
    refusal: str | None = None

    def requests_per_s(self, way: Replica) -> float:
        each, more = divmod(self.clients, self.replicas)
        fewer = self.replicas - more
        return more * way.requests_per_s(each + 1) + fewer * way.requests_per_s(each)

    @property
    def best(self) -> Replica | None:
        most = max(map(self.requests_per_s, self.ways), default=0)
        return next((w for w in self.ways if AS_FAST * self.requests_per_s(w) >= most), None)

    @property
    def throughput(self) -> float:
        return self.requests_per_s(self.best) if self.best else 0


@dataclass(frozen=True)
class Service:
    """Every layout, from the most replicas to one."""

    layouts: tuple[Layout, ...]

    @property
    def best(self) -> Layout:
        """Of close ones, that with fewer collectives. If none runs, all the GPUs as one."""
        if not (most := max(layout.throughput for layout in self.layouts)):
            return self.layouts[-1]
        return next(layout for layout in self.layouts if CLOSE_ENOUGH * layout.throughput >= most)


def _link_times(alone: Option, predictor: Predictor, plan: Plan, wire_bytes: int) -> LinkTimes:
    host, beside = predictor.host, predictor.budget - plan.device_bytes
    may_trade = budget.may_fill_memory(predictor.settings) and not host.pass_bytes(plan)
    keeps = may_trade and keeps_encoders(alone, denoising_s(alone))
    encoders = (host.encoder_wire_bytes * keeps, beside) if may_trade else ()
    return LinkTimes.of(predictor.scenario.hardware.link_bytes_per_s, wire_bytes, *encoders)


def _admission(alone: Option, settings: Settings) -> Admission:
    """The server's, once it has timed such a request. That counts as one pixel."""
    admission, step = Admission(settings), alone.chosen.step
    times = StepTimes(1e3 * step.seconds, 1e3 * step.wait_s, 1e3 * step.unpack_s)
    link = _link_times(alone, alone.predictor, alone.chosen.plan, step.wire_bytes)
    admission.learn(times, 1, link)
    return admission


def _shared(alone: Option, count: int, admission: Admission) -> tuple[Run, Option] | None:
    """Requests in lockstep are further branches of one step. `None` if they do not fit."""
    job = alone.scenario.job
    scenario = replace(alone.scenario, job=replace(job, branches=count * job.branches))
    predictor = Predictor(scenario, replace(alone.settled, lockstep=True))
    fullest = predictor.fullest()
    given_ms = admission.encoders_room_ms(
        count, _link_times(alone, predictor, fullest, fullest.wire_bytes)
    )
    plan = predictor.fullest(int(given_ms * scenario.hardware.link_bytes_per_s / 1e3))
    option = Option(predictor, predictor.point(plan if plan.overlaps else fullest), alone.flags)
    run = chunkflow_run(option)
    return None if run.shortages or run.is_sliced else (run, option)


def _may_share(alone: Replica) -> bool:
    """Whether the server would let such requests share their steps."""
    scenario = alone.option.scenario
    return scenario.dit.is_fully_supported and not (
        alone.run.is_sliced
        or scenario.exchange.names
        or scenario.job.branches < scenario.split.cfg
        or (scenario.rank_branches > 1 and alone.option.settings.lockstep is False)
    )


def _sharing(alone: Replica, question: Question, clients: int) -> Replica:
    """As many requests together as the server would admit."""
    replica, admission = alone, _admission(alone.option, question.settings)
    while _may_share(alone) and (count := replica.together) < clients:
        if not admission.admits([1] * count, Waiting(1, question.job.steps, count + 1 == clients)):
            break
        if (found := _shared(alone.option, count + 1, admission)) is None:
            break
        replica = Replica((*replica.runs, found[0]), found[1])
    return replica


def _questions(question: Question) -> Iterator[tuple[int, Question]]:
    """A replica lies within a host, or takes whole hosts."""
    gpus, hardware = question.gpus, question.hardware
    host_gpus = gpus // hardware.hosts
    for each in (n for n in range(1, gpus + 1) if gpus % n == 0):
        if host_gpus % each == 0 or each % host_gpus == 0:
            own = replace(
                hardware, hosts=max(each // host_gpus, 1), replicas=max(host_gpus // each, 1)
            )
            yield gpus // each, question._replace(gpus=each, hardware=own)


def _layout(question: Question, replicas: int, clients: int) -> Layout:
    try:
        options, best = compare_splits(question)
    except ChunkFlowError as error:
        return Layout(question, replicas, clients, refusal=str(error))
    ways = [Replica((run,), best) for run in judge(options, best).runs if not run.shortages]
    if ways and ways[-1].run.way == "chunkflow":
        ways[-1] = _sharing(ways[-1], question, -(-clients // replicas))
    return Layout(question, replicas, clients, tuple(ways))


def plan_service(question: Question, clients: int) -> Service:
    return Service(tuple(_layout(one, count, clients) for count, one in _questions(question)))
