"""The resident or the streamed part of a block, packed into one range of device memory."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from sglang_chunkflow.streaming.binding import bind
from sglang_chunkflow.streaming.host_store import Bundle, HostBlock, Weight


@dataclass
class Run:
    """Bytes that are adjacent on both sides, so that one copy can move them."""

    host_at: int
    segment_at: int
    nbytes: int


class Segment:
    def __init__(self, block: HostBlock, bundles: Iterable[Bundle]) -> None:
        self.source = block.buffer
        self.nbytes = 0
        self.runs: list[Run] = []
        self.weights: list[Weight] = []
        self._bundle_offsets: list[int] = []
        for bundle in bundles:
            if self.runs and self.runs[-1].host_at + self.runs[-1].nbytes == bundle.offset:
                self.runs[-1].nbytes += bundle.nbytes
            else:
                self.runs.append(Run(bundle.offset, self.nbytes, bundle.nbytes))
            self.weights += bundle.weights
            self._bundle_offsets += [self.nbytes] * len(bundle.weights)
            self.nbytes += bundle.nbytes

    def bind(self, buffer: torch.Tensor, start: int) -> None:
        places = zip(self.weights, self._bundle_offsets, strict=True)
        bind(self.weights, (weight.view(buffer, start + at) for weight, at in places))


def split(block: HostBlock, resident: frozenset[int]) -> tuple[Segment, Segment]:
    """The block's resident and streamed segments."""
    kept = [bundle for i, bundle in enumerate(block.bundles) if i in resident]
    streamed = [bundle for i, bundle in enumerate(block.bundles) if i not in resident]
    return Segment(block, kept), Segment(block, streamed)
