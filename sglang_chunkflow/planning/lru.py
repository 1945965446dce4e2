"""A table of what was learnt about each size of request, which cannot grow without end."""

from collections.abc import Hashable
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

MAX_SIZES = 64


def get_or_add(table: dict[K, V], key: K, default: V, limit: int = MAX_SIZES) -> V:
    """Like `setdefault`, but past `limit` the entry unused for longest goes."""
    table[key] = table.pop(key, default)
    if len(table) > limit:
        del table[next(iter(table))]
    return table[key]
