"""A causal VAE's cache of each convolution's latest frames, with what does not fit on the host."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sglang_chunkflow.device import host_memory
from sglang_chunkflow.device.protocol import Device, Event, Stream
from sglang_chunkflow.planning.budget import vae_cache_room
from sglang_chunkflow.units import GIB

_FRAMES_AN_ENTRY = 2
# Short of GPU memory a request fails, but short of host memory the server is killed.
_HOST_RESERVE_BYTES = GIB


class CopyStreams(NamedTuple):
    """One for each direction, as the link carries both at once."""

    to_host: Stream
    to_device: Stream


@dataclass
class _HostEntry:
    """An entry's bytes in a pinned buffer, and a copy of them that is on its way back."""

    buffer: torch.Tensor
    # A tensor without data, for its shape, strides and dtype.
    like: torch.Tensor
    copied: Event
    fetched: torch.Tensor | None = None


class CausalCache(list[Any]):
    """The list that each chunk of frames reads and rewrites in order. It has `room` on the device.

    Copies run beside the convolutions: an entry leaves during the next, and comes back during the
    one before.
    """

    def __init__(
        self, length: int, device: Device, streams: CopyStreams, room: int, *, pins: bool = True
    ) -> None:
        super().__init__([None] * length)
        self._device, self._streams, self._room, self._pins = device, streams, room, pins
        self._frame_bytes: dict[int, int] = {}
        self._buffers: dict[int, torch.Tensor] = {}
        # The entry that is being copied out, whose memory must not be reused yet.
        self._leaving: tuple[torch.Tensor, Event] | None = None

    @property
    def uses_host(self) -> bool:
        return bool(self._buffers)

    def __getitem__(self, index: Any) -> Any:
        entry = super().__getitem__(index)
        if isinstance(entry, _HostEntry):
            self._fetch(entry)
            self._device.current_stream().wait(entry.copied)
            super().__setitem__(index, entry := entry.fetched)
        self._finish_leaving()
        if isinstance(ahead := super().__getitem__((index + 1) % len(self)), _HostEntry):
            self._fetch(ahead)
        return entry

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        if not isinstance(value, torch.Tensor):
            return
        sizes = self._frame_bytes
        sizes[index] = value.nbytes // value.shape[2]
        if index in self._buffers:
            self._store(index)
        kept = sorted(sizes.keys() - self._buffers.keys(), key=sizes.__getitem__)
        room = vae_cache_room(self._room, sizes.values())
        while kept and _FRAMES_AN_ENTRY * sum(sizes[i] for i in kept) > room:
            self._store(kept.pop())

    def close(self) -> None:
        """No copy may outlast its buffer."""
        if self.uses_host:
            for stream in self._streams:
                stream.synchronize()
        self._leaving = None
        self._buffers.clear()
        self[:] = [None] * len(self)

    def _store(self, index: int) -> None:
        entry, device, stream = super().__getitem__(index), self._device, self._streams.to_host
        # Kernels are chosen by the strides, so those must come back too.
        like = torch.empty_strided(entry.shape, entry.stride(), dtype=entry.dtype, device="meta")
        source = _bytes_of(entry, like)
        if index not in self._buffers or len(self._buffers[index]) < len(source):
            nbytes = max(len(source), _FRAMES_AN_ENTRY * self._frame_bytes[index])
            if nbytes > host_memory.available_bytes() - _HOST_RESERVE_BYTES:
                return
            self._buffers[index] = host_memory.touched_buffer(nbytes)
            if self._pins:
                device.pin(self._buffers[index])
        self._finish_leaving()
        stream.wait(device.current_stream().record())
        with device.on_stream(stream):
            self._buffers[index][: len(source)].copy_(source, non_blocking=True)
        self._leaving = entry, stream.record()
        super().__setitem__(index, _HostEntry(self._buffers[index], like, self._leaving[1]))

    def _finish_leaving(self) -> None:
        if self._leaving:
            self._device.current_stream().wait(self._leaving[1])
            self._leaving = None

    def _fetch(self, entry: _HostEntry) -> None:
        if entry.fetched is not None:
            return
        like, device, stream = entry.like, self._device, self._streams.to_device
        entry.fetched = like.new_empty_strided(
            like.shape, like.stride(), device=device.torch_device
        )
        target = _bytes_of(entry.fetched, like)
        stream.wait(entry.copied)
        stream.wait(device.current_stream().record())  # Its memory may have had another use.
        with device.on_stream(stream):
            target.copy_(entry.buffer[: len(target)], non_blocking=True)
        entry.copied = stream.record()


class NoCache(list[Any]):
    """The cache of a single frame, which nothing reads again."""

    def __setitem__(self, index: Any, value: Any) -> None:
        pass


def _bytes_of(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    count = like.untyped_storage().nbytes() // like.itemsize
    return tensor.as_strided((count,), (1,)).view(torch.uint8)
