"""Finds the groups of ranks that fast links join."""

import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from sglang_chunkflow.device import cards
from sglang_chunkflow.device.nvml import Nvml
from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.exchange_settings import Groups

MIN_RANKS = 4
# Below and above NVML's PCIe distances, which go from 0 to 50.
_NVLINK, _UNKNOWN, _NETWORK = -1, 100, 200

# Takes this rank's value, and gives every rank's.
Gather = Callable[[Any], list[Any]]


@dataclass(frozen=True)
class GpuLocation:
    """The host and the PCI address of a rank's GPU."""

    host: str
    bus_id: str | None

    @classmethod
    def of(cls, device: Device) -> Self:
        where = device.torch_device
        bus_id = cards.list_cards()[where.index].bus_id if where.type == "cuda" else None
        return cls(socket.gethostname(), bus_id)


def _distance(nvml: Nvml, first: GpuLocation, second: GpuLocation) -> int:
    if first.host != second.host:
        return _NETWORK
    if nvml.nvlink(first.bus_id, second.bus_id):
        return _NVLINK
    distance = nvml.pcie_distance(first.bus_id, second.bus_id)
    return _UNKNOWN if distance is None else distance


def _joined(distances: Sequence[Sequence[int]], limit: int) -> Groups:
    """The groups that links shorter than `limit` join."""
    groups: list[set[int]] = []
    for rank, row in enumerate(distances):
        near = [g for g in groups if any(max(row[i], distances[i][rank]) < limit for i in g)]
        groups = [group for group in groups if group not in near] + [{rank}.union(*near)]
    return tuple(sorted(tuple(sorted(group)) for group in groups))


def find_groups(own: GpuLocation, nvml: Nvml, gather: Gather) -> Groups:
    """The ranks fall apart at their slowest links. Each can only ask about its own host."""
    distances = gather([_distance(nvml, own, other) for other in gather(own)])
    limits = sorted({distance for row in distances for distance in row}, reverse=True)
    splits = (_joined(distances, limit) for limit in limits)
    return next((groups for groups in splits if len(groups) > 1), ((0,),))


def why_flat(groups: Groups) -> str | None:
    """Why two phases over these groups would be the flat exchange again, if they would."""
    ranks = sum(map(len, groups))
    if ranks < MIN_RANKS:
        return f"two phases need at least {MIN_RANKS} ranks"
    if len(groups) in (1, ranks):
        return "no ranks are known to be closer to each other than to the rest"
    return None
