"""The order in which blocks are expected to run."""


class Schedule:
    """One cycle over all of a model's blocks that wraps into the next pass.

    It starts in the declared order and then expects each block to be followed by the block that
    followed it last time, so a model that runs its lists in another order misses only once.
    """

    def __init__(self, blocks: int) -> None:
        self._successor = [(block + 1) % blocks for block in range(blocks)]
        self._previous: int | None = None

    def after(self, block: int) -> int:
        return self._successor[block]

    def observe(self, block: int) -> None:
        # A block that follows itself would be predicted for ever.
        if self._previous is not None and self._previous != block:
            self._successor[self._previous] = block
        self._previous = block

    def interrupt(self) -> None:
        """The next block starts a new run, and says nothing about the last one's successor."""
        self._previous = None
