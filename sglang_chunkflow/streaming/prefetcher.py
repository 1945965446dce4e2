"""Keeps the copy stream as far ahead of compute as the buffers allow, for one denoising run."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from sglang_chunkflow.streaming.schedule import Schedule

# Residents need no ring space, so without a limit the first pass would enqueue the whole model,
# fill the driver's queue and stall Python before it had launched any compute.
MAX_BLOCKS_AHEAD = 4


class Fetch(Protocol):
    """One block's way to the device. Fetches are sent and bound in the order they were made."""

    block: int
    lean: bool

    def send(self) -> bool:
        """Enqueue the copies that there is room for. True once none is left."""

    def bind(self) -> None:
        """Make the weights readable on the current stream. No earlier fetch may hold room."""

    def finish(self) -> None:
        """Give the room back, whether or not the fetch was bound."""


class Prefetcher:
    """`expects_lean` tells whether a block's next call will find its cache full."""

    def __init__(
        self,
        make_fetch: Callable[[int, bool], Fetch],
        schedule: Schedule,
        expects_lean: Callable[[int], bool],
    ) -> None:
        self._make_fetch = make_fetch
        self._schedule = schedule
        self._expects_lean = expects_lean
        self._ahead: deque[Fetch] = deque()
        self.running: Fetch | None = None

    def acquire(self, block: int, lean: bool) -> bool:
        """Bind the block for the current stream. False if it had not been prefetched."""
        if self.running is not None:
            raise RuntimeError(
                f"Block {block} was called inside block {self.running.block}. "
                "ChunkFlow cannot stream nested blocks: serve this model without --chunkflow."
            )
        self._schedule.observe(block)
        while self._ahead and not serves(self._ahead[0], block, lean):
            self._ahead.popleft().finish()
        predicted = bool(self._ahead)
        self.running = self._ahead.popleft() if predicted else self._make_fetch(block, lean)
        self.running.bind()
        self._run_ahead(block)
        return predicted

    def release(self) -> None:
        if self.running is not None:
            fetch, self.running = self.running, None
            fetch.finish()
            self._run_ahead(fetch.block)

    def close(self) -> None:
        if self.running is not None:
            self.running.finish()
        self._schedule.interrupt()

    def _run_ahead(self, current: int) -> None:
        while not self._ahead or self._ahead[-1].send():
            block = self._schedule.after(self._ahead[-1].block if self._ahead else current)
            # A second fetch of a block could not know what the first will have left behind.
            if len(self._ahead) == MAX_BLOCKS_AHEAD or any(f.block == block for f in self._ahead):
                return
            self._ahead.append(self._make_fetch(block, self._expects_lean(block)))


def serves(fetch: Fetch, block: int, lean: bool) -> bool:
    return fetch.block == block and (lean or not fetch.lean)
