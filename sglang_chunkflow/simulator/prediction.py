"""The step that a server would settle on, given its flags and its memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.planning import budget
from sglang_chunkflow.planning.residency import Plan, fit_plan, plan_share
from sglang_chunkflow.planning.trials import SMALL_CHUNK_BYTES
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.simulator.architecture import block_sizes
from sglang_chunkflow.simulator.scenario import Exchange, Scenario
from sglang_chunkflow.simulator.step import Policy, Step, simulate
from sglang_chunkflow.units import format_size

# `auto` keeps the least memory that comes this close to the best step.
CLOSE_ENOUGH = 1.02
_SEARCH_STEPS = 6


@dataclass(frozen=True)
class Point:
    """A simulated step at one amount of memory."""

    # Of the blocks' raw bytes.
    resident_share: float
    # As `--chunkflow-memory` counts them.
    weight_bytes: int
    plan: Plan
    policy: Policy
    step: Step


def _edge(is_low: Callable[[float], bool], high: float = 1) -> tuple[float, float]:
    """Shares just below and above where `is_low` stops holding."""
    low = 0.0
    for _ in range(_SEARCH_STEPS):
        middle = (low + high) / 2
        low, high = (middle, high) if is_low(middle) else (low, middle)
    return low, high


class Predictor:
    """The server's choices for one scenario, made by its rules and timed by the simulator."""

    def __init__(self, scenario: Scenario, settings: Settings) -> None:
        self.scenario, self.settings = scenario, settings
        dit, branches = scenario.dit, scenario.rank_branches
        # What the plan cannot use.
        self.held_bytes = dit.fixed_bytes + scenario.exchange_cache_bytes
        free = scenario.hardware.memory_bytes - self.held_bytes
        room = settings, self.held_bytes, free
        self._most = budget.spare_room(*room, 0)
        self._cache_bytes = 0 if settings.text_cache is False else scenario.cache_bytes
        packed = block_sizes(dit, packed=True)
        self.packs = settings.pack is not False and not budget.gives_up_packing(*room, packed)
        self._blocks = packed if self.packs else block_sizes(dit, packed=False)

        together = budget.activation_bytes(scenario.hidden_bytes, branches)
        has_room = budget.has_room_to_share(settings, self._blocks, free, together)
        self._lockstep = branches > 1 and settings.lockstep is not False and has_room
        in_turn = budget.activation_bytes(scenario.hidden_bytes, 1)
        self.activations = together if self._lockstep else in_turn
        self._room = budget.spare_room(*room, self.activations)
        self.budget = budget.block_budget(
            settings, self._blocks, self.held_bytes, free, self.activations
        )
        self.shards = bool(settings.shard) and scenario.split.sequence > 1

    def _least_bytes(self) -> int:
        return fit_plan(self._blocks, self.settings.resident or 0, 0).device_bytes

    def fits(self, plan: Plan) -> bool:
        """The budget may count on less than the estimate of activations. This does not."""
        return plan.device_bytes <= self._room

    def _plan(self, share: float, packed_residents: bool) -> Plan:
        return plan_share(self._blocks, share, packed_residents, self._cache_bytes)

    def _policies(self) -> list[Policy]:
        scenario, settings = self.scenario, self.settings
        hardware, chunk_bytes = scenario.hardware, settings.chunk_size
        free = Policy(self._lockstep, False, chunk_bytes, self.shards)
        gated = Policy(self._lockstep, True, chunk_bytes or SMALL_CHUNK_BYTES, self.shards)
        if scenario.split.sequence == 1 or settings.yielding is False:
            return [free]
        if settings.yielding:
            return [gated]
        return [free] if hardware.nvlink_bytes_per_s and hardware.hosts == 1 else [gated, free]

    def point(self, plan: Plan) -> Point:
        scenario, steps = self.scenario, {}
        for policy in self._policies():
            steps[policy] = step = simulate(scenario, self._blocks, plan, policy)
            if step.wire_bytes and not step.wait_s:  # Pausing has cost nothing, so it wins.
                break
        policy = min(steps, key=lambda policy: (steps[policy].seconds, policy.yielding))
        pairs = zip(self._blocks, plan.resident, strict=True)
        share = sum(block[i].raw for block, kept in pairs for i in kept) / scenario.dit.block_bytes
        weight_bytes = self.held_bytes + plan.device_bytes
        return Point(share, weight_bytes, plan, policy, steps[policy])

    def at_share(self, share: float, *, packed_residents: bool = False) -> Point:
        """Whether or not it fits."""
        return self.point(self._plan(share, packed_residents))

    def choose(self) -> Point:
        """The least memory that comes close to the best step within the budget."""
        share = self.settings.resident
        fullest = fit_plan(self._blocks, share, self.budget, cache_bytes=self._cache_bytes)
        if fullest.device_bytes > self._most:
            raise self._too_small()
        points = [self.point(fullest)]
        if share is not None:
            return points[0]

        other = not fullest.packed_residents

        def fits(share: float) -> bool:
            return self._plan(share, other).device_bytes <= self.budget

        if self.packs and fits(0):  # Raw residents are fewer, but need no unpacking.
            points.append(self.at_share(1 if fits(1) else _edge(fits)[0], packed_residents=other))
        goal_s = CLOSE_ENOUGH * min(point.step.seconds for point in points)
        leaner = [self._leanest(point, goal_s) for point in points if point.step.seconds <= goal_s]
        return min(leaner, key=lambda point: point.weight_bytes)

    def _leanest(self, start: Point, goal_s: float) -> Point:
        good = [start]

        def is_slow(share: float) -> bool:
            point = self.at_share(share, packed_residents=start.plan.packed_residents)
            if point.step.seconds <= goal_s:
                good.append(point)
            return point.step.seconds > goal_s

        if is_slow(0):
            _edge(is_slow, start.resident_share)
        return min(good, key=lambda point: point.weight_bytes)

    def _too_small(self) -> ChunkFlowError:
        needed, cap = self.held_bytes + self._least_bytes(), self.settings.memory
        hardware, caches = self.scenario.hardware, self.scenario.exchange_cache_bytes
        part = f" V-Major's caches take {format_size(caches)} of that." if caches else ""
        if cap is not None and cap < needed <= hardware.memory_bytes:
            return ChunkFlowError(
                f"--chunkflow-memory {format_size(cap)} is too small. The smallest value that "
                f"works is {format_size(needed)}.{part}"
            )
        fix = "Use more GPUs or a smaller request." if caches else "Choose a larger card."
        if self.settings.resident:
            fix = "Lower --chunkflow-resident or leave it out."
        return ChunkFlowError(
            f"The DiT needs {format_size(needed)}, and {hardware.name} has "
            f"{format_size(hardware.memory_bytes)} to use.{part} {fix}"
        )


def stock_step(scenario: Scenario) -> Step:
    """SGLang's own offload at its defaults: whole raw blocks, one ahead, for every pass."""
    blocks = block_sizes(scenario.dit, packed=False)
    return simulate(replace(scenario, exchange=Exchange()), blocks, plan_share(blocks, 0), Policy())
