"""What a rank reports. `docs/stats.md` explains each field."""

from dataclasses import dataclass, field

STATS_ROUTE = "/v1/chunkflow/stats"


@dataclass
class Measurement:
    """The latest request, as timed under `CHUNKFLOW_MEASURE`."""

    step_ms: list[float] = field(default_factory=list)
    collective_ms: list[float] = field(default_factory=list)
    denoise_peak_bytes: int = 0
    request_peak_bytes: int = 0
    latents_sha256: str | None = None
    latents_finite: bool = True
    link_bytes_per_s: float | None = None


@dataclass
class BlockList:
    """The size of one of a DiT's lists of blocks."""

    model: str
    blocks: int
    nbytes: int


@dataclass
class RankStats:
    rank: int
    device: str
    active: bool = False
    yielding: bool = False
    chunk_bytes: int | None = None
    packed: bool = False
    packed_residents: bool = False
    lockstep: bool = False
    tuning: bool = False
    block_lists: list[BlockList] = field(default_factory=list)
    host_bytes: int = 0
    raw_host_bytes: int = 0
    pinned_bytes: int = 0
    fixed_bytes: int = 0
    resident_bytes: int = 0
    buffer_bytes: int = 0
    cache_bytes: int = 0
    weight_bytes: int = 0
    # Activations, so not part of `weight_bytes`, but a comparison at equal memory must count them.
    lockstep_bytes: int = 0
    idle_bytes: int = 0
    streamed_bytes_per_step: int = 0
    wire_bytes_per_step: int = 0
    on_demand_loads: int = 0
    pauses: int = 0
    gate_escapes: int = 0
    measured: Measurement | None = None
