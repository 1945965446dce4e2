"""Keeps the copy stream as far ahead of compute as the buffers allow, for one denoising run."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from sglang_chunkflow.device.protocol import Device, Stream
from sglang_chunkflow.fetch.block_order import BlockOrder
from sglang_chunkflow.planning.residency import MAX_BLOCKS_AHEAD


class Fetch(Protocol):
    """One block's way to the device. Fetches are sent and bound in the order they were made."""

    block: int
    skip_cached: bool

    def send(self) -> bool:
        """Enqueue the copies that there is room for. True once none is left."""

    def bind(self) -> None:
        """Make the weights readable on the current stream. No earlier fetch may hold room."""

    def finish(self) -> None:
        """Give the room back, whether or not the fetch was bound."""


class Prefetcher:
    """The queue of fetches for the blocks that are expected next.

    `expects_cached` tells whether a block's next call will find its cache full.
    """

    def __init__(
        self,
        make_fetch: Callable[[int, bool], Fetch],
        order: BlockOrder,
        expects_cached: Callable[[int], bool],
        device: Device,
    ) -> None:
        self._make_fetch = make_fetch
        self._order = order
        self._expects_cached = expects_cached
        self._device = device
        self._ahead: deque[Fetch] = deque()
        # A block that may be called again at once stays bound, for the stream that it ran on.
        self._kept: tuple[Fetch, Stream] | None = None
        self.running: Fetch | None = None
        self.was_kept = False

    def acquire(self, block: int, skip_cached: bool) -> bool:
        """Bind the block for the current stream. False if it had not been prefetched."""
        if self.running is not None:
            raise RuntimeError(
                f"Block {block} was called inside block {self.running.block}. "
                "ChunkFlow cannot stream nested blocks: serve this model without --chunkflow."
            )
        self._order.observe(block)
        self.was_kept = self._kept is not None and self._reuse(*self._kept, block, skip_cached)
        if self.was_kept:
            return True
        while self._ahead and not serves(self._ahead[0], block, skip_cached):
            self._ahead.popleft().finish()
        predicted = bool(self._ahead)
        self.running = self._ahead.popleft() if predicted else self._make_fetch(block, skip_cached)
        self.running.bind()
        self._run_ahead(block)
        return predicted

    def release(self) -> None:
        if self.running is None:
            return
        fetch, self.running = self.running, None
        if fetch.block in self._order.repeats:
            self._kept = fetch, self._device.current_stream()
        else:
            fetch.finish()
            self._run_ahead(fetch.block)

    def close(self) -> None:
        if self.running is not None:
            self.running.finish()
        if self._kept is not None:
            self._finish_kept(*self._kept)
        self._order.interrupt()

    def _reuse(self, fetch: Fetch, stream: Stream, block: int, skip_cached: bool) -> bool:
        if serves(fetch, block, skip_cached) and stream.key == self._device.current_stream().key:
            self.running, self._kept = fetch, None
            return True
        self._finish_kept(fetch, stream)
        return False

    def _finish_kept(self, fetch: Fetch, stream: Stream) -> None:
        self._kept = None
        with self._device.on_stream(stream):
            fetch.finish()

    def _run_ahead(self, current: int) -> None:
        ahead, order = self._ahead, self._order
        while not ahead or ahead[-1].send():
            block = order.after(ahead[-1].block if ahead else current)
            # A second fetch of a block could not know what the first will have left behind.
            if len(ahead) == MAX_BLOCKS_AHEAD or any(f.block == block for f in ahead):
                return
            if order.forks and self._ends_in_a_guess(current):
                return
            ahead.append(self._make_fetch(block, self._expects_cached(block)))

    def _ends_in_a_guess(self, current: int) -> bool:
        """Copies go one block past a fork, so a wrong guess wastes no more than under stock."""
        ahead = self._ahead
        before_last = ahead[-2].block if len(ahead) > 1 else current
        return bool(ahead) and before_last in self._order.forks


def serves(fetch: Fetch, block: int, skip_cached: bool) -> bool:
    return fetch.block == block and (skip_cached or not fetch.skip_cached)
