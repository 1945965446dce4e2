"""A model whose blocks live on the host: what it holds on the device, and when."""

from collections.abc import Sequence

from sglang_chunkflow.planning.residency import Plan
from sglang_chunkflow.streaming.host_store import HostBlock
from sglang_chunkflow.streaming.link import Link
from sglang_chunkflow.streaming.prefetcher import Prefetcher
from sglang_chunkflow.streaming.residents import Residents
from sglang_chunkflow.streaming.schedule import Schedule
from sglang_chunkflow.streaming.segment import Segment, split


class StreamedModel:
    """Call `open`, then `enter` and `leave` around each block in any order, then `close`."""

    def __init__(self, link: Link, blocks: Sequence[HostBlock]) -> None:
        self.blocks = blocks
        self.sizes = [[bundle.nbytes for bundle in block.bundles] for block in blocks]
        self.used_bytes = 0
        self.on_demand_loads = 0
        self._link = link
        self._schedule = Schedule(len(blocks))
        self._plan: Plan | None = None
        self._kept: Sequence[Segment] = ()
        self._streamed: Sequence[Segment] = ()
        self._residents: Residents | None = None
        self._prefetcher: Prefetcher | None = None
        self._first_block = True

    @property
    def is_open(self) -> bool:
        return self._prefetcher is not None

    @property
    def resident_bytes(self) -> int:
        return self._residents.nbytes if self._residents else 0

    @property
    def held_bytes(self) -> int:
        return self.resident_bytes + (self._prefetcher.ring_bytes if self._prefetcher else 0)

    def open(self, plan: Plan) -> None:
        """Allocate for `plan`. Residents left by an earlier run of the same plan are reused."""
        self.close(keep_residents=plan == self._plan)
        if plan != self._plan:
            self._kept, self._streamed = zip(*map(split, self.blocks, plan.resident), strict=True)
            self._plan = plan
        self._residents = self._residents or Residents(self._link, self._kept)
        self._prefetcher = Prefetcher(
            self._link, plan, self._streamed, self._residents, self._schedule
        )
        self._first_block = True

    def enter(self, block: int) -> None:
        assert self._prefetcher is not None, "open the model first"
        predicted = self._prefetcher.acquire(block)
        self.on_demand_loads += not (predicted or self._first_block)
        self._first_block = False
        self.used_bytes += self._streamed[block].nbytes

    def leave(self, block: int) -> None:
        if self._prefetcher is not None:
            self._prefetcher.release(block)

    def close(self, *, keep_residents: bool) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()
            self._prefetcher = None
        if self._residents is not None and not keep_residents:
            self._residents.unbind()
            self._residents = None
