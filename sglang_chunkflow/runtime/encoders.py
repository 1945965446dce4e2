"""Streams the text and image encoders, which run once or twice a request, outside its steps."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.fetch.copy_stream import CopyStream
from sglang_chunkflow.fetch.fetcher import Fetcher
from sglang_chunkflow.fetch.model import ModelGroup, StreamedModel
from sglang_chunkflow.planning.residency import Plan, plan_with_residents, smallest_plan
from sglang_chunkflow.store.host_block import HostBlock


class EncoderStreamer:
    """A rank's encoders. Their residents arrive while it idles, in the room that it is given.

    They have a stream and buffers of their own, so that an encoder needs no agreement between
    the ranks, and may run on some of them only. `free_device` frees all that the rank holds.
    """

    def __init__(self, device: Device, free_device: Callable[[], None]) -> None:
        self.device, self.free_device = device, free_device
        self.fetcher = Fetcher(CopyStream(device, gate=None, chunk_bytes=None))
        self._open: ModelGroup | None = None
        # Since its reader last cleared this.
        self.has_run = False

    @property
    def resident_bytes(self) -> int:
        return self.fetcher.residents.nbytes

    @property
    def wire_bytes(self) -> int:
        """What one pass of each would fetch without residents."""
        return sum(map(_wire_bytes, self.fetcher.groups))

    @property
    def is_on_disk(self) -> bool:
        return any(group.is_on_disk for group in self.fetcher.groups)

    def add(
        self, blocks: Sequence[HostBlock], fixed_bytes: int, list_lengths: Sequence[int] = ()
    ) -> StreamedModel:
        """`fixed_bytes` count against no cap but that of the whole device."""
        return self.fetcher.add(blocks, list_lengths)

    def enter(
        self,
        model: StreamedModel,
        block: int,
        inputs: Iterable[Any] = (),
        *,
        skip_cached: bool = False,
    ) -> None:
        if self._open is not model.group:
            self._open_buffers(model.group)
        self.fetcher.enter(model.numbers[block])

    def leave(self, model: StreamedModel, block: int) -> None:
        self.fetcher.leave(model.numbers[block])

    def close(self) -> None:
        """Only the residents stay."""
        self._open = None
        self.fetcher.close()

    def shrink(self, room: int) -> None:
        """Until all residents fit in `room`."""
        self.close()
        for group in self.fetcher.groups:
            self.fetcher.residents.shrink(group, self.resident_bytes - room)

    def preload(self, room: int) -> None:
        """Between requests: as many residents as fit in `room`."""
        self._fill(room, self.fetcher.preload)

    def reserve(self, room: int) -> None:
        """The same, but each arrives with its layer's next fetch."""
        self._fill(room, self.fetcher.residents.move_to)

    def forget_host_bytes(self) -> None:
        """Before the host store changes."""
        self.shrink(0)
        self.fetcher.forget_host_bytes()

    def _fill(self, room: int, allocate: Callable[[ModelGroup, Plan], None]) -> None:
        self.close()
        plans: dict[ModelGroup, Plan] = {}
        # The smallest first, as a whole encoder that is resident needs no copies launched at all.
        for group in sorted(self.fetcher.groups, key=_wire_bytes):
            plans[group] = plan_with_residents(group.sizes, room)
            room -= plans[group].resident_bytes
            self.fetcher.residents.trim_to(group, plans[group])
        try:
            for group, plan in plans.items():
                allocate(group, plan)
        except torch.OutOfMemoryError:
            self._drop_all()

    def _open_buffers(self, group: ModelGroup) -> None:
        self.close()
        held = self.fetcher.residents.nbytes_of(group)
        try:
            self.fetcher.open(group, plan_with_residents(group.sizes, held))
        except torch.OutOfMemoryError:
            self._drop_all()
            self.fetcher.open(group, smallest_plan(group.sizes, 0))
        self._open, self.has_run = group, True

    def _drop_all(self) -> None:
        self.fetcher.copy_stream.drain()
        self.shrink(0)


def _wire_bytes(group: ModelGroup) -> int:
    return sum(bundle.wire for block in group.sizes for bundle in block)
