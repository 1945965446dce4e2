"""The GPU memory that encoders and denoising take beside the weights.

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


def room_for(nbytes: int) -> int:
    """What a server leaves for a stage once it has measured it."""
    return budget.needed_bytes({(): nbytes}, ()) or 0
