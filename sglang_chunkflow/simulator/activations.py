"""The GPU memory that each stage of a request takes beside the weights.

The server's own first guess, in `planning/budget.py`, is meant to be too high. These figures are
fitted to measured peaks.
"""

from sglang_chunkflow.planning import budget
from sglang_chunkflow.simulator.scenario import Scenario
from sglang_chunkflow.units import MIB

_FLOOR_BYTES = 150 * MIB
# In hidden states. Wan's also grow by one for each width of its FFN.
_PEAK_STATES = {"wan": 12.5, "flux": 15, "hunyuan": 28, "qwen-image": 13}
# The others have not been measured, so they get the most that was.
_UNMEASURED_STATES = max(_PEAK_STATES.values())
_WAITING_STATES = 2
# A clip's last form, in BF16 and as floats.
_OUTPUT_PIXEL_BYTES = 24
# For the allocator's gaps. ChunkFlow turns to expandable segments, which leave fewer.
GAPS, STOCK_GAPS = 1.1, budget.MEASURED_MARGIN


def encoding_bytes(scenario: Scenario) -> int:
    """With two layers' buffers."""
    return _FLOOR_BYTES + 2 * max((e.layer_bytes for e in scenario.parts.encoders), default=0)


def denoising_bytes(
    scenario: Scenario, branches: int = 1, *, sliced: bool = False, batched: bool = False
) -> int:
    """With this many branches in lockstep, or in one batch."""
    dit = scenario.dit
    states = _PEAK_STATES.get(dit.family, _UNMEASURED_STATES)
    states += dit.ffn / dit.width if dit.family == "wan" else 0
    states = budget.SLICED_PER_HIDDEN_STATE if sliced else states
    states += (states if batched else _WAITING_STATES) * (branches - 1)
    return _FLOOR_BYTES * (not sliced) + int(states * scenario.hidden_bytes)


def spilled_share(scenario: Scenario, free_bytes: int, slicing: bool | None) -> float:
    """How much of the VAE's cache ChunkFlow keeps off the GPU. An image's is never kept."""
    cache, job = scenario.parts.vae.cache, scenario.job
    if cache is None or slicing is False:
        return 0
    if slicing or job.frames == 1 or GAPS * decoding_bytes(scenario) > free_bytes:
        return 1
    room = budget.vae_cache_room(free_bytes, cache.largest_frame_bytes * job.frame_pixels)
    return min(max(1 - room / (cache.nbytes * job.frame_pixels), 0), 1)


def decoding_bytes(scenario: Scenario, spilled: float = 0) -> int:
    """Once any of a cache is `spilled` to the host, finished frames wait there too."""
    vae, job = scenario.parts.vae, scenario.job
    if spilled and vae.cache:
        pixel_bytes = spilled * vae.cache.working_bytes + (1 - spilled) * vae.frame_pixel_bytes
        working = int(pixel_bytes * job.frame_pixels)
    else:
        area = job.batch * vae.sides.pieces(job.width)[0] * vae.sides.pieces(job.height)[0]
        tile = vae.frame_pixel_bytes + vae.tile_pixel_bytes * vae.frames.pieces(job.frames)[0]
        working = tile * area + vae.clip_pixel_bytes * job.pixels
    return max(working, _OUTPUT_PIXEL_BYTES * job.pixels)


def request_host_bytes(scenario: Scenario, spilled: float = 0) -> int:
    """The frames in BF16, and any cache that has left the GPU."""
    cache, job = scenario.parts.vae.cache, scenario.job
    cache_bytes = cache.nbytes * job.frame_pixels if cache and job.frames > 1 else 0
    return 6 * job.pixels + int(spilled * cache_bytes)


def room_for(nbytes: int) -> int:
    """What a server leaves for a stage once it has measured it."""
    return budget.needed_bytes({(): nbytes}, ()) or 0
