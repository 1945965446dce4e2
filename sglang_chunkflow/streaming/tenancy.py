"""A block's place in the host pool: the buffer that it streams from, and the one that it keeps."""

import weakref
from collections.abc import Callable, Mapping

import torch

from sglang_chunkflow.streaming.pool import HostPool
from sglang_chunkflow.streaming.pool_file import Lease

_LEASE = "_chunkflow_lease"


class Tenancy:
    """`sources` says, for each bundle that an update changes, which buffer its bytes come from."""

    def __init__(self, pool: HostPool) -> None:
        self.lease: Lease | None = None
        self._pool = pool
        self._kept: Callable[[], torch.Tensor | None] = lambda: None
        # The bundles that may differ from the kept buffer's.
        self._changed: set[int] = set()

    def keep(self) -> torch.Tensor | None:
        """The block's bytes, for snapshots to point into. They stay while that very tensor lives.

        Only one buffer at a time, or each new adapter would keep another copy of the block.
        """
        if (lease := self.lease) is None:
            return None
        if (kept := self._kept()) is None:
            kept = lease.buffer.detach()
            vars(kept)[_LEASE] = Lease(lease.file, kept.nbytes, lease.digest, streams=False)
            self._kept, self._changed = weakref.ref(kept), set()
        return kept if vars(kept)[_LEASE].digest == lease.digest else None

    def move_back(self, sources: Mapping[int, torch.Tensor | None]) -> Lease | None:
        """To the kept buffer, if the update restores it, as unmerging does. Nothing is copied."""
        if (kept := self._kept()) is None or self._changed_after(sources):
            return None
        self.lease, self._changed = self._pool.share_again(vars(kept)[_LEASE], self.lease), set()
        return self.lease

    def move_to(
        self, private: torch.Tensor, slack: int, sources: Mapping[int, torch.Tensor | None]
    ) -> Lease:
        self.lease = self._pool.share(private, self.lease, slack)
        self._changed = self._changed_after(sources)
        return self.lease

    def _changed_after(self, sources: Mapping[int, torch.Tensor | None]) -> set[int]:
        kept = self._kept()
        restored = {i for i, source in sources.items() if kept is not None and source is kept}
        return (self._changed | sources.keys()) - restored
