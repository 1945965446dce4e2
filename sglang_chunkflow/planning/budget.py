"""The rules on memory, packing and lockstep, for the server and the simulator alike.

`docs/flags.md` states them.
"""

from collections.abc import Iterable, Mapping, Sequence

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
# What it takes in slices. This is only for telling a user, so it has no margin.
SLICED_PER_HIDDEN_STATE = 7
# What a guidance branch holds while it waits for another.
WAITING_PER_HIDDEN_STATE = 8
# On top of what was measured: for the allocator's gaps and longer prompts, and for other processes.
MEASURED_MARGIN, SPARE_BYTES = 1.25, GIB
# Need does not always grow with size: a VAE may tile a large image and not a smaller one.
UNSEEN_MARGIN = 2
# A size that runs out of memory again after it was measured afresh needs what no peak shows, such
# as the allocator's gaps. Each further failure multiplies its room.
FAILURE_MARGIN, _MAX_DOUBLINGS = 2, 10
# Encoders keep residents if fetching them would take this share of a request's denoising.
ENCODER_WORTH = 0.02
# What a causal VAE's chunk of four frames needs beside its cache, in frames of its largest level.
VAE_WORKING_FRAMES = 32
# Of those, one convolution's padded input. In Wan2.2 it is twice as wide as the rest of its level.
_VAE_INPUT_FRAMES = 6
# Near its limit, the allocator keeps waiting for the device to give memory back.
VAE_WORKING_MARGIN = 1.5

# Several measures, since a video VAE's need follows the area of a frame and not the whole clip's.
Size = tuple[int, ...]


def activation_bytes(hidden_bytes: int, branches: int) -> int:
    one_branch = ACTIVATION_FLOOR_BYTES + ACTIVATIONS_PER_HIDDEN_STATE * hidden_bytes
    return one_branch + waiting_bytes(hidden_bytes, branches)


def waiting_bytes(hidden_bytes: int, branches: int) -> int:
    return WAITING_PER_HIDDEN_STATE * (branches - 1) * hidden_bytes


def needed_bytes(measured: Mapping[Size, int], size: Size, failures: int = 0) -> int | None:
    """The room to leave for work of `size`, given what other sizes took. `None` if none has run.

    `failures` counts the requests of this size that ran out of memory.
    """
    if not measured:
        return None
    if size in measured:
        nbytes = MEASURED_MARGIN * measured[size]
    else:
        growth = min(_growth(seen, size) for seen in measured) ** 2  # As attention's scores grow.
        nbytes = UNSEEN_MARGIN * growth * max(measured.values())
    return int((nbytes + SPARE_BYTES) * FAILURE_MARGIN ** min(max(0, failures - 1), _MAX_DOUBLINGS))


def scaled_bytes(measured: Mapping[Size, int], size: Size) -> int | None:
    """A plain estimate from the nearest smaller size, with no margin. `None` if none has run."""
    ratios = {
        seen: min(max(1, now) / max(1, before) for before, now in zip(seen, size, strict=True))
        for seen in measured
    }
    nearest = min((s for s in ratios if ratios[s] >= 1), key=ratios.__getitem__, default=None)
    return None if nearest is None else int(ratios[nearest] * measured[nearest])


def vae_cache_room(free_bytes: int, frame_bytes: Iterable[int]) -> float:
    """What a causal VAE's cache may take of the device, given one frame of each entry."""
    largest, second, *_ = sorted([*frame_bytes, 0], reverse=True)
    working = _VAE_INPUT_FRAMES * largest + (VAE_WORKING_FRAMES - _VAE_INPUT_FRAMES) * second
    return free_bytes - VAE_WORKING_MARGIN * working


def may_fill_memory(settings: Settings) -> bool:
    """Whoever limits the DiT is saving memory."""
    return settings.resident is None and settings.memory is None


def keeps_encoders(settings: Settings, fetch_ms: float, denoise_ms: float) -> bool:
    """A long request would hardly gain."""
    return may_fill_memory(settings) and fetch_ms >= ENCODER_WORTH * denoise_ms


def _growth(old: Size, new: Size) -> float:
    return max(1, *(now / max(1, before) for before, now in zip(old, new, strict=True)))


def spare_room(settings: Settings, fixed_bytes: int, free_bytes: int, activations: int) -> int:
    """What activations and the cap leave to blocks. `fixed_bytes` is the rest under the cap."""
    room = free_bytes - activations
    return room if settings.memory is None else min(room, settings.memory - fixed_bytes)


def block_budget(
    settings: Settings, blocks: BlockSizes, fixed_bytes: int, free_bytes: int, activations: int
) -> int:
    """Bytes for residents, buffers and cache."""
    # The estimate is generous, so it may cost the cache and the residents that `auto` would
    # add, but never what the user asked for or the overlap of copies.
    asked = plan_share(blocks, settings.resident or 0).device_bytes
    most = spare_room(settings, fixed_bytes, free_bytes, 0)
    return min(most, max(free_bytes - activations, asked))


def has_room_to_share(
    settings: Settings, blocks: BlockSizes, free_bytes: int, activations: int
) -> bool:
    """Whether branches in lockstep, with these activations, fit beside the least weights."""
    weights = smallest_overlapping_plan(blocks, settings.resident).device_bytes
    return bool(settings.lockstep) or weights + activations <= free_bytes


def gives_up_packing(
    settings: Settings, fixed_bytes: int, free_bytes: int, blocks: BlockSizes
) -> bool:
    """`auto` does where raw weights would run, or overlap their copies, and packed would not."""
    room = spare_room(settings, fixed_bytes, free_bytes, 0)
    return settings.pack is None and any(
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
        fix = "Free some of it." if settings.gpu_memory is None else "Raise --chunkflow-gpu-memory."
        fix = "Lower --chunkflow-resident or leave it out." if share else fix
        raise ChunkFlowError(
            f"The DiT needs {format_size(needed)} of device memory{at_share}, but only "
            f"{format_size(fixed_bytes + free_bytes)} is available. {fix}"
        )
