"""A model whose blocks live on the host: what it holds on the device, and when."""

from collections.abc import Hashable, Mapping, Sequence

from sglang_chunkflow.device.host_memory import ScratchBuffer
from sglang_chunkflow.fetch.block_order import BlockOrder
from sglang_chunkflow.fetch.copies import BlockCopies, plan_copies
from sglang_chunkflow.fetch.copy_stream import CopyStream
from sglang_chunkflow.fetch.packed_feed import PackedFeed
from sglang_chunkflow.fetch.prefetcher import Prefetcher, serves
from sglang_chunkflow.fetch.raw_feed import RawFeed
from sglang_chunkflow.fetch.residents import Residents
from sglang_chunkflow.fetch.shard_group import ShardGroup
from sglang_chunkflow.fetch.text_kv_cache import TextKVCache
from sglang_chunkflow.planning.residency import BlockSizes, HashedSizes, Plan, is_packed
from sglang_chunkflow.store.host_block import HostBlock, Value


class StreamedModel:
    """Call `open`, then `enter` and `leave` around each block in any order, then `close`."""

    def __init__(self, link: CopyStream, blocks: Sequence[HostBlock]) -> None:
        self.blocks = blocks
        self.sizes: BlockSizes = self._read_sizes()
        self.cache = TextKVCache()
        # What else decides a step's time and memory. Each variant is measured afresh.
        self.variant: Hashable = 0
        self.used_bytes = 0
        self.on_demand_loads = 0
        self._link = link
        self.block_order = BlockOrder(len(blocks))
        self._plan: Plan | None = None
        self._parts: Sequence[BlockCopies] = ()
        self.residents = Residents(link, blocks)
        self._prefetcher: Prefetcher | None = None
        self._first_block = True
        link.prepare(blocks)

    @property
    def is_open(self) -> bool:
        return self._prefetcher is not None

    @property
    def is_relayed(self) -> bool:
        return any(b.mapped_bytes or (b.nbytes and not b.pinned) for b in self.blocks)

    @property
    def resident_bytes(self) -> int:
        return self.residents.nbytes

    @property
    def held_bytes(self) -> int:
        return self._plan.device_bytes if self._plan and self.is_open else self.resident_bytes

    def open(self, plan: Plan, branches: int = 1, peers: ShardGroup | None = None) -> None:
        self.close(keep_residents=True)
        self._link.peers = peers
        self.cache.open(plan.cache_bytes, branches)
        self.switch(plan)

    def switch(self, plan: Plan) -> None:
        """Between blocks. Residents that are already there stay, and so does the cache."""
        self._free_buffers()
        self._divide(plan)
        self.residents.move_to(plan)
        feed_class = PackedFeed if is_packed(self.sizes) else RawFeed
        feed = feed_class(self._link, plan, self._parts, self.residents)
        self._prefetcher = Prefetcher(
            feed.fetch, self.block_order, self.cache.is_full, self._link.device
        )
        self._first_block = True

    def enter(self, block: int, *, skip_cached: bool = False, shared: bool = False) -> None:
        """`skip_cached`: its result is in the cache. `shared`: it follows another branch's call."""
        assert self._prefetcher is not None, "open the model first"
        running = self._prefetcher.running
        if shared and running is not None:
            if serves(running, block, skip_cached):
                return
            self._prefetcher.release()
        predicted = self._prefetcher.acquire(block, skip_cached)
        self.on_demand_loads += not (predicted or self._first_block)
        self._first_block = False
        assert self._prefetcher.running is not None
        if not self._prefetcher.was_kept:
            self.used_bytes += (
                self._parts[block].streamed(self._prefetcher.running.skip_cached).nbytes
            )

    def leave(self, block: int) -> None:
        prefetcher = self._prefetcher
        if prefetcher and prefetcher.running and prefetcher.running.block == block:
            prefetcher.release()

    def close(self, *, keep_residents: bool) -> None:
        self._free_buffers()
        self.cache.close()
        if not keep_residents:
            self.residents.shrink_to(0)

    def drop_residents(self) -> None:
        """After a failed `switch` or `preload_residents`. The cache stays."""
        self._link.drain()
        self.residents.shrink_to(0)

    def shrink_residents(self, nbytes: int) -> None:
        self.close(keep_residents=True)
        self.residents.shrink_to(nbytes)

    def preload_residents(self, plan: Plan, *, load: bool) -> None:
        """Between runs, keep only residents of `plan`. With `load`, fetch the others as well."""
        self.close(keep_residents=True)
        self._divide(plan)
        if load:
            self._link.peers = None  # Between runs, each rank decides for itself.
            self.residents.move_to(plan)
            self.residents.load()
        else:
            self.residents.trim_to(plan)

    def update(
        self, block: int, values: Mapping[str, Value], draft: ScratchBuffer | None = None
    ) -> None:
        self._forget()
        self.blocks[block].update(values, draft)
        self.sizes = self._read_sizes()
        self._link.prepare([self.blocks[block]])

    def unpack(self) -> None:
        """Hold every block raw on the host."""
        self._forget()
        for block in self.blocks:
            block.unpack()
        self.sizes = self._read_sizes()
        self._link.prepare(self.blocks)

    def _read_sizes(self) -> BlockSizes:
        return HashedSizes(block.sizes for block in self.blocks)

    def _divide(self, plan: Plan) -> None:
        if plan != self._plan:
            pairs = zip(self.blocks, plan.resident, strict=True)
            self._plan, self._parts = plan, [plan_copies(*pair, plan) for pair in pairs]

    def _free_buffers(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()
            self._link.drain()
            self._prefetcher = None

    def _forget(self) -> None:
        """Drop all that came from the host store, which is about to change."""
        self.close(keep_residents=False)
        self._link.stream.synchronize()
        self._plan, self._parts = None, ()
