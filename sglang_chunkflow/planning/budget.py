"""How much device memory the blocks may take. `docs/flags.md` states these rules."""

from collections.abc import Mapping, Sequence

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.planning.residency import (
    BlockSizes,
    plan_share,
    smallest_overlapping_plan,
    smallest_plan,
    unpacked,
)
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.units import GIB, format_size

# A step's activations, until they are measured: a floor, plus a multiple of the hidden states.
ACTIVATION_FLOOR_BYTES = 2 * GIB
ACTIVATIONS_PER_HIDDEN_STATE = 32
# What a guidance branch holds while it waits for another.
WAITING_PER_HIDDEN_STATE = 8
# On top of what was measured: for the allocator's gaps and longer prompts, and for other processes.
MEASURED_MARGIN, SPARE_BYTES = 1.25, GIB
# Need does not always grow with size: a VAE may tile a large image and not a smaller one.
UNSEEN_MARGIN = 2

# Several measures, since a video VAE's need follows the area of a frame and not the whole clip's.
Size = tuple[int, ...]


def activation_bytes(hidden_bytes: int, branches: int) -> int:
    states = ACTIVATIONS_PER_HIDDEN_STATE + WAITING_PER_HIDDEN_STATE * (branches - 1)
    return ACTIVATION_FLOOR_BYTES + states * hidden_bytes


def needed_bytes(measured: Mapping[Size, int], size: Size) -> int | None:
    """The room to leave for work of `size`, given what other sizes took. `None` if none has run."""
    if not measured:
        return None
    if size in measured:
        return int(MEASURED_MARGIN * measured[size]) + SPARE_BYTES
    growth = min(_growth(seen, size) for seen in measured) ** 2  # As attention's scores grow.
    return int(UNSEEN_MARGIN * growth * max(measured.values())) + SPARE_BYTES


def _growth(old: Size, new: Size) -> float:
    return max(1, *(now / max(1, before) for before, now in zip(old, new, strict=True)))


def block_budget(
    settings: Settings, blocks: BlockSizes, fixed_bytes: int, free_bytes: int, activations: int
) -> int:
    """Bytes for residents, buffers and cache. `fixed_bytes` are DiT weights outside the blocks."""
    # The estimate is generous, so it may cost the cache and the residents that `auto` would
    # add, but never what the user asked for or the overlap of copies.
    asked = plan_share(blocks, settings.resident or 0).device_bytes
    budget = min(free_bytes, max(free_bytes - activations, asked))
    return budget if settings.memory is None else min(budget, settings.memory - fixed_bytes)


def fits_better_raw(
    settings: Settings, fixed_bytes: int, free_bytes: int, blocks: BlockSizes
) -> bool:
    """Whether raw weights would run, or overlap their copies, where packed ones would not."""
    room = free_bytes if settings.memory is None else min(free_bytes, settings.memory - fixed_bytes)
    return any(
        plan(unpacked(blocks), settings.resident).device_bytes
        <= room
        < plan(blocks, settings.resident).device_bytes
        for plan in (smallest_plan, smallest_overlapping_plan)
    )


def check_room(
    settings: Settings, fixed_bytes: int, free_bytes: int, models: Sequence[BlockSizes]
) -> None:
    """Refuse settings that no request could run with."""
    if settings.pack is None:  # `auto` gives packing up before it refuses.
        share = settings.resident
        models = [
            min(blocks, unpacked(blocks), key=lambda b: smallest_plan(b, share).device_bytes)
            for blocks in models
        ]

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
