"""The CUDA device: copies and flags through the driver API, memory through torch."""

import logging
import os
import platform
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from cuda.bindings import driver

from sglang_chunkflow.device import unpack_kernel
from sglang_chunkflow.device.bounce import PIECE_BYTES, BounceBuffer
from sglang_chunkflow.device.packing import Unpacking

logger = logging.getLogger(__name__)

_SUCCESS = driver.CUresult.CUDA_SUCCESS
_EQUAL = int(driver.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_EQ)
_PORTABLE_AND_MAPPED = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
_CAN_MAP = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != _SUCCESS:
        raise RuntimeError(f"A CUDA driver call failed: {result[0]!r}")
    return result[-1]


def _device_address(flag: torch.Tensor) -> Any:
    return _checked(driver.cuMemHostGetDevicePointer(flag.data_ptr(), 0))


def _unpin(storage: torch.UntypedStorage) -> None:
    driver.cuMemHostUnregister(storage.data_ptr())


class CudaStream:
    """A `Stream` on one of CUDA's."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._handle = stream.cuda_stream

    @property
    def key(self) -> Hashable:
        return self._handle

    def record(self) -> torch.cuda.Event:
        return self._stream.record_event()

    def wait(self, event: torch.cuda.Event) -> None:
        self._stream.wait_event(event)

    def timestamp(self) -> torch.cuda.Event:
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))

    def copy(
        self, target: torch.Tensor, target_at: int, source: torch.Tensor, source_at: int, size: int
    ) -> None:
        to, origin = target.data_ptr() + target_at, source.data_ptr() + source_at
        _checked(driver.cuMemcpyHtoDAsync(to, origin, size, self._handle))

    def run_collective(self, call: Callable[..., Any]) -> None:
        with torch.cuda.stream(self._stream):  # NCCL's blocking form only orders this stream.
            call(async_op=False)

    def write_flag(self, flag: torch.Tensor, value: int) -> None:
        _checked(driver.cuStreamWriteValue32(self._handle, _device_address(flag), value, 0))

    def wait_for_zero(self, flag: torch.Tensor) -> None:
        _checked(driver.cuStreamWaitValue32(self._handle, _device_address(flag), 0, _EQUAL))

    def synchronize(self) -> None:
        self._stream.synchronize()


class CudaDevice:
    """The `Device` for the calling thread's GPU."""

    gate_patience_s = 0.25
    has_timings = True

    def __init__(self) -> None:
        self.torch_device = torch.device("cuda", torch.cuda.current_device())
        self.name = torch.cuda.get_device_name()
        self._streams: dict[int, CudaStream] = {}
        self.avoids_gaps = False
        torch.cuda.synchronize()  # The driver calls need torch's context to be current.

    def new_stream(self) -> CudaStream:
        # torch hands out 32 streams in rotation, NCCL's among them. A collective that shared
        # the copy stream would queue behind the very copies that it pauses.
        flags = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        handle = _checked(driver.cuStreamCreate(flags))
        return CudaStream(torch.cuda.ExternalStream(int(handle), self.torch_device))

    def current_stream(self) -> CudaStream:
        # Every block asks several times, and torch's own getter builds an object for each.
        handle = torch._C._cuda_getCurrentRawStream(self.torch_device.index)
        if handle not in self._streams:
            self._streams[handle] = CudaStream(torch.cuda.current_stream(self.torch_device))
        return self._streams[handle]

    def on_stream(self, stream: CudaStream) -> AbstractContextManager[object]:
        return torch.cuda.stream(stream._stream)

    def unpack(self, tensors: Sequence[Unpacking]) -> None:
        unpack_kernel.unpack(tensors)

    def upload(self, source: torch.Tensor) -> torch.Tensor:
        target = torch.empty_like(source, device=self.torch_device)
        if source.nbytes <= PIECE_BYTES or source.is_pinned() or not self._bounce.is_pinned:
            return target.copy_(source)
        # The driver would buffer these on one thread, at a third of the speed of torch's.
        stream = self.current_stream()
        self._bounce.copy(stream, target, 0, source, 0, source.nbytes)
        stream.synchronize()
        return target

    @cached_property
    def _bounce(self) -> BounceBuffer:
        return BounceBuffer(self)

    def pin(self, buffer: torch.Tensor) -> bool:
        # In place and at the exact size: torch's pinned pool rounds up to a power of two.
        (status,) = driver.cuMemHostRegister(buffer.data_ptr(), buffer.nbytes, _PORTABLE_AND_MAPPED)
        if status != _SUCCESS:
            return False
        # Holding the storage keeps the pages mapped until they are unregistered.
        weakref.finalize(buffer, _unpin, buffer.untyped_storage()).atexit = False
        return True

    def is_done(self, event: torch.cuda.Event) -> bool:
        with torch.cuda.device(self.torch_device):  # A new thread would start on the first GPU.
            return event.query()

    def wait_for(self, future: Future[None]) -> None:
        wait([future])

    def _counters(self) -> dict[str, Any]:
        # torch's usual getters flatten all of these on each call, while a step waits.
        return torch.cuda.memory_stats_as_nested_dict(self.torch_device)

    def limit(self, nbytes: int) -> None:
        _, total = torch.cuda.mem_get_info(self.torch_device)
        share = min(nbytes / total, torch.cuda.get_per_process_memory_fraction(self.torch_device))
        torch.cuda.set_per_process_memory_fraction(share, self.torch_device)

    def avoid_gaps(self) -> None:
        if (
            self.avoids_gaps
            or any(map(os.environ.get, _ALLOCATOR_VARIABLES))
            # Under WSL, mapping memory fails in ways that end the worker.
            or "microsoft" in platform.release().lower()
            or not _checked(driver.cuDeviceGetAttribute(_CAN_MAP, self.torch_device.index))
        ):
            return
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        self.avoids_gaps = True
        logger.info("ChunkFlow turns on torch's expandable segments, as GPU memory is tight.")

    def capacity_bytes(self) -> int:
        return self._capacity(self._counters())

    def _capacity(self, counters: dict[str, Any]) -> int:
        free, total = torch.cuda.mem_get_info(self.torch_device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self.torch_device))
        return min(allowed, free + counters["reserved_bytes"]["all"]["current"])

    def free_bytes(self) -> int:
        counters = self._counters()
        # The gaps in partly used segments cannot serve one large buffer.
        used = ("allocated_bytes", "inactive_split_bytes")
        return self._capacity(counters) - sum(counters[name]["all"]["current"] for name in used)

    def allocated_bytes(self) -> int:
        return self._counters()["allocated_bytes"]["all"]["current"]

    def take_peaks(self) -> tuple[int, int]:
        counters = self._counters()
        torch.cuda.reset_peak_memory_stats(self.torch_device)
        return counters["allocated_bytes"]["all"]["peak"], counters["reserved_bytes"]["all"]["peak"]

    def timestamp(self) -> torch.cuda.Event:
        return self.current_stream().timestamp()

    def has_passed(self, moment: torch.cuda.Event) -> bool:
        return moment.query()

    def elapsed_ms(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        start.synchronize()  # It may be on another stream.
        end.synchronize()
        return start.elapsed_time(end)

    def start_range(self, name: str) -> int:
        return torch.cuda.nvtx.range_start(name)

    def end_range(self, handle: int) -> None:
        torch.cuda.nvtx.range_end(handle)
