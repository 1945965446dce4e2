"""A made-up card that runs out of memory as a real one does, and requests on it."""

import weakref
from dataclasses import dataclass
from itertools import zip_longest

import pytest
import torch
from support.streamers import add_model, add_packed_model, report, run

from sglang_chunkflow.device.cpu import CpuDevice
from sglang_chunkflow.planning import budget
from sglang_chunkflow.runtime.request import RequestSize
from sglang_chunkflow.runtime.streamer import Streamer
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.units import KIB

BLOCKS, BLOCK_BYTES = 32, 4 * KIB
MODEL_BYTES = BLOCKS * BLOCK_BYTES


@pytest.fixture(autouse=True)
def toy_margins(monkeypatch):
    monkeypatch.setattr(budget, "SPARE_BYTES", KIB)
    monkeypatch.setattr(budget, "ACTIVATION_FLOOR_BYTES", 2 * KIB)


class Card(CpuDevice):
    def __init__(self, capacity):
        super().__init__()
        self.capacity, self.used, self.peak = capacity, 0, 0

    def take(self, nbytes):
        if nbytes > 0 and self.used + nbytes > self.capacity:
            raise torch.OutOfMemoryError("out of memory")
        self.used += nbytes
        self.peak = max(self.peak, self.used)

    def hold(self, tensor, nbytes):
        """For as long as the tensor's storage lives."""
        self.synchronize()  # Queued copies hold views of freed buffers.
        self.take(nbytes)
        weakref.finalize(tensor.untyped_storage(), self.take, -nbytes)
        return tensor

    def borrow(self, nbytes):
        self.synchronize()
        self.take(nbytes)
        self.take(-nbytes)

    def free_bytes(self):
        return self.capacity - self.allocated_bytes()

    def allocated_bytes(self):
        self.synchronize()
        return self.used

    def take_peaks(self):
        self.synchronize()
        peak, self.peak = self.peak, self.used
        return peak, 2 * peak


@dataclass
class Work:
    """A request, by what each of its parts takes. A tuple has a value for each step."""

    size: int = 1
    encoder: int = 0
    activations: int | tuple = 0
    vae: int = 0
    frame: int = 1
    inputs: int = 0
    hidden: tuple = ()
    warm_up: bool = False
    # What another process takes for good, in the second step.
    stolen: int = 0
    # SGLang has its prompt and inputs in its cache, so no encoder runs.
    cached: bool = False


class Server:
    """Several models run one after the other, unless `turns` is "step" or "block"."""

    def __init__(
        self, capacity, models=1, turns=None, blocks=BLOCKS, packed=False, layers=0, **settings
    ):
        """`layers` are those of an encoder."""
        self.card, self.turns = Card(capacity), turns
        self.streamer = streamer = Streamer(self.card, Settings(**settings), yielding=False)
        for stream in (streamer.copy_stream, streamer.encoders.fetcher.copy_stream):
            stream.allocate = lambda n, allocate=stream.allocate: self.card.hold(allocate(n), n)
        self.encoder = add_model(streamer.encoders, [BLOCK_BYTES] * layers)[0] if layers else None
        # The second of two that take turns is the smaller, as an audio tower is.
        counts = [blocks - blocks // 4 * bool(turns and n) for n in range(models)]
        self.models = [
            add_packed_model(streamer, 16 * BLOCK_BYTES, count)
            if packed
            else add_model(streamer, [BLOCK_BYTES] * count)[0]
            for count in counts
        ]
        streamer.prepare()

    @property
    def stats(self):
        return report(self.streamer)

    def request(self, *args, execute=lambda stages: stages(), idles=True, **fields):
        """What each step sent. `execute` wraps the stages."""
        work, streamer = Work(*args, **fields), self.streamer
        size = RequestSize(work.size, work.frame, work.inputs)
        streamer.begin_request(size, is_warm_up=work.warm_up)
        try:
            sent = execute(lambda: self._stages(work))
        except Exception as error:
            streamer.fail_request(out_of_memory=isinstance(error, torch.OutOfMemoryError))
            raise
        streamer.end_request()
        if idles:
            streamer.preload()
        return sent

    def _stages(self, work):
        streamer, sent = self.streamer, []
        needs = work.activations if isinstance(work.activations, tuple) else [work.activations] * 3
        steps = list(zip(work.hidden or [work.size] * len(needs), needs, strict=True))
        if self.encoder and not work.cached:
            before = streamer.encoders.fetcher.used_bytes
            run(streamer.encoders, self.encoder, range(len(self.encoder.blocks)))
            self.encoder_bytes = streamer.encoders.fetcher.used_bytes - before
            streamer.end_stage()
        self.card.borrow(0 if work.cached else work.encoder)
        try:
            for models in [self.models] if self.turns else [[model] for model in self.models]:
                for index, (hidden, activations) in enumerate(steps):
                    streamer.begin_step()
                    if index == 1:
                        self.card.capacity -= min(work.stolen, self.card.free_bytes())
                        work.stolen = 0
                    share = 4 if streamer.request.is_sliced else 1
                    self._step(models, hidden, activations // share)
                    streamer.end_step()
                    sent.append(self.stats.wire_bytes_per_step)
        finally:
            for model in self.models:
                streamer.release(model)
        self.card.borrow(work.vae)
        return sent

    def _step(self, models, hidden, activations):
        passes = [[(model, block) for block in range(len(model.blocks))] for model in models]
        passes = zip_longest(*passes) if self.turns == "block" else passes
        calls = [call for some in passes for call in some if call]
        for index, (model, block) in enumerate(calls):
            if self.turns != "block" and block == 0:  # As SGLang does when it switches DiTs.
                for other in set(self.models) - {model}:
                    self.streamer.release(other)
            run(self.streamer, model, [block], hidden)
            if index == len(calls) // 2:
                self.card.borrow(activations)
