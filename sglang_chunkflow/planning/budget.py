"""How much device memory the blocks may take. `docs/flags.md` states these rules."""

from collections.abc import Sequence

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.planning.residency import (
    BlockSizes,
    plan_share,
    smallest_overlapping_plan,
    smallest_plan,
)
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.units import GIB, format_size

# Room left for a step's activations: a floor, plus a multiple of the hidden states.
ACTIVATION_FLOOR_BYTES = 2 * GIB
ACTIVATIONS_PER_HIDDEN_STATE = 32
# What a guidance branch holds while it waits for another.
WAITING_PER_HIDDEN_STATE = 8
# Residents outlive denoising only where a video VAE or a whole text encoder still fits.
IDLE_HEADROOM_BYTES = 32 * GIB


def activation_bytes(hidden_bytes: int, branches: int) -> int:
    states = ACTIVATIONS_PER_HIDDEN_STATE + WAITING_PER_HIDDEN_STATE * (branches - 1)
    return ACTIVATION_FLOOR_BYTES + states * hidden_bytes


def block_budget(
    settings: Settings, blocks: BlockSizes, fixed_bytes: int, free_bytes: int, activations: int
) -> int:
    """Bytes for residents, buffers and cache. `fixed_bytes` are DiT weights outside the blocks."""
    # The estimate is generous, so it may cost the cache and the residents that `auto` would
    # add, but never what the user asked for or the overlap of copies.
    asked = plan_share(blocks, settings.resident or 0).device_bytes
    budget = min(free_bytes, max(free_bytes - activations, asked))
    return budget if settings.memory is None else min(budget, settings.memory - fixed_bytes)


def can_overlap(
    settings: Settings, fixed_bytes: int, free_bytes: int, models: Sequence[BlockSizes]
) -> bool:
    room = free_bytes if settings.memory is None else min(free_bytes, settings.memory - fixed_bytes)
    return all(smallest_overlapping_plan(b, settings.resident).device_bytes <= room for b in models)


def check_room(
    settings: Settings, fixed_bytes: int, free_bytes: int, models: Sequence[BlockSizes]
) -> None:
    """Refuse settings that no request could run with."""

    def least(share: float | None) -> int:
        return fixed_bytes + max(smallest_plan(blocks, share).device_bytes for blocks in models)

    share, needed = settings.resident, least(settings.resident)
    overlapping = fixed_bytes + max(
        smallest_overlapping_plan(b, share).device_bytes for b in models
    )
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
