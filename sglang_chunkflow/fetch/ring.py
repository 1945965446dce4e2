"""Who owns which bytes of the fixed device buffer that streamed weights pass through."""

from collections.abc import Callable
from dataclasses import dataclass

from sglang_chunkflow.device.protocol import Event


@dataclass(eq=False)
class Slot:
    """A range of the buffer that one fetch owns."""

    start: int
    end: int
    in_use: bool = True
    # Set when compute has read the slot: the moment from which it may be overwritten.
    read_until: Event | None = None


class Ring:
    """A buffer's slots. They are handed out in order, and never cross from one lane into the next.

    A lane holds the largest block, so with two lanes the next block always fits beside the
    running one. Smaller blocks share a lane, which lets their copies run further ahead.
    """

    def __init__(self, lane_bytes: int, lanes: int) -> None:
        self._lane_bytes = lane_bytes
        self._capacity = lane_bytes * lanes
        self._head = 0
        self._slots: list[Slot] = []

    def reserve(self, nbytes: int, wait: Callable[[Event], None]) -> Slot | None:
        """The next slot, after a call to `wait` for its readers, or `None` if it is in use."""
        if nbytes == 0:
            return Slot(0, 0)
        left_in_lane = self._lane_bytes - self._head % self._lane_bytes
        start = (self._head + (left_in_lane if nbytes > left_in_lane else 0)) % self._capacity
        slot = Slot(start, start + nbytes)
        covered = [old for old in self._slots if old.start < slot.end and slot.start < old.end]
        if any(old.in_use for old in covered):
            return None
        for old in covered:
            if old.read_until is not None:
                wait(old.read_until)
            self._slots.remove(old)
        self._slots.append(slot)
        self._head = slot.end
        return slot
