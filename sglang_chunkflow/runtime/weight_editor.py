"""Reads and changes a streamed model's weights, one at a time, between its runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from sglang_chunkflow.device.host_memory import ScratchBuffer
from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.fetch.model import StreamedModel
from sglang_chunkflow.store.binding import bind, unbind
from sglang_chunkflow.store.host_block import Value
from sglang_chunkflow.store.stored_bundle import StoredBundle

_HANDLE = "_chunkflow_handle"


class WeightEditor:
    """The way to one model's weights outside its blocks' calls.

    Writes wait until `commit`, or until another block is written, so a block is packed once. The
    device holds one block's new values at most. `make_room` frees all else that it holds.
    """

    def __init__(self, model: StreamedModel, device: Device, make_room: Callable[[], None]) -> None:
        self.model = model
        # While loaded, the parameters hold every weight and the host store may be out of date.
        self.is_loaded = False
        self._device, self._make_room = device, make_room
        self._waiting: dict[int, dict[str, Value]] = {}
        self._filling: int | None = None
        self._scratch = ScratchBuffer()
        for number, block in enumerate(model.blocks):
            for weight in block.weights:
                vars(weight.parameter)[_HANDLE] = WeightHandle(self, number, weight.name)

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def read(self, block: int, name: str) -> torch.Tensor:
        """A copy on the device."""
        self._make_room()
        value = self._waiting.get(block, {}).get(name, self.model.blocks[block].holder(name))
        if self.is_loaded:
            value = self._parameter(block, name)
        if isinstance(value, StoredBundle):
            return value.read(name, self._device)
        return value.detach().to(self._device.torch_device, copy=True)

    def snapshot(self, block: int, name: str) -> Value:
        """The weight as it is now, on the host, for a later `write`."""
        if self.is_loaded:
            return self.read(block, name).cpu()
        self._make_room()
        if isinstance(waiting := self._waiting.get(block, {}).get(name), StoredBundle):
            return waiting
        if waiting is not None:
            self._commit(block)
        return self.model.blocks[block].snapshot(name)

    def write(self, block: int, name: str, value: Value) -> None:
        """`value` must not change until it is committed."""
        self._make_room()
        if self.is_loaded:
            new = value.read(name, self._device) if isinstance(value, StoredBundle) else value
            self._parameter(block, name).data.copy_(new)
            return
        # A snapshot is on the host already, and a switch of adapters will overwrite most.
        if not isinstance(value, StoredBundle):
            if self._filling is not None and self._filling != block:
                self._commit(self._filling)
            self._filling = block
        self._waiting.setdefault(block, {})[name] = value

    def commit(self) -> None:
        """What fails here goes on waiting, so that no run can start without it."""
        for block in list(self._waiting):
            self._commit(block)
        self._scratch.free()

    def update(self, by_block: Mapping[int, Mapping[str, torch.Tensor]]) -> None:
        """At once, for values that the caller keeps."""
        self.commit()
        self._update(by_block)

    def load(self) -> None:
        """Put every weight on the device, or none."""
        self._make_room()
        self.commit()
        try:
            with torch.inference_mode(False):
                for stored in (s for block in self.model.blocks for s in block.stored):
                    raw, weights = stored.raw_on(self._device), stored.bundle.weights
                    bind(weights, (weight.view(raw, 0) for weight in weights))
        except BaseException:
            self._unbind()
            raise
        self.is_loaded = True

    def unload(self) -> None:
        """Back to the host, with whatever was written to the parameters meanwhile."""
        blocks = enumerate(self.model.blocks)
        self._update({n: {w.name: w.parameter for w in block.weights} for n, block in blocks})
        self._unbind()
        self.is_loaded = False

    def _update(self, by_block: Mapping[int, Mapping[str, torch.Tensor]]) -> None:
        self._make_room()
        scratch = ScratchBuffer()
        for block, values in by_block.items():
            self.model.update(block, values, scratch)

    def _commit(self, block: int) -> None:
        if block in self._waiting:
            self._make_room()
            self.model.update(block, self._waiting[block], self._scratch)
            del self._waiting[block]
        if block == self._filling:
            self._filling = None

    def _parameter(self, block: int, name: str) -> torch.Tensor:
        return self.model.blocks[block].holder(name).bundle.weight(name).parameter

    def _unbind(self) -> None:
        for block in self.model.blocks:
            unbind(block.weights, self._device.torch_device)


@dataclass(frozen=True)
class WeightHandle:
    """Where a streamed parameter's value is kept, whatever the model now calls it."""

    editor: WeightEditor
    block: int
    name: str

    def read(self) -> torch.Tensor:
        return self.editor.read(self.block, self.name)

    def snapshot(self) -> Value:
        return self.editor.snapshot(self.block, self.name)

    def write(self, value: Value) -> None:
        self.editor.write(self.block, self.name, value)


def handle_of(parameter: object) -> WeightHandle | None:
    return getattr(parameter, _HANDLE, None)
