"""A block's dealings with the host pool: moving between buffers, and keeping one for snapshots."""

import weakref
from collections.abc import Callable, Mapping

import torch

from sglang_chunkflow.store.memfd import lease_of
from sglang_chunkflow.store.shared_pool import HostPool

# For each bundle that an update changes, the buffer that its bytes come from.
Sources = Mapping[int, torch.Tensor | None]


class SharedBacking:
    def __init__(self, pool: HostPool) -> None:
        self.pool = pool
        self._kept: Callable[[], torch.Tensor | None] = lambda: None
        # The bundles that may differ from the kept buffer's.
        self._changed: set[int] = set()

    def keep(self, buffer: torch.Tensor) -> torch.Tensor | None:
        """The block's bytes, for snapshots to point into.

        Only one buffer at a time, or each new adapter would keep another copy of the block.
        """
        lease = lease_of(buffer)
        if (kept := self._kept()) is None:
            kept = lease.file.lease(buffer.nbytes, lease.digest, streams=False)
            self._kept, self._changed = weakref.ref(kept), set()
        return kept if lease_of(kept).digest == lease.digest else None

    def begin_move(self, sources: Sources) -> torch.Tensor | None:
        """The kept buffer's bytes if the update restores them, as unmerging does."""
        self._changed.update(sources)
        if (kept := self._kept()) is None or self._changed - self._restored(sources):
            return None
        return lease_of(kept).file.lease(kept.nbytes, lease_of(kept).digest, streams=True)

    def end_move(self, sources: Sources, left: torch.Tensor | None) -> None:
        """Only once the block reads its new buffer, as any rank may now write to the one `left`."""
        self._changed -= self._restored(sources)
        if left is not None:
            self.pool.release(left)

    def _restored(self, sources: Sources) -> set[int]:
        kept = self._kept()
        return {i for i, source in sources.items() if kept is not None and source is kept}
