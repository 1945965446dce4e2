"""A model whose blocks live on the host: what it holds on the device, and when."""

from collections.abc import Mapping, Sequence

import torch

from sglang_chunkflow.planning.residency import BlockSizes, Plan, is_packed
from sglang_chunkflow.streaming.block_cache import BlockCache
from sglang_chunkflow.streaming.host_store import HostBlock
from sglang_chunkflow.streaming.link import Link
from sglang_chunkflow.streaming.packed_feed import PackedFeed
from sglang_chunkflow.streaming.prefetcher import Prefetcher, serves
from sglang_chunkflow.streaming.raw_feed import RawFeed
from sglang_chunkflow.streaming.residents import Residents
from sglang_chunkflow.streaming.schedule import Schedule
from sglang_chunkflow.streaming.segment import Parts, divide


class StreamedModel:
    """Call `open`, then `enter` and `leave` around each block in any order, then `close`."""

    def __init__(self, link: Link, blocks: Sequence[HostBlock]) -> None:
        self.blocks = blocks
        self.sizes: BlockSizes = tuple(block.sizes for block in blocks)
        self.cache = BlockCache()
        self.used_bytes = 0
        self.on_demand_loads = 0
        self._link = link
        self._schedule = Schedule(len(blocks))
        self._plan: Plan | None = None
        self._parts: Sequence[Parts] = ()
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
        return self._plan.device_bytes if self._plan and self.is_open else self.resident_bytes

    def open(self, plan: Plan, branches: int = 1) -> None:
        """Allocate for `plan`. The same residents, left by an earlier run, are reused."""
        old = self._plan
        same = old and (old.resident, old.packed_residents) == (
            plan.resident,
            plan.packed_residents,
        )
        self.close(keep_residents=bool(same))
        if plan != old:
            pairs = zip(self.blocks, plan.resident, strict=True)
            self._plan, self._parts = plan, [divide(*pair, plan) for pair in pairs]
        if self._residents is None:
            kept = [parts.kept for parts in self._parts]
            self._residents = Residents(self._link, kept, packed=plan.packed_residents)
        feed_class = PackedFeed if is_packed(self.sizes) else RawFeed
        feed = feed_class(self._link, plan, self._parts, self._residents)
        self.cache.open(plan.cache_bytes, branches)
        self._prefetcher = Prefetcher(feed.fetch, self._schedule, self.cache.is_full)
        self._first_block = True

    def enter(self, block: int, *, lean: bool = False, shared: bool = False) -> None:
        """A `lean` call finds its result in the cache. A `shared` one follows another branch's."""
        assert self._prefetcher is not None, "open the model first"
        running = self._prefetcher.running
        if shared and running is not None:
            if serves(running, block, lean):
                return
            self._prefetcher.release()
        predicted = self._prefetcher.acquire(block, lean)
        self.on_demand_loads += not (predicted or self._first_block)
        self._first_block = False
        assert self._prefetcher.running is not None
        self.used_bytes += self._parts[block].streamed(self._prefetcher.running.lean).nbytes

    def leave(self, block: int) -> None:
        prefetcher = self._prefetcher
        if prefetcher and prefetcher.running and prefetcher.running.block == block:
            prefetcher.release()

    def close(self, *, keep_residents: bool) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()
            self._link.drain()
            self._prefetcher = None
            self.cache.close()
        if self._residents is not None and not keep_residents:
            self._residents.unbind()
            self._residents = None

    def update(self, block: int, values: Mapping[str, torch.Tensor]) -> None:
        self._forget()
        self.blocks[block].update(values)
        self.sizes = tuple(block.sizes for block in self.blocks)

    def unpack(self) -> None:
        """Hold every block raw on the host."""
        self._forget()
        for block in self.blocks:
            block.unpack()
        self.sizes = tuple(block.sizes for block in self.blocks)

    def _forget(self) -> None:
        """Drop all that came from the host store, which is about to change."""
        self.close(keep_residents=False)
        self._link.stream.synchronize()
        self._plan, self._parts = None, ()
