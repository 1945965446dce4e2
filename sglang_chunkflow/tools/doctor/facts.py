"""What was found on a host. `None` means that it could not be read, unless a comment says else."""

from dataclasses import dataclass
from typing import Literal

from sglang_chunkflow.device.nvml import Pcie
from sglang_chunkflow.integration.inspection import Hooks


@dataclass(frozen=True)
class Software:
    """The installed versions and programs that serving depends on."""

    python: str
    # `None` for a package that is not installed.
    packages: dict[str, str | None]
    torch_for_sglang: str | None
    numactl: bool


@dataclass(frozen=True)
class Memory:
    """The host's memory, and this process's limits on it."""

    total_bytes: int | None
    # The lesser of what the host and the cgroup have left.
    available_bytes: int | None
    cgroup_version: int | None
    # `None` without a limit.
    cgroup_limit_bytes: int | None
    # `ulimit -l`; `None` without a limit.
    lock_limit_bytes: int | None
    shm_free_bytes: int | None


@dataclass(frozen=True)
class NumaNode:
    """A group of the host's CPUs that share local memory."""

    node: int
    # Those that this process may run on.
    cpus: tuple[int, ...]


@dataclass(frozen=True)
class Gpu:
    """One card, its place in the host, and its measured copy speeds."""

    index: int
    name: str
    memory_bytes: int
    bus_id: str | None = None
    numa_node: int | None = None
    free_bytes: int | None = None
    pcie: Pcie | None = None
    pinned_bytes_per_s: float | None = None
    pageable_bytes_per_s: float | None = None
    # From pinned memory on another NUMA node, and while every GPU copies.
    far_bytes_per_s: float | None = None
    together_bytes_per_s: float | None = None
    # What stopped its trials.
    error: str | None = None
    # Whether its memory is the host's.
    unified_memory: bool = False


@dataclass(frozen=True)
class Pair:
    """How two GPUs reach each other."""

    first: int
    second: int
    peer_access: bool
    nvlink: bool | None


@dataclass(frozen=True)
class PinTrial:
    """One attempt to pin host memory: how much it got, and how long that took."""

    asked_bytes: int
    pinned_bytes: int
    seconds: float


@dataclass(frozen=True)
class GpuSurvey:
    """What the probe of the driver and the GPUs found."""

    # `None` for a build of torch without CUDA.
    torch_cuda: str | None
    driver: str | None
    driver_gpus: int | None
    nvml_error: str | None
    gpus: tuple[Gpu, ...] = ()
    pairs: tuple[Pair, ...] = ()
    pin_trial: PinTrial | None = None
    kernel_error: str | None = None
    together_error: str | None = None


@dataclass(frozen=True)
class Facts:
    """All that `chunkflow doctor` read from this host, before it is judged."""

    software: Software
    memory: Memory
    numa_nodes: tuple[NumaNode, ...] | None
    # `None` without SGLang or torch, or with the error beside it.
    hooks: Hooks | None
    hardware: GpuSurvey | None
    hooks_error: str | None = None
    hardware_error: str | None = None

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return self.hardware.gpus if self.hardware else ()


Level = Literal["problem", "limit", "unchecked", "ok"]


@dataclass(frozen=True)
class Finding:
    """One check's verdict.

    A `problem` stops ChunkFlow from serving. A `limit` slows it, or bounds the model's size.
    """

    check: str
    level: Level
    message: str
    advice: str | None = None
