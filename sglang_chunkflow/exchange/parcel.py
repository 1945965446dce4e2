"""One all-to-all's two buffers, laid out so that ranks may hold different numbers of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from sglang_chunkflow.exchange.transport import Transport


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Strided copies go an element at a time, so eight-byte elements make them faster."""
    ratio = 8 // source.element_size()
    sizes = source.shape[-1], source.storage_offset(), *source.stride()[:-1]
    if source.stride(-1) == 1 and not any(size % ratio for size in sizes):
        target, source = target.view(torch.int64), source.view(torch.int64)
    target.copy_(source)


@dataclass(frozen=True)
class Parcel:
    """One tensor's buffers in an all-to-all.

    `sent` is [receiver, own token, ...], and `received` is [everyone's token, ...].
    """

    sent: torch.Tensor
    received: torch.Tensor
    # Each rank's tokens.
    counts: Sequence[int]

    @classmethod
    def _around(cls, sent: torch.Tensor, counts: Sequence[int]) -> Self:
        return cls(sent, sent.new_empty(sum(counts), *sent.shape[2:]), counts)

    @classmethod
    def of_heads(cls, tensors: Sequence[torch.Tensor], counts: Sequence[int]) -> Self:
        """Each rank gets its share of the heads of each [batch, token, head, width] tensor."""
        (batch, tokens, heads, width), ranks = tensors[0].shape, len(counts)
        sent = tensors[0].new_empty(ranks, tokens, len(tensors), batch, heads // ranks, width)
        for index, tensor in enumerate(tensors):
            _copy(sent[:, :, index], tensor.unflatten(2, (ranks, -1)).permute(2, 1, 0, 3, 4))
        return cls._around(sent, counts)

    @classmethod
    def for_all(cls, values: torch.Tensor, counts: Sequence[int]) -> Self:
        """Each rank gets all of a [batch, token] tensor."""
        return cls._around(values.T.expand(len(counts), -1, -1).contiguous(), counts)

    @property
    def leaving_bytes(self) -> int:
        return self.sent.nbytes // len(self.counts) * (len(self.counts) - 1)

    def send(self, transport: Transport) -> None:
        per_token = self.received.shape[1:].numel()
        sizes = [[count * per_token] * len(self.counts) for count in self.counts]
        transport.all_to_all(self.received.view(-1), self.sent.view(-1), sizes)

    def heads(self) -> list[torch.Tensor]:
        """What `of_heads` delivered, as views: [batch, everyone's token, own head, width] each."""
        return list(self.received.permute(1, 2, 0, 3, 4))


def dense(view: torch.Tensor) -> torch.Tensor:
    """With the strides of a new tensor, which `contiguous` leaves alone for a batch of one."""
    if view.is_contiguous():
        return view.view(-1).view(view.shape)
    target = view.new_empty(view.shape)
    _copy(target, view)
    return target
