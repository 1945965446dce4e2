"""Times a request in stream order. Nothing waits for the device until the figures are read."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from sglang_chunkflow.device.host_memory import link_bandwidth
from sglang_chunkflow.device.peaks import Peaks
from sglang_chunkflow.device.protocol import Device, Timestamp
from sglang_chunkflow.stats import Measurement


@dataclass
class _Step:
    start: Timestamp
    end: Timestamp | None = None
    collectives: list[tuple[Timestamp, Timestamp]] = field(default_factory=list)


class Meter:
    def __init__(self, device: Device, peaks: Peaks) -> None:
        self._device, self._peaks = device, peaks
        self._steps: list[_Step] = []
        self._stages: list[tuple[Timestamp, Timestamp]] = []
        self._in_step: _Step | None = None
        self._in_collective = False
        self._latents: torch.Tensor | None = None
        self._denoise_peak = self._request_peak = 0
        self.stock_block_bytes = 0

    @contextmanager
    def request(self) -> Iterator[None]:
        self._steps, self._stages, self._latents = [], [], None
        self._denoise_peak = self._request_peak = 0
        self._peaks.take(self)
        try:
            yield
        finally:
            self._take_peak()

    @contextmanager
    def denoising(self) -> Iterator[None]:
        self._take_peak()
        start = self._device.timestamp()
        yield
        self._stages.append((start, self._device.timestamp()))
        self._denoise_peak = max(self._denoise_peak, self._take_peak())

    def keep_latents(self, latents: object) -> None:
        if isinstance(latents, torch.Tensor):
            self._latents = latents.clone(memory_format=torch.contiguous_format)

    def begin_step(self) -> None:
        self._in_step = _Step(self._device.timestamp())

    def end_step(self) -> None:
        if self._in_step is not None:
            self._in_step.end = self._device.timestamp()
            self._steps.append(self._in_step)
            self._in_step = None

    @contextmanager
    def collective(self) -> Iterator[None]:
        step = self._in_step
        if step is None or self._in_collective:
            yield
            return
        self._in_collective, start = True, self._device.timestamp()
        try:
            yield
        finally:
            self._in_collective = False
            step.collectives.append((start, self._device.timestamp()))

    def read_times(self) -> Measurement:
        """Without the link's speed and the latents' hash, which are slow to read."""
        elapsed = self._device.elapsed_ms
        # From end to end, so that time between two steps is not lost.
        marks = [step.start for step in self._steps[:1]] + [step.end for step in self._steps]
        return Measurement(
            step_ms=list(map(elapsed, marks, marks[1:])),
            collective_ms=[sum(elapsed(*span) for span in s.collectives) for s in self._steps],
            denoise_ms=sum(elapsed(*stage) for stage in self._stages),
            denoise_peak_bytes=self._denoise_peak,
            request_peak_bytes=self._request_peak,
        )

    def read(self) -> Measurement:
        result = self.read_times()
        if self._device.torch_device.type != "cpu":
            # Each time, because other users of the host move it by several percent.
            result.link_bytes_per_s = link_bandwidth(self._device)
        if self._latents is not None:
            latents = self._latents.cpu().flatten()
            result.latents_sha256 = hashlib.sha256(
                latents.view(torch.uint8).numpy().data
            ).hexdigest()
            result.latents_finite = bool(latents.isfinite().all())
        return result

    def _take_peak(self) -> int:
        peak = self._peaks.take(self)
        self._request_peak = max(self._request_peak, peak)
        return peak
