"""Works through the missing cases, group by group, within a time limit."""

import math
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path

import psutil

from cases.sweeps import cost, measure
from cases.sweeps.arms import arms_of
from cases.sweeps.measure import GroupModel, Runner
from cases.sweeps.store import Record
from cases.sweeps.suite import STARTUP
from harness.arms import Spec
from harness.models import Sizes
from harness.plugin import primers
from harness.points import Point
from harness.pool import Pool
from sglang_chunkflow.tools.models.write import write_model
from sglang_chunkflow.units import GIB

_HOST_BYTES_A_SERVER = 7 * GIB // 2  # Beside its weights.
_STOPPING_S = 10


@dataclass(frozen=True)
class Plan:
    """What one run is asked to measure, and its options."""

    # Every case, and those to measure.
    suite: Sequence[Point]
    wanted: Sequence[Point]
    rounds: int
    max_servers: int | None
    server_flags: Sequence[str]
    kept_log: Path
    timeout_s: int


@dataclass
class Budget:
    """The time left for a run. It learns how much slower the host is than estimated."""

    seconds: float = math.inf
    clock: Callable[[], float] = time.monotonic
    _expected: float = field(default=0, init=False)
    _taken: float = field(default=0, init=False)

    def __post_init__(self) -> None:
        self._started = self.clock()

    @property
    def spent(self) -> float:
        return self.clock() - self._started

    def allows(self, case_s: float, preparing_s: float = 0) -> bool:
        slowness = self._taken / self._expected if self._expected else 1
        return self.spent + preparing_s + case_s * slowness + _STOPPING_S <= self.seconds

    def learn(self, expected_s: float, taken_s: float) -> None:
        self._expected += expected_s
        self._taken += taken_s


def groups(points: Sequence[Point]) -> Iterator[list[Point]]:
    return (list(group) for _, group in groupby(points, key=lambda point: point.group))


def waves(specs: Mapping[Point, Sequence[Spec]], limit: int) -> list[list[Point]]:
    """Cases whose servers can all be up at once. A case that alone needs more still gets them."""
    found: list[tuple[list[Point], set[Spec]]] = []
    for point, needed in specs.items():
        for points, servers in found:
            if len(servers.union(needed)) <= max(limit, len(servers)):
                points.append(point)
                servers.update(needed)
                break
        else:
            found.append(([point], set(needed)))
    return [points for points, _ in found]


def estimate_s(group: Sequence[Point], rounds: int) -> float:
    """With every server up at once."""
    specs = {point: arms_of(point, cost.rough_sizes(point)) for point in group}
    servers = 0 if group[0].group == STARTUP else len(set().union(*specs.values()))
    cases = sum(cost.case_s(point, specs[point], rounds) for point in group)
    return cost.write_s(group[0]) + cost.start_s(servers) + cases


def measure_all(plan: Plan, budget: Budget) -> Generator[Record, None, None]:
    """Passes over whatever the budget does not allow. Close the iterator to stop its servers."""
    with tempfile.TemporaryDirectory(prefix="chunkflow-sweeps-") as scratch:
        for group in groups(plan.wanted):
            first = group[0]
            if not budget.allows(0, estimate_s([first], plan.rounds)):
                continue
            folder = Path(scratch, first.group)
            _say(budget, f"{first.group}: writing {first.model} with {first.blocks} blocks")
            write_model(first.model, folder, blocks=first.blocks, small_encoders=True)
            model = GroupModel(folder, first.family, Path(scratch), plan.server_flags)
            sizes = Sizes.read(folder)
            specs = {point: arms_of(point, sizes) for point in group}
            with plan.kept_log.open("a") as log:
                print(f"\n########## {first.group} ##########", file=log)
            with Pool[Runner](plan.kept_log, plan.timeout_s) as pool:
                if first.group == STARTUP:
                    _say(budget, f"{first.name}: starting servers one at a time")
                    yield measure.time_starts(first, specs[first], pool, model, plan.rounds)
                else:
                    yield from _measure_group(specs, sizes, pool, model, plan, budget)
            shutil.rmtree(folder)


def _measure_group(
    specs: Mapping[Point, Sequence[Spec]],
    sizes: Sizes,
    pool: Pool[Runner],
    model: GroupModel,
    plan: Plan,
    budget: Budget,
) -> Iterator[Record]:
    group = next(iter(specs)).group
    each = _HOST_BYTES_A_SERVER + sizes.block_bytes
    fitting = min(psutil.cpu_count() or 1, psutil.virtual_memory().available // each)
    case_s = {point: cost.case_s(point, specs[point], plan.rounds) for point in specs}
    prime = partial(measure.prime, primers([p for p in plan.suite if p.group == group]))
    for wave in waves(specs, plan.max_servers or fitting):
        # Start no server for a case that there will be no time for.
        likely = list(wave)
        while likely:
            needed = [spec for point in likely for spec in specs[point]]
            starting_s = cost.start_s(len(pool.absent(needed)))
            if budget.allows(sum(case_s[point] for point in likely), starting_s):
                break
            likely.pop()
        if not likely:
            continue
        pool.keep_only(needed)
        _say(budget, f"{group}: starting {len(pool.absent(needed))} processes")
        for spec in pool.absent(needed):
            pool.launch(spec, model.start)
        pool.wait_ready(prime)
        for point in wave:
            if not pool.absent(specs[point]) and budget.allows(case_s[point]):
                _say(budget, point.name)
                before = budget.spent
                record = measure.time_steps(point, specs[point], pool, model, plan.rounds)
                budget.learn(case_s[point], budget.spent - before)
                yield record


def _say(budget: Budget, message: str) -> None:
    print(f"[{budget.spent:4.0f} s] {message}", file=sys.stderr, flush=True)
