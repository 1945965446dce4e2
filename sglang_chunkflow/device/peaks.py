"""torch has one peak counter, and reading a part of a request resets it for everyone else."""

from collections.abc import Hashable

from sglang_chunkflow.device.protocol import Device


class Peaks:
    """The device's peak memory, for several readers that each start afresh when they read."""

    def __init__(self, device: Device) -> None:
        self._device = device
        # For each reader, the most allocated and reserved that resets have since hidden from it.
        self.hidden: dict[Hashable, tuple[int, int]] = {}

    def take(self, reader: Hashable) -> int:
        """The most that torch had allocated since this reader's previous call."""
        allocated, reserved = self._device.take_peaks()
        for other, (most_allocated, most_reserved) in self.hidden.items():
            self.hidden[other] = max(most_allocated, allocated), max(most_reserved, reserved)
        allocated, _ = self.hidden.get(reader, (allocated, 0))
        self.hidden[reader] = 0, 0
        return allocated
