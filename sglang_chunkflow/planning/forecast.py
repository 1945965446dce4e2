"""What a step would take under another plan, from what a running server has timed."""

from dataclasses import dataclass, replace

from sglang_chunkflow.planning.residency import Plan

# Kernels run slower while a copy is under way. The search corrects for a host where this is wrong.
DRAG = 0.03


@dataclass(frozen=True)
class StepTimes:
    """One step, as the device timed it. Copies run beside the rest."""

    step_ms: float
    wait_ms: float = 0
    unpack_ms: float = 0
    collective_ms: float = 0
    paused_ms: float = 0
    copy_ms: float = 0
    copied_bytes: int = 0
    unpacked_bytes: int = 0


@dataclass(frozen=True)
class Rates:
    """A machine's speeds, and one size of request's work."""

    # The link's includes the time that copies stand at the gate.
    link_bytes_per_ms: float
    unpack_bytes_per_ms: float = float("inf")
    # A step that fetches nothing, collectives included.
    busy_ms: float = 0
    # How often a step fetches each block.
    passes: int = 1

    def with_speeds_of(self, step: StepTimes) -> "Rates":
        """A step that copied or unpacked nothing says nothing about that speed."""
        rates = self
        if step.copied_bytes and step.copy_ms > 0:
            rates = replace(rates, link_bytes_per_ms=step.copied_bytes / step.copy_ms)
        if step.unpacked_bytes and step.unpack_ms > 0:
            rates = replace(rates, unpack_bytes_per_ms=step.unpacked_bytes / step.unpack_ms)
        return rates

    def with_work_of(self, step: StepTimes, passes: int) -> "Rates":
        busy_ms = step.step_ms - step.wait_ms - step.unpack_ms
        return replace(self, busy_ms=busy_ms - DRAG * min(busy_ms, step.copy_ms), passes=passes)


def forecast_ms(plan: Plan, rates: Rates) -> float:
    """Blocks take equally long, and the link runs ahead of them as far as the buffers allow."""
    link_ms = plan.wire_bytes / rates.link_bytes_per_ms
    busy_ms = rates.busy_ms / rates.passes
    busy_ms += plan.unpacked_bytes / rates.unpack_bytes_per_ms + DRAG * min(busy_ms, link_ms)
    block_ms = busy_ms / len(plan.block_wire_bytes)
    room_bytes = (plan.staging_bytes or plan.lane_bytes) if plan.overlaps else 0
    most_ahead_ms = room_bytes / rates.link_bytes_per_ms
    ahead_ms = wait_ms = 0.0
    for _ in range(2):  # The second pass starts from the lead that the first one left.
        wait_ms = 0
        for wire_bytes in plan.block_wire_bytes:
            ahead_ms = min(most_ahead_ms, ahead_ms + block_ms)
            ahead_ms -= wire_bytes / rates.link_bytes_per_ms
            if ahead_ms < 0:
                wait_ms, ahead_ms = wait_ms - ahead_ms, 0
    return rates.passes * (busy_ms + wait_ms)
