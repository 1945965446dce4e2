"""Times a request in stream order. Nothing waits for the device until the figures are read."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from sglang_chunkflow.device.peaks import Peaks
from sglang_chunkflow.device.probes import link_bandwidth
from sglang_chunkflow.device.protocol import Device, Timestamp
from sglang_chunkflow.fetch.trace import Trace
from sglang_chunkflow.runtime.step_timer import Step, StepTimer
from sglang_chunkflow.stats import Measurement


class Meter:
    """What `CHUNKFLOW_MEASURE` adds to the latest request's steps: peaks, collectives and a hash.

    `streamed_timer` gives the streamer's record of the steps. Under stock offload there is none.
    """

    def __init__(
        self, device: Device, peaks: Peaks, streamed_timer: Callable[[], StepTimer | None]
    ) -> None:
        self.stock_block_bytes = 0
        self._device, self._peaks, self._streamed_timer = device, peaks, streamed_timer
        self._in_collective = False
        self._reset()

    def _reset(self) -> None:
        self._own_timer = StepTimer(self._device, Trace(self._device))
        self._stages: list[tuple[Timestamp, Timestamp]] = []
        self._collectives: dict[Step, list[tuple[Timestamp, Timestamp]]] = defaultdict(list)
        self._latents: torch.Tensor | None = None
        self._denoise_peak = self._request_peak = 0

    @property
    def timer(self) -> StepTimer:
        return self._streamed_timer() or self._own_timer

    @contextmanager
    def request(self) -> Iterator[None]:
        self._reset()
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

    @contextmanager
    def collective(self) -> Iterator[None]:
        step = self.timer.current
        if step.start is None or self._in_collective:
            yield
            return
        self._in_collective, start = True, self._device.timestamp()
        try:
            yield
        finally:
            self._in_collective = False
            self._collectives[step].append((start, self._device.timestamp()))

    def read_times(self) -> Measurement:
        """Without the link's speed and the latents' hash, which are slow to read."""
        elapsed, steps = self._device.elapsed_ms, self.timer.steps
        # From end to end, so that time between two steps is not lost.
        marks = [step.start for step in steps[:1]] + [step.end for step in steps]
        return Measurement(
            step_ms=list(map(elapsed, marks, marks[1:])),
            collective_ms=[sum(elapsed(*span) for span in self._collectives[s]) for s in steps],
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
