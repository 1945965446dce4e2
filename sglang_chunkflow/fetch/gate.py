"""The gate through which copies yield the host link to collectives.

Python runs far ahead of the device, so the gate is shut and opened in stream order: a collective's
stream writes a flag, and the copy stream waits on it before each chunk. The device cannot see that
dependency. Anything that waits for all its work inside a pause waits for the gated copies too,
while the opening write is not yet enqueued; the watchdog ends that wait.
"""

import logging
import mmap
import os
import subprocess
import sys
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from sglang_chunkflow.device.protocol import Device, Stream
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.fetch import watchdog

logger = logging.getLogger(__name__)

_PAGE_BYTES = 4096
_SERIALS = 2**31 - 1


@dataclass
class _Flag:
    """One stream's word of the shared page, and how many pauses it is inside."""

    word: torch.Tensor
    depth: int = 0


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


class Gate:
    """Flags that collectives raise and the copy stream waits on, with a watchdog for them."""

    def __init__(self, device: Device) -> None:
        self.pauses = 0
        self._device = device
        self._flags: dict[Hashable, _Flag] = {}
        self._descriptor = os.memfd_create("chunkflow-gates")
        weakref.finalize(self, os.close, self._descriptor)
        os.ftruncate(self._descriptor, _PAGE_BYTES)
        self._words = torch.frombuffer(mmap.mmap(self._descriptor, 0), dtype=torch.int32)
        if not device.pin(self._words):
            raise ChunkFlowError(
                "The host refused to pin the page that pauses copies for collectives. "
                "Raise `ulimit -l`, or pass --chunkflow-yield off."
            )
        self._watchdog = self._start_watchdog()

    @property
    def escapes(self) -> int:
        """How often the watchdog had to open a gate."""
        return int(self._words[0])

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Hold copies back while the current stream runs what is enqueued inside. Pauses nest."""
        stream = self._device.current_stream()
        flag = self._flag_of(stream)
        if flag.depth == 0:
            self._keep_watchdog_alive()
            stream.write_flag(flag.word, self.pauses % _SERIALS + 1)
            self.pauses += 1
        flag.depth += 1
        try:
            yield
        finally:
            flag.depth -= 1
            if flag.depth == 0:
                stream.write_flag(flag.word, 0)

    def hold(self, copies: Stream) -> None:
        """Make `copies` wait here for any pause that is under way when it arrives."""
        for flag in self._flags.values():
            copies.wait_for_zero(flag.word)

    def _flag_of(self, stream: Stream) -> _Flag:
        # One flag a stream: with a shared flag, one stream's end would cut another's pause short.
        if stream.key not in self._flags:
            self._flags[stream.key] = _Flag(self._words.narrow(0, 1 + len(self._flags), 1))
        return self._flags[stream.key]

    def _start_watchdog(self) -> subprocess.Popen[bytes]:
        arguments = [str(self._descriptor), str(self._device.gate_patience_s)]
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", watchdog.__file__, *arguments],
            stdin=subprocess.PIPE,
            pass_fds=[self._descriptor],
        )
        weakref.finalize(self, _stop, process)
        return process

    def _keep_watchdog_alive(self) -> None:
        if self._watchdog.poll() is not None:
            logger.warning("ChunkFlow: the gate's watchdog ended; starting another.")
            self._watchdog = self._start_watchdog()
