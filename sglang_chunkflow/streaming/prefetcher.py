"""Keeps the copy stream as far ahead of compute as the ring allows, for one denoising run."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from sglang_chunkflow.device.protocol import Event
from sglang_chunkflow.planning.residency import Plan
from sglang_chunkflow.streaming.binding import unbind
from sglang_chunkflow.streaming.link import Link
from sglang_chunkflow.streaming.residents import Residents
from sglang_chunkflow.streaming.ring import Ring, Slot
from sglang_chunkflow.streaming.schedule import Schedule
from sglang_chunkflow.streaming.segment import Segment

# Residents need no ring space, so without a limit the first pass would enqueue the whole model,
# fill the driver's queue and stall Python before it had launched any compute.
MAX_BLOCKS_AHEAD = 4


@dataclass(frozen=True)
class _Fetch:
    block: int
    slot: Slot
    arrived: Event


class Prefetcher:
    def __init__(
        self,
        link: Link,
        plan: Plan,
        streamed: Sequence[Segment],
        residents: Residents,
        schedule: Schedule,
    ) -> None:
        self.ring_bytes = plan.ring_bytes
        self._link = link
        self._streamed = streamed
        self._residents = residents
        self._schedule = schedule
        self._buffer = link.allocate(plan.ring_bytes)
        self._ring = Ring(plan.lane_bytes, plan.lanes)
        self._ahead: deque[_Fetch] = deque()
        self._running: _Fetch | None = None

    def acquire(self, block: int) -> bool:
        """Bind the block for the current stream. False if it had not been prefetched."""
        if self._running is not None:
            raise RuntimeError(
                f"Block {block} was called inside block {self._running.block}. "
                "ChunkFlow cannot stream nested blocks: serve this model without --chunkflow."
            )
        self._schedule.observe(block)
        while self._ahead and self._ahead[0].block != block:
            self._ahead.popleft().slot.in_use = False
        predicted = bool(self._ahead)
        if not predicted:
            self._fetch(block)  # No slot is in use now, so there is room.
        self._running = fetch = self._ahead.popleft()
        self._link.device.current_stream().wait(fetch.arrived)
        self._residents.bind(block)
        self._streamed[block].bind(self._buffer, fetch.slot.start)
        self._run_ahead(block)
        return predicted

    def release(self, block: int) -> None:
        if self._running is not None and self._running.block == block:
            self._finish_running()
            self._run_ahead(block)

    def close(self) -> None:
        self._finish_running()
        self._schedule.interrupt()
        self._link.drain()

    def _finish_running(self) -> None:
        if self._running is None:
            return
        fetch, self._running = self._running, None
        unbind(self._streamed[fetch.block].weights, self._buffer.device)
        fetch.slot.read_until = self._link.device.current_stream().record()
        fetch.slot.in_use = False

    def _run_ahead(self, current: int) -> None:
        while len(self._ahead) < MAX_BLOCKS_AHEAD:
            last = self._ahead[-1].block if self._ahead else current
            if not self._fetch(self._schedule.after(last)):
                return

    def _fetch(self, block: int) -> bool:
        segment = self._streamed[block]
        slot = self._ring.reserve(segment.nbytes, self._link.stream)
        if slot is None:
            return False
        self._residents.send(block)
        self._link.send(segment, self._buffer, slot.start)
        self._ahead.append(_Fetch(block, slot, self._link.stream.record()))
        return True
