"""How long bytes take between GPUs: over PCIe or NVLink in a host, and the network between."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from sglang_chunkflow.simulator.hardware import Hardware

# All three are assumed: to start a collective, to address one more peer on another host, and the
# share of an adapter's speed that a collective reaches.
LATENCY_S, MESSAGE_S, NETWORK_SHARE = 20e-6, 5e-6, 0.8


class Transfer(NamedTuple):
    """The time of one move between GPUs, and whether it competes with fetches."""

    seconds: float
    # A GPU reaches its network adapter over PCIe too.
    on_host_link: bool


@dataclass(frozen=True)
class Fabric:
    """The links between the GPUs, within a host and across hosts.

    A group is `ranks` consecutive ranks, as SGLang numbers them. Rates are for each GPU.
    """

    hardware: Hardware
    gpus: int

    @property
    def host_gpus(self) -> int:
        return self.gpus // self.hardware.hosts

    @property
    def network_bytes_per_s(self) -> float:
        rates = self.hardware
        adapter = rates.network_bytes_per_s / self.host_gpus
        rate = NETWORK_SHARE * min(adapter, rates.link_bytes_per_s)
        return min(rate, rates.exchange_bytes_per_s)

    def together(self, ranks: int) -> int:
        """How many of a group can be counted on to share a host."""
        return math.gcd(ranks, self.host_gpus)

    def has_two_phases(self, ranks: int) -> bool:
        return 1 < self.together(ranks) < ranks

    def _transfer(self, near_bytes: float, far_bytes: float, far_peers: int) -> Transfer:
        rates = self.hardware
        local_bytes = near_bytes if rates.nvlink_bytes_per_s else near_bytes + far_bytes
        far_s = far_bytes / self.network_bytes_per_s + far_peers * MESSAGE_S
        seconds = LATENCY_S + max(local_bytes / rates.exchange_bytes_per_s, far_s)
        return Transfer(seconds, far_peers > 0 or not rates.nvlink_bytes_per_s)

    def all_to_all(self, nbytes: float, ranks: int, *, two_phase: bool = False) -> Transfer:
        """`nbytes` are what a rank holds, with the part that stays."""
        local = self.together(ranks)
        far_bytes = nbytes * (ranks - local) / ranks
        if not (two_phase and self.has_two_phases(ranks)):
            return self._transfer(nbytes * (local - 1) / ranks, far_bytes, ranks - local)
        # The same bytes cross the network, in fewer messages, once they have been regrouped.
        inside = self._transfer(nbytes * (local - 1) / local, 0, 0)
        across = self._transfer(0, far_bytes, ranks // local - 1)
        regroup_s = 2 * nbytes / self.hardware.elementwise_bytes_per_s
        return Transfer(inside.seconds + regroup_s + across.seconds, on_host_link=True)

    def to_next(self, nbytes: float, ranks: int) -> Transfer:
        """One hop of a ring, which its slowest hop paces."""
        if self.together(ranks) < ranks:
            return self._transfer(0, nbytes, 1)
        return self._transfer(nbytes, 0, 0)

    def gather_bytes_per_s(self, ranks: int) -> float:
        """What a rank receives. Bytes enter a host once, through all the group's adapters there."""
        local, near = self.together(ranks), self.hardware.exchange_bytes_per_s
        return near if local == ranks else min(near, local * self.network_bytes_per_s)
