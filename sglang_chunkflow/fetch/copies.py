"""Some of a block's bundles, side by side in one range of device memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from sglang_chunkflow.device.packing import Layout
from sglang_chunkflow.planning.residency import Plan
from sglang_chunkflow.store.backing import Backing
from sglang_chunkflow.store.bundle import Weight
from sglang_chunkflow.store.host_block import HostBlock
from sglang_chunkflow.store.stored_bundle import StoredBundle


@dataclass
class Copy:
    """What one copy moves: a packed bundle, or raw ones that are adjacent on both sides."""

    source: Backing
    source_at: int
    wire_bytes: int
    layout: Layout | None
    segment_at: int

    @property
    def raw_bytes(self) -> int:
        return self.layout.raw_bytes if self.layout else self.wire_bytes


class Segment:
    """Bundles that lie side by side once they are unpacked, and the copies that bring them."""

    def __init__(self, bundles: Iterable[StoredBundle], longest_copy: int) -> None:
        self.nbytes = 0
        self.copies: list[Copy] = []
        self.weights: list[Weight] = []
        self._bundle_offsets: list[int] = []
        for stored in bundles:
            last = self.copies[-1] if self.copies else None
            if (
                last is not None
                and not (last.layout or stored.layout)
                and last.source is stored.source
                and last.source_at + last.wire_bytes == stored.offset
                and last.wire_bytes + stored.nbytes <= longest_copy
            ):
                last.wire_bytes += stored.nbytes
            else:
                copy = Copy(stored.source, stored.offset, stored.nbytes, stored.layout, self.nbytes)
                self.copies.append(copy)
            self.weights += stored.bundle.weights
            self._bundle_offsets += [self.nbytes] * len(stored.bundle.weights)
            self.nbytes += stored.bundle.nbytes

    def views(self, buffer: torch.Tensor, start: int) -> Iterator[torch.Tensor]:
        """Each weight, for the segment unpacked at `start`."""
        places = zip(self.weights, self._bundle_offsets, strict=True)
        return (weight.view(buffer, start + at) for weight, at in places)


@dataclass(frozen=True)
class BlockCopies:
    """What a plan streams of a block. `skip_cached` leaves out what a full cache makes idle."""

    whole: Segment
    skip_cached: Segment

    def streamed(self, skip_cached: bool) -> Segment:
        return self.skip_cached if skip_cached else self.whole


def plan_copies(block: HostBlock, resident: frozenset[int], plan: Plan) -> BlockCopies:
    whole = [stored for i, stored in enumerate(block.stored) if i not in resident]
    skip_cached = [stored for stored in whole if not (plan.cache_bytes and stored.cacheable)]
    # A copy must lie in the staging ring in one piece, and a long one would leave it half empty.
    longest_copy = plan.staging_bytes // 4 if plan.staging_bytes else block.raw_bytes
    return BlockCopies(*(Segment(bundles, longest_copy) for bundles in (whole, skip_cached)))
