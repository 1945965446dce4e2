"""What blocks compute from an input that stays the same through a run, such as the prompt."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

Result = tuple[torch.Tensor, ...]


@dataclass
class _Entry:
    """The blocks' results for one guidance branch's input."""

    # Held so that no other object can take its identity.
    source: object
    results: dict[int, Result] = field(default_factory=dict)


class TextKVCache:
    """The prompt's keys and values: a result for each block and branch, within a limit of bytes."""

    def __init__(self) -> None:
        # For one branch, as the model's latest pass announced it.
        self.wanted_bytes = 0
        self._entries: dict[int, _Entry] = {}
        self._room = self._branches = 0
        self._overflowed = False

    def open(self, nbytes: int, branches: int) -> None:
        self._room, self._branches, self._overflowed = nbytes, branches, False

    def close(self) -> None:
        self._entries.clear()
        self._room = self._branches = 0

    def is_full(self, block: int) -> bool:
        """Whether every call of `block` from now on should find its result."""
        held = sum(block in entry.results for entry in self._entries.values())
        return 0 < held >= self._branches and not self._overflowed

    def find(self, source: object, block: int) -> Result | None:
        entry = self._entries.get(id(source))
        return entry.results.get(block) if entry else None

    def keep(self, source: object, block: int, result: Result) -> None:
        nbytes = sum(tensor.nbytes for tensor in result)
        if nbytes > self._room:
            self._overflowed = True
            return
        self._room -= nbytes
        self._entries.setdefault(id(source), _Entry(source)).results[block] = result


@dataclass(frozen=True)
class LazyKV:
    """Stands in for a result. Unpacking it, inside the block, computes it if need be."""

    cache: TextKVCache
    source: object
    block: int
    compute: Callable[[], Result]

    @property
    def is_ready(self) -> bool:
        return self.cache.find(self.source, self.block) is not None

    def __iter__(self) -> Iterator[torch.Tensor]:
        result = self.cache.find(self.source, self.block)
        if result is None:
            result = self.compute()
            self.cache.keep(self.source, self.block, result)
        return iter(result)
