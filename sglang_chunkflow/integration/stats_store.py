"""Where each rank leaves its figures, for the HTTP process to read while the rank computes.

It is torch's key-value store. The ranks of every host reach it, and its server needs neither the
scheduler's thread nor the GIL.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any, Self

import torch.distributed as dist

from sglang_chunkflow.integration import loopback

_TIMEOUT = timedelta(seconds=30)


class AddressRequest:
    """Asks a replica where the store is, and which ranks it has."""


class RefreshRequest:
    """Asks each rank of a replica for a new entry, with the figures that are slow to read."""


@dataclass(frozen=True)
class Entry:
    """One rank's figures, or why it could not read them."""

    # How many batches the rank has begun, and how many outputs of the last it has finished one by
    # one. The ranks of a replica count alike.
    progress: list[int]
    figures: dict[str, Any] | None = None
    error: str | None = None


class StatsStore:
    """One process's connection to the store."""

    def __init__(self, store: dist.TCPStore) -> None:
        self._store = store

    @classmethod
    def of_ranks(cls) -> Self:
        """The store at which the ranks met. A lone rank may have none, and then starts one."""
        assert dist.group.WORLD is not None, "the ranks have met by now"
        store = dist.group.WORLD.get_group_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        if isinstance(store, dist.TCPStore):
            return cls(store)
        assert dist.get_world_size() == 1, "several ranks meet over TCP"
        return cls(loopback.serve_store(0))

    @classmethod
    def connect(cls, host: str, port: int) -> Self:
        return cls(dist.TCPStore(host, port, timeout=_TIMEOUT))

    @property
    def address(self) -> tuple[str, int]:
        return self._store.host, self._store.port

    def write(self, rank: int, entry: Entry) -> None:
        self._store.set(_entry_key(rank), json.dumps(asdict(entry)))

    def set_busy(self, rank: int, is_busy: bool) -> None:
        """Once it returns, every reader sees this and the entries written before it."""
        self._store.set(_busy_key(rank), str(int(is_busy)))
        self._store.check([_busy_key(rank)])  # `set` does not wait for the server.

    def read(self, ranks: Sequence[int]) -> tuple[bool, list[Entry]]:
        """Whether the first of these ranks is busy, and each one's entry."""
        busy, *entries = self._store.multi_get([_busy_key(ranks[0]), *map(_entry_key, ranks)])
        return bool(int(busy)), [Entry(**json.loads(entry)) for entry in entries]


def _entry_key(rank: int) -> str:
    return f"chunkflow/stats/{rank}"


def _busy_key(rank: int) -> str:
    return f"chunkflow/busy/{rank}"
