"""What is tried on a device outside any request: the link's speed, pinning, and kernels."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Barrier, BrokenBarrierError

import torch

from sglang_chunkflow.device import packing
from sglang_chunkflow.device.host_memory import host_buffer
from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.units import MIB

# About what pageable memory gives.
GUESSED_LINK_BYTES_PER_S = 10e9
_PROBE_COPIES = 4
_PROBE_ROUNDS = 5

PIECE_BYTES = 128 * MIB
_ROUND_S = 0.15
_ROUNDS = 3
_BUSY_COPIES = 16


def link_bandwidth(device: Device, probe_bytes: int = 256 * MIB) -> float | None:
    """The best host-to-device bytes a second from pinned memory, or `None` if none can be had."""
    source = host_buffer(probe_bytes).fill_(1)
    if not device.pin(source):
        return None
    target = torch.empty_like(source, device=device.torch_device)
    stream = device.current_stream()
    times = []
    for _ in range(_PROBE_ROUNDS):
        stream.synchronize()
        start = time.perf_counter()
        for _ in range(_PROBE_COPIES):
            stream.copy(target, 0, source, 0, probe_bytes)
        stream.synchronize()
        times.append(time.perf_counter() - start)
    return _PROBE_COPIES * probe_bytes / min(times)


def rough_link_bytes_per_s(device: Device) -> float:
    """Takes a few milliseconds, and reads a percent or two low."""
    return link_bandwidth(device, 16 * MIB) or GUESSED_LINK_BYTES_PER_S


class Copier:
    """Times copies from one host buffer. Use it on the thread that opened the device."""

    def __init__(self, device: Device, *, pin: bool) -> None:
        self._source = host_buffer(PIECE_BYTES).fill_(1)
        self.pinned = pin and device.pin(self._source)
        self._target = torch.empty_like(self._source, device=device.torch_device)
        self._stream = device.current_stream()
        with self.copying(1):  # The first copy pays for waking the link.
            pass

    @contextmanager
    def copying(self, copies: int = _BUSY_COPIES) -> Iterator[None]:
        for _ in range(copies):
            self._stream.copy(self._target, 0, self._source, 0, PIECE_BYTES)
        try:
            yield
        finally:
            self._stream.synchronize()

    def round_bytes_per_s(self) -> float:
        # For a set time, not a set size: a GPU that finished early would flatter the others.
        start, sent = time.perf_counter(), 0
        while not sent or time.perf_counter() - start < _ROUND_S:
            with self.copying(2):
                sent += 2 * PIECE_BYTES
        return sent / (time.perf_counter() - start)

    def best_bytes_per_s(self) -> float:
        return max(self.round_bytes_per_s() for _ in range(_ROUNDS))


def bytes_per_s_together(makers: Sequence[Callable[[], Copier]]) -> list[float]:
    """Each copier's speed while all copy, in the round with the best total."""
    start = Barrier(len(makers))

    def run(make: Callable[[], Copier]) -> list[float]:
        speeds = []
        try:
            copier = make()
            for _ in range(_ROUNDS):
                start.wait()
                speeds.append(copier.round_bytes_per_s())
        except BrokenBarrierError:
            pass  # The thread that broke it raises the cause.
        except BaseException:
            start.abort()
            raise
        return speeds

    with ThreadPoolExecutor(len(makers)) as pool:
        return list(max(zip(*pool.map(run, makers), strict=True), key=sum))


def pin_up_to(device: Device, nbytes: int) -> int:
    """How much of `nbytes` the host lets be pinned at once. All of it is released again."""
    held: list[torch.Tensor] = []
    for at in range(0, nbytes, PIECE_BYTES):
        try:
            piece = host_buffer(min(PIECE_BYTES, nbytes - at))
        except OSError:
            return at
        if not device.pin(piece):
            return at
        held.append(piece)
    return nbytes


def load_kernels(device: Device, dtypes: Iterable[torch.dtype]) -> None:
    """Loading a kernel waits for the whole device, gated copies included.

    Triton compiles each for the card at hand, so each must also restore a sample.
    """
    values = torch.randn(32 * packing.TILE, generator=torch.Generator().manual_seed(0))
    for dtype in dtypes:
        # FP32 has two kernels, and an update can change which one a weight needs.
        for sample in (values, values.bfloat16()) if dtype == torch.float32 else (values,):
            raw = sample.to(dtype).view(torch.uint8).to(device.torch_device)
            packed, restored = packing.pack(raw, dtype), ~raw
            assert packed is not None, "Gaussian values always shrink"
            device.unpack([packing.Unpacking(packed[0], 0, packed[1], restored)])
            device.current_stream().synchronize()
            if not torch.equal(restored, raw):
                raise ChunkFlowError(
                    f"ChunkFlow's kernel did not restore packed {dtype} weights on this GPU. "
                    "Pass --chunkflow-pack off."
                )
