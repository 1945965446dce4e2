"""The ranks among which each fetch is split, and the gather that makes it whole again."""

import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sglang_chunkflow.device.protocol import Device, Stream
from sglang_chunkflow.units import MIB

T = TypeVar("T")

# NCCL moves 16 bytes at a time where the addresses allow.
_GRAIN_BYTES = 16
_PROBE_BYTES, _PROBE_ROUNDS = 64 * MIB, 4
# torch renamed it after 2.11.
_all_gather: Callable[..., Any] = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def gather_objects(own: T, group: Any) -> list[T]:
    """torch's own goes through `all_gather`, which is hooked to shut the gate."""
    size, data = dist.get_world_size(group), bytearray(pickle.dumps(own))
    lengths = torch.empty(size, dtype=torch.int64, device="cpu")
    _all_gather(lengths, lengths.new_tensor([len(data)]), group=group)
    padded = torch.frombuffer(data.ljust(int(lengths.max())), dtype=torch.uint8)
    everyone = padded.new_empty(size * len(padded))
    _all_gather(everyone, padded, group=group)
    return [pickle.loads(row.numpy().data) for row in everyone.view(size, -1)]


@dataclass
class ShardGroup:
    """The ranks that each copy a shard of a fetch, and gather the rest from each other.

    `group` carries weights between devices, and `cpu_group` carries objects between hosts.
    """

    group: Any
    cpu_group: Any
    # What a rank receives in a gather.
    bytes_per_s: float = float("inf")
    gathers: int = 0

    def __post_init__(self) -> None:
        self.rank, self.size = dist.get_rank(self.cpu_group), dist.get_world_size(self.cpu_group)

    def gather_objects(self, own: T) -> list[T]:
        return gather_objects(own, self.cpu_group)

    def shard_bytes(self, nbytes: int) -> int:
        return nbytes // self.size // _GRAIN_BYTES * _GRAIN_BYTES

    def gather(self, stream: Stream, buffer: torch.Tensor, start: int, shard_bytes: int) -> None:
        """In place. Not through SGLang's wrappers, which would shut the gate around it."""
        whole = buffer.narrow(0, start, self.size * shard_bytes)
        own = whole.narrow(0, self.rank * shard_bytes, shard_bytes)
        stream.run_collective(partial(_all_gather, whole, own, group=self.group))
        self.gathers += 1

    def measure(self, device: Device) -> None:
        """The slowest rank's figure, on all of them. Its first gather also connects the group."""
        buffer = torch.zeros(_PROBE_BYTES, dtype=torch.uint8, device=device.torch_device)
        stream, shard_bytes, seconds = device.current_stream(), self.shard_bytes(_PROBE_BYTES), []
        for _ in range(_PROBE_ROUNDS):
            stream.synchronize()
            start = time.perf_counter()
            self.gather(stream, buffer, 0, shard_bytes)
            stream.synchronize()
            seconds.append(time.perf_counter() - start)
        self.bytes_per_s = (self.size - 1) * shard_bytes / max(self.gather_objects(min(seconds)))

    def fetch_bytes_per_s(self, link_bytes_per_s: float) -> float:
        """A shard's copy and its gather take turns."""
        return self.size / (1 / link_bytes_per_s + (self.size - 1) / self.bytes_per_s)
