"""Reads /proc, /sys and /dev under `root`. Sandboxes hide any of them."""

import re
import resource
import shutil
from collections.abc import Set
from pathlib import Path

from sglang_chunkflow.device import cgroups
from sglang_chunkflow.device.nvml import Pcie
from sglang_chunkflow.device.system_files import ROOT, read_number, read_text
from sglang_chunkflow.tools.doctor.facts import Memory, NumaNode
from sglang_chunkflow.units import KIB

_GENERATIONS = {2: 1, 5: 2, 8: 3, 16: 4, 32: 5, 64: 6}  # By whole GT/s.


def read_memory(root: Path = ROOT) -> Memory:
    total, free = (
        read_number(root / "proc/meminfo", key) for key in ("MemTotal:", "MemAvailable:")
    )
    cgroup, limits = cgroups.own_cgroup(root), cgroups.limits(root)
    rooms = [room for _, room in limits] + ([] if free is None else [free * KIB])
    lock_limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    try:
        shm_free = shutil.disk_usage(root / "dev/shm").free
    except OSError:
        shm_free = None
    return Memory(
        total_bytes=total and total * KIB,
        available_bytes=min(rooms, default=None),
        cgroup_version=cgroup[0] if cgroup else None,
        cgroup_limit_bytes=min((limit for limit, _ in limits), default=None),
        lock_limit_bytes=None if lock_limit == resource.RLIM_INFINITY else lock_limit,
        shm_free_bytes=shm_free,
    )


def read_numa_nodes(allowed_cpus: Set[int], root: Path = ROOT) -> tuple[NumaNode, ...] | None:
    nodes = {}
    for folder in (root / "sys/devices/system/node").glob("node[0-9]*"):
        spans = re.findall(r"(\d+)(?:-(\d+))?", read_text(folder / "cpulist"))
        cpus = {cpu for low, high in spans for cpu in range(int(low), int(high or low) + 1)}
        if cpus:  # Memory expanders and some GPUs show as nodes without CPUs.
            nodes[int(folder.name.removeprefix("node"))] = tuple(sorted(cpus & allowed_cpus))
    return tuple(NumaNode(*node) for node in sorted(nodes.items())) or None


def read_numa_node_of(bus_id: str | None, root: Path = ROOT) -> int | None:
    """The kernel writes -1 where the firmware does not say."""
    return read_number(root / f"sys/bus/pci/devices/{bus_id}/numa_node")


def read_pcie(bus_id: str | None, root: Path = ROOT) -> Pcie | None:
    folder = root / f"sys/bus/pci/devices/{bus_id}"
    generation, card = (
        _GENERATIONS.get(read_number(folder / f"{which}_link_speed") or 0)
        for which in ("current", "max")
    )
    width = read_number(folder / "current_link_width")
    return Pcie(generation, width, card) if generation and width else None
