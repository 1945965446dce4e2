"""The order in which blocks are expected to run. It depends on nothing but the calls so far."""

from collections.abc import Sequence
from itertools import accumulate


class BlockOrder:
    """Each of a rank's blocks' expected successor.

    It starts as one cycle for each model, in the declared order, and then expects each block to be
    followed by the block that followed it last time. So lists that run in another order, and models
    that alternate, miss only once.

    A block that several have followed is a fork, such as the last one before cache-dit decides to
    skip. Within a list, the guess there is stock offload's, so that it is wrong no more often.
    """

    def __init__(self) -> None:
        self._list_ends: set[int] = set()
        self.forks: set[int] = set()
        # Blocks that have been called twice running.
        self.repeats: set[int] = set()
        self._successor: list[int] = []
        self._followed: list[bool] = []
        self._previous: int | None = None

    def add_model(self, list_lengths: Sequence[int]) -> None:
        first, blocks = len(self._successor), sum(list_lengths)
        self._list_ends.update(first + end - 1 for end in accumulate(list_lengths))
        self._successor += [first + (block + 1) % blocks for block in range(blocks)]
        self._followed += [False] * blocks

    def after(self, block: int) -> int:
        return self._successor[block]

    def observe(self, block: int) -> None:
        previous, self._previous = self._previous, block
        if previous is None:
            return
        expected = self._successor[previous]
        if block == expected:
            self._followed[previous] = True
        elif block == previous:
            self.repeats.add(block)
        else:
            was_followed, self._followed[previous] = self._followed[previous], True
            if was_followed:
                self.forks.add(previous)
            if not was_followed or expected != previous + 1 or previous in self._list_ends:
                self._successor[previous] = block

    def interrupt(self) -> None:
        """The next block starts a new run, and says nothing about the last one's successor."""
        self._previous = None
