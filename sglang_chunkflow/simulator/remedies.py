"""The least changes with which a request that does not fit would run under ChunkFlow."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from sglang_chunkflow.settings import OPTIONS, Settings, flag_of
from sglang_chunkflow.simulator.hardware import Hardware, with_memory
from sglang_chunkflow.simulator.prediction import Predictor
from sglang_chunkflow.simulator.request import shortages_of
from sglang_chunkflow.simulator.scenario import (
    MAX_GPUS,
    Job,
    Scenario,
    as_served,
    splits,
    workloads,
)
from sglang_chunkflow.units import GIB

T = TypeVar("T")

# In GiB.
_SIZES = range(1, 4096)
_MOST_HOST_GPUS = 8
# Sides shrink by 64ths, and to no less than a quarter.
_SCALES = [n / 64 for n in range(63, 15, -1)]
_CAPS = ("gpu_memory", "host_memory")
_LIMITING = ("resident", "slicing", "lockstep", *_CAPS)


class Remedy(NamedTuple):
    """One change: flags of `chunkflow plan` with their new values."""

    flags: str
    meaning: str


def _runs(scenario: Scenario, settings: Settings) -> bool:
    return not shortages_of(Predictor(scenario, settings))


def _first(values: Sequence[T], works: Callable[[T], bool]) -> list[T]:
    """The first that works, if any does. All after it must work too."""
    index = bisect_left(values, True, key=works)
    return list(values[index : index + 1])


def _of_flags(scenario: Scenario, settings: Settings) -> Iterator[Remedy]:
    for option in (option for option in OPTIONS if option.field in _LIMITING):

        def works(value: object, field: str = option.field) -> bool:
            return _runs(scenario, replace(settings, **{field: value}))  # type: ignore[arg-type]

        if getattr(settings, option.field) is None or not works(None):
            continue
        if option.field not in _CAPS:
            yield Remedy(f"{flag_of(option.key)} auto", "the server's own choice")
            continue
        for gib in _first(_SIZES, lambda gib: works(gib * GIB)):
            yield Remedy(f"{flag_of(option.key)} {gib}GiB", "a higher cap")


def _with_ram(scenario: Scenario, nbytes: int | None) -> Scenario:
    return replace(scenario, hardware=replace(scenario.hardware, host_memory_bytes=nbytes))


def _least_ram(scenario: Scenario, settings: Settings) -> list[int]:
    return _first(_SIZES, lambda gib: _runs(_with_ram(scenario, gib * GIB), settings))


def _with_least_ram(remedy: Remedy, changed: Scenario, settings: Settings) -> Iterator[Remedy]:
    for ram in _least_ram(changed, settings):
        yield Remedy(f"{remedy.flags} --host-memory {ram}GiB", f"{remedy.meaning}, and more RAM")


def _of_the_request(scenario: Scenario, settings: Settings) -> Iterator[Remedy]:
    """Where no smaller request is enough, one may be with more RAM."""
    yield from (alone := [remedy for remedy, _ in _smaller_requests(scenario, settings)])
    if not alone and not _runs(roomy := _with_ram(scenario, None), settings):
        for remedy, job in _smaller_requests(roomy, settings):
            yield from _with_least_ram(remedy, replace(scenario, job=job), settings)


def _smaller_requests(scenario: Scenario, settings: Settings) -> Iterator[tuple[Remedy, Job]]:
    job, side = scenario.job, scenario.dit.side

    def works(**changes: int) -> bool:
        return _runs(replace(scenario, job=replace(job, **changes)), settings)

    for batch in _first(range(job.batch - 1, 0, -1), lambda batch: works(batch=batch)):
        yield Remedy(f"--batch {batch}", "a smaller batch"), replace(job, batch=batch)
    lengths = [other.frames for other in workloads(scenario) if 1 < other.frames < job.frames]
    for frames in _first(lengths[::-1], lambda frames: works(frames=frames)):
        remedy = Remedy(f"--size {job.width}x{job.height}x{frames}", "a shorter clip")
        yield remedy, replace(job, frames=frames)
    sizes = [
        [max(int(scale * pixels) // side, 1) * side for pixels in (job.width, job.height)]
        for scale in _SCALES
    ]
    for width, height in _first(sizes, lambda size: works(width=size[0], height=size[1])):
        frames_part = f"x{job.frames}" * scenario.dit.is_video
        remedy = Remedy(f"--size {width}x{height}{frames_part}", "a smaller picture")
        yield remedy, replace(job, width=width, height=height)


def _of_the_machine(scenario: Scenario, settings: Settings) -> Iterator[Remedy]:
    hardware = scenario.hardware

    def works(other: Hardware) -> bool:
        return _runs(replace(scenario, hardware=other), settings)

    def least_card(base: Hardware) -> list[int]:
        return _first(_SIZES, lambda gib: works(with_memory(base, gib * GIB)))

    def with_gpus(gpus: int) -> bool:
        job = as_served(scenario.dit, scenario.job, gpus)
        ways = splits(scenario.dit, gpus, hardware.hosts)
        ways = [way for way in ways if way.takes_exchange or not scenario.exchange.names]
        return any(_runs(replace(scenario, job=job, split=way), settings) for way in ways)

    for ram in _least_ram(scenario, settings):
        yield Remedy(f"--host-memory {ram}GiB", "more RAM")
    for card in least_card(replace(hardware, host_memory_bytes=None)):
        remedy = Remedy(f"--gpu-memory {card}GiB", "a larger card")
        if works(larger := with_memory(hardware, card * GIB)):
            yield remedy
        elif larger.memory_bytes > hardware.memory_bytes:
            yield from _with_least_ram(remedy, replace(scenario, hardware=larger), settings)
    hosts = hardware.hosts
    counts = range(scenario.split.gpus + hosts, min(hosts * _MOST_HOST_GPUS, MAX_GPUS) + 1, hosts)
    if gpus := next(filter(with_gpus, counts), None):
        yield Remedy(f"--num-gpus {gpus}", "more GPUs")


def remedies(scenario: Scenario, settings: Settings) -> list[Remedy]:
    """Any one of them is enough. Those that cost least come first."""
    kinds = (_of_flags, _of_the_request, _of_the_machine)
    return [remedy for kind in kinds for remedy in kind(scenario, settings)]
