"""The step that a server would settle on, given its flags and its memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.planning import budget
from sglang_chunkflow.planning.residency import Plan, fit_plan, plan_share, smallest_plan
from sglang_chunkflow.planning.trials import SMALL_CHUNK_BYTES
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.simulator import activations, vae
from sglang_chunkflow.simulator.architecture import block_sizes
from sglang_chunkflow.simulator.host import HostStore
from sglang_chunkflow.simulator.scenario import Scenario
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


class NoRoomError(ChunkFlowError):
    """The card cannot hold even the DiT's least weights, so there is no step to simulate."""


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
        self.memory_bytes = min(scenario.hardware.memory_bytes, settings.gpu_memory or 1 << 62)
        free = self.memory_bytes - scenario.parts.gpu_bytes - self.held_bytes
        room = settings, self.held_bytes, free
        self._most = budget.spare_room(*room, 0)
        self._cache_bytes = 0 if settings.text_cache is False else scenario.cache_bytes
        packed = block_sizes(dit, packed=True)
        self.packs = settings.pack is not False and not budget.gives_up_packing(*room, packed)
        self._blocks = packed if self.packs else block_sizes(dit, packed=False)
        self.least_plan_bytes = smallest_plan(self._blocks, settings.resident).device_bytes
        self.shards = bool(settings.shard) and scenario.split.sequence > 1

        # The server decides this before it has measured anything.
        guess = budget.activation_bytes(scenario.hidden_bytes, branches)
        has_room = budget.has_room_to_share(settings, self._blocks, free, guess)
        self._lockstep = branches > 1 and settings.lockstep is not False and has_room
        self._lockstep |= branches > 1 and dit.batches_guidance
        together = branches if self._lockstep else 1
        whole = activations.denoising_bytes(scenario, together, batched=dit.batches_guidance)
        spare = free - smallest_plan(self._blocks, 0).device_bytes
        # On several ranks only rows are sliced, which saves an unmeasured amount.
        may_slice = dit.is_fully_supported and scenario.split.sequence == 1
        wants_slices = activations.GAPS * whole > spare and settings.slicing is None
        self.is_sliced = may_slice and (wants_slices or bool(settings.slicing))
        sliced = activations.denoising_bytes(scenario, together, sliced=True)
        self.activations = sliced if self.is_sliced else whole
        for_vae = free + scenario.exchange_cache_bytes
        self.input_encoding = vae.input_encoding(scenario).within(for_vae, settings.slicing)
        self.decoding = vae.decoding(scenario).within(for_vae, settings.slicing)

        self._room = budget.spare_room(*room, int(activations.GAPS * self.activations))
        left = activations.room_for(self.activations)
        self.budget = budget.block_budget(settings, self._blocks, self.held_bytes, free, left)
        if self.least_plan_bytes <= self._room:  # A request that runs out is run again with less.
            self.budget = self._room = min(self.budget, self._room)
        on_host = max(self.input_encoding.host_bytes, self.decoding.host_bytes)
        self.host = HostStore(scenario, settings, self._blocks, self.fullest, on_host)

    def fullest(self, beside: int = 0) -> Plan:
        share = self.settings.resident
        return fit_plan(self._blocks, share, self.budget - beside, cache_bytes=self._cache_bytes)

    def fits(self, plan: Plan) -> bool:
        return plan.device_bytes <= self._room

    def waiting_bytes(self, plan: Plan) -> int:
        """The residents of the experts that are not running, in the room that `plan` leaves."""
        others = (self.scenario.dit.transformers - 1) * plan.resident_bytes
        return max(min(others, self.budget - plan.device_bytes), 0)

    def waiting_share(self, plan: Plan) -> float:
        others = (self.scenario.dit.transformers - 1) * plan.resident_bytes
        return self.waiting_bytes(plan) / others if others else 1

    def _plan(self, share: float, packed_residents: bool) -> Plan:
        return plan_share(self._blocks, share, packed_residents, self._cache_bytes)

    def _policies(self) -> list[Policy]:
        scenario, settings = self.scenario, self.settings
        hardware, chunk_bytes = scenario.hardware, settings.chunk_size
        free = Policy(self._lockstep, False, chunk_bytes, self.shards, self.is_sliced)
        gated = replace(free, yielding=True, chunk_bytes=chunk_bytes or SMALL_CHUNK_BYTES)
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
        weight_bytes = self.held_bytes + plan.device_bytes + self.waiting_bytes(plan)
        return Point(share, weight_bytes, plan, policy, self._with_disk(steps[policy], plan))

    def _with_disk(self, step: Step, plan: Plan) -> Step:
        """Threads read ahead, so the disk only counts once it is slower than all else."""
        passes = 1 if self._lockstep else self.scenario.rank_branches
        rate = self.scenario.hardware.replica_disk_bytes_per_s
        late_s = passes * self.host.pass_bytes(plan) / rate - step.device_s
        return (
            replace(step, wait_s=step.wait_s + late_s, is_disk_bound=True) if late_s > 0 else step
        )

    def at_share(self, share: float, *, packed_residents: bool = False) -> Point:
        """Whether or not it fits."""
        return self.point(self._plan(share, packed_residents))

    def choose(self) -> Point:
        """The least memory that comes close to the best step within the budget."""
        share, fullest = self.settings.resident, self.fullest()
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
        needed, cap = self.held_bytes + self.least_plan_bytes, self.settings.memory
        hardware, caches = self.scenario.hardware, self.scenario.exchange_cache_bytes
        part = f" V-Major's caches take {format_size(caches)} of that." if caches else ""
        left = max(self.memory_bytes - self.scenario.parts.gpu_bytes, 0)
        if cap is not None and cap < needed <= left:
            return ChunkFlowError(
                f"--chunkflow-memory {format_size(cap)} is too small. The smallest value that "
                f"works is {format_size(needed)}.{part}"
            )
        fix = "Use more GPUs or a smaller request." if caches else "Choose a larger card."
        if self.memory_bytes < hardware.memory_bytes:
            fix = "Raise --chunkflow-gpu-memory."
        if self.settings.resident:
            fix = "Lower --chunkflow-resident or leave it out."
        return NoRoomError(
            f"The DiT needs {format_size(needed)}, and {hardware.name} has "
            f"{format_size(left)} for it.{part} {fix}"
        )
