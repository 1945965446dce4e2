"""A small pinned buffer, through which host memory that is not pinned reaches the device."""

import torch

from sglang_chunkflow.device.host_memory import host_buffer
from sglang_chunkflow.device.protocol import Device, Stream
from sglang_chunkflow.units import MIB

PIECE_BYTES = 8 * MIB


class BounceBuffer:
    """A pinned buffer of two halves. The host fills one while the other is sent."""

    def __init__(self, device: Device) -> None:
        with torch.inference_mode(False):
            self._buffer = host_buffer(2 * PIECE_BYTES)
        # Unpinned, the buffer would only add a copy to the one that the driver makes.
        self.is_pinned = device.pin(self._buffer)
        self._free_at = 0

    def copy(
        self,
        stream: Stream,
        target: torch.Tensor,
        target_at: int,
        source: torch.Tensor,
        source_at: int,
        size: int,
    ) -> None:
        """The last piece may still be under way, so wait for `stream` before using another."""
        for done in range(0, size, PIECE_BYTES):
            nbytes = min(PIECE_BYTES, size - done)
            piece = source.narrow(0, source_at + done, nbytes)
            self._buffer.narrow(0, self._free_at, nbytes).copy_(piece)
            stream.synchronize()  # The other half is free from here on.
            stream.copy(target, target_at + done, self._buffer, self._free_at, nbytes)
            self._free_at = PIECE_BYTES - self._free_at
