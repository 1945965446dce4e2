"""A device with a made-up clock, and requests on it."""

from support.streamers import add_packed_model, hidden, report

from sglang_chunkflow.device import probes
from sglang_chunkflow.device.cpu import CpuDevice, CpuStream
from sglang_chunkflow.runtime.request import RequestSize
from sglang_chunkflow.runtime.streamer import Streamer
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.units import KIB


class Clocked(CpuDevice):
    """Each stream has a clock: copies take 1 ms for 16 KiB, and unpacking 1 ms for 1 MiB."""

    has_timings = True

    def __init__(self, monkeypatch):
        super().__init__()
        self.clocks, self.in_step, self.ranges = {}, False, []
        record, wait, copy = CpuStream.record, CpuStream.wait, CpuStream.copy

        def timed_record(stream):
            event = record(stream)
            event.at = stream.timestamp()
            return event

        def timed_wait(stream, event):
            wait(stream, event)
            self.clocks[stream] = max(stream.timestamp(), event.at)

        def timed_copy(stream, *arguments):
            copy(stream, *arguments)
            self.spend(arguments[-1] / (16 * KIB), stream)

        monkeypatch.setattr(CpuStream, "timestamp", lambda stream: self.clocks.get(stream, 0))
        for name, method in (("record", timed_record), ("wait", timed_wait), ("copy", timed_copy)):
            monkeypatch.setattr(CpuStream, name, method)
        self.lag_ms = 0

    def spend(self, ms, stream=None):
        stream = stream or self.current_stream()
        self.clocks[stream] = stream.timestamp() + ms

    def unpack(self, tensors):
        self.spend(sum(len(tensor.out) for tensor in tensors) / (1024 * KIB))

    def timestamp(self):
        return self.current_stream().timestamp()

    def has_passed(self, moment):
        return moment <= self.timestamp() - self.lag_ms

    def elapsed_ms(self, start, end):
        assert not self.in_step or self.has_passed(end), "this would wait for the device"
        return end - start

    def start_range(self, name):
        self.ranges.append(name)
        return len(self.ranges)


def serve(streamer, model, steps, block_ms, collective_ms=0, hidden_bytes=1):
    device = streamer.device
    streamer.begin_request(RequestSize(1))
    device.in_step = True
    for _ in range(steps):
        streamer.begin_step()
        for block in range(len(model.blocks)):
            streamer.enter(model, block, hidden(hidden_bytes))
            device.spend(block_ms)
            with streamer.pause(), streamer.pause():
                device.spend(collective_ms)
            streamer.leave(model, block)
        streamer.end_step()
    device.in_step = False
    streamer.end_request()
    streamer.preload()
    return report(streamer)


def clocked(monkeypatch, yielding=False, nvtx=False, **settings):
    streamer = Streamer(Clocked(monkeypatch), Settings(**settings), yielding=yielding, nvtx=nvtx)
    model = add_packed_model(streamer, 64 * KIB)
    monkeypatch.setattr(probes, "rough_link_bytes_per_s", lambda _: 16e3 * KIB)
    monkeypatch.setattr(probes, "load_kernels", lambda *_: None)  # It only counts their time.
    streamer.prepare()
    return streamer, model
