"""This machine's GPUs and NUMA nodes. It imports on a host without CUDA's packages."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from sglang_chunkflow.device.protocol import Device

_CPUS = Path("/sys/devices/system/cpu")


@dataclass(frozen=True)
class GpuInfo:
    """One GPU, as the driver describes it."""

    name: str
    memory_bytes: int
    # As in /sys/bus/pci/devices.
    bus_id: str | None
    # Whether its memory is the host's.
    unified_memory: bool = False


def torch_cuda_version() -> str | None:
    return torch.version.cuda


def gpu_memory_bytes() -> int | None:
    """The first GPU's memory, or `None` without one."""
    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else None


def list_cards() -> list[GpuInfo]:
    # A ROCm build of torch answers to `torch.cuda` too.
    if not (torch.version.cuda and torch.cuda.is_available()):
        return []
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        GpuInfo(card.name, card.total_memory, _bus_id(at), bool(card.is_integrated))
        for at, card in enumerate(found)
    ]


def _bus_id(index: int) -> str | None:
    from cuda.bindings import driver

    status, device = driver.cuDeviceGet(index)
    if status == driver.CUresult.CUDA_SUCCESS:
        status, text = driver.cuDeviceGetPCIBusId(32, device)
    if status != driver.CUresult.CUDA_SUCCESS:
        return None
    return text.partition(b"\0")[0].decode().strip().lower()


def open_card(index: int) -> Device:
    """Makes it the calling thread's GPU."""
    from sglang_chunkflow.device.cuda import CudaDevice

    torch.cuda.set_device(index)
    return CudaDevice()


def has_peer_access(first: int, second: int) -> bool:
    return torch.cuda.can_device_access_peer(first, second)


def numa_nodes(cpus: Path = _CPUS) -> str:
    """The NUMA nodes of the cores that this process may run on, as in `0` or `0,1`."""
    links = (link for cpu in os.sched_getaffinity(0) for link in cpus.glob(f"cpu{cpu}/node[0-9]*"))
    return ",".join(sorted({link.name.removeprefix("node") for link in links})) or "0"
