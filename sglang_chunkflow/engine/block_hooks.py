"""Runs a DiT's blocks, across all of its lists, through one streamed model."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from sglang_chunkflow.engine import text_cache
from sglang_chunkflow.streaming.block_cache import Cached
from sglang_chunkflow.streaming.host_store import HostBlock
from sglang_chunkflow.streaming.streamer import Streamer


def _tensors(arguments: Sequence[Any]) -> Iterator[torch.Tensor]:
    for value in arguments:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple):
            yield from _tensors(value)


def _hidden_bytes(tensors: Sequence[torch.Tensor]) -> int:
    """The size of the largest [batch, tokens, width] input, or failing that of any input."""
    sequences = [tensor for tensor in tensors if tensor.ndim == 3] or tensors
    return max((tensor.nbytes for tensor in sequences), default=0)


class BlockHooks:
    def __init__(
        self,
        streamer: Streamer,
        modules: Sequence[torch.nn.Module],
        blocks: Sequence[HostBlock],
        fixed_bytes: int,
    ) -> None:
        self.model = streamer.add(blocks, fixed_bytes)
        self._streamer = streamer
        for block, module in enumerate(modules):
            module.register_forward_pre_hook(partial(self._enter, block), with_kwargs=True)
            module.register_forward_hook(partial(self._leave, block), always_call=True)

    def finish(self, *, reset: bool) -> None:
        """Denoising has ended. A reset frees the residents however much room there is."""
        if reset:
            self.model.close(keep_residents=False)
        elif self.model.is_open:
            self._streamer.close(self.model)

    def _enter(self, block: int, _: object, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        tensors = list(_tensors([*args, *kwargs.values()]))
        # Opening this late tells the size of the request, and keeps memory free for the encoders.
        if not self.model.is_open:
            self._streamer.open(self.model, _hidden_bytes(tensors))
        cached = kwargs.get(text_cache.ARGUMENT)
        self._streamer.enter(
            self.model,
            block,
            lean=isinstance(cached, Cached) and cached.is_ready,
            input_bytes=sum(tensor.nbytes for tensor in tensors),
        )

    def _leave(self, block: int, *_: object) -> None:
        self._streamer.leave(self.model, block)
