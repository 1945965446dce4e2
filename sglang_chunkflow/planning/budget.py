"""How much device memory the blocks may take. `docs/flags.md` states these rules."""

from collections.abc import Sequence

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.planning.residency import BlockSizes, plan_share, smallest_plan
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.units import GIB, format_size

# Room left for a step's activations: a floor, plus a multiple of the hidden states.
ACTIVATION_FLOOR_BYTES = 2 * GIB
ACTIVATIONS_PER_HIDDEN_STATE = 32
# Residents outlive denoising only where a video VAE or a whole text encoder still fits.
IDLE_HEADROOM_BYTES = 32 * GIB


def block_budget(
    settings: Settings, blocks: BlockSizes, fixed_bytes: int, free_bytes: int, hidden_bytes: int
) -> int:
    """Bytes for residents and the ring. `fixed_bytes` are DiT weights outside the blocks."""
    budget = free_bytes
    if settings.resident is None:
        activations = ACTIVATION_FLOOR_BYTES + ACTIVATIONS_PER_HIDDEN_STATE * hidden_bytes
        # The estimate is generous, so it may cost the residents but never the ring's second lane.
        budget = min(budget, max(budget - activations, plan_share(blocks, 0).device_bytes))
    return budget if settings.memory is None else min(budget, settings.memory - fixed_bytes)


def check_room(
    settings: Settings, fixed_bytes: int, free_bytes: int, models: Sequence[BlockSizes]
) -> None:
    """Refuse settings that no request could run with."""

    def least(share: float | None) -> int:
        return fixed_bytes + max(smallest_plan(blocks, share).device_bytes for blocks in models)

    share, needed = settings.resident, least(settings.resident)
    overlapping = fixed_bytes + max(plan_share(b, share or 0).device_bytes for b in models)
    at_share = f" with --chunkflow-resident {share:g}" if share else ""
    if settings.memory is not None and settings.memory < needed:
        otherwise = f" At --chunkflow-resident 0, {format_size(least(0))} works." if share else ""
        raise ChunkFlowError(
            f"--chunkflow-memory {format_size(settings.memory)} is too small for this model"
            f"{at_share}. The smallest value that works is {format_size(needed)}; from "
            f"{format_size(overlapping)}, copies overlap compute.{otherwise}"
        )
    if fixed_bytes + free_bytes < needed:
        fix = "Lower --chunkflow-resident or leave it out." if share else "Free some of it."
        raise ChunkFlowError(
            f"The DiT needs {format_size(needed)} of device memory{at_share}, but only "
            f"{format_size(fixed_bytes + free_bytes)} is available. {fix}"
        )
