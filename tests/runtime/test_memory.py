"""When residents come and go, on a made-up card that runs out of memory as a real one does."""

import random
import weakref
from types import SimpleNamespace

import pytest
import torch
from support import toy
from support.streamers import add_model, report, run

from sglang_chunkflow.device.cpu import CpuDevice
from sglang_chunkflow.device.peaks import Peaks
from sglang_chunkflow.fetch.residents import SLABS
from sglang_chunkflow.integration import lifecycle
from sglang_chunkflow.planning import budget
from sglang_chunkflow.runtime.streamer import Streamer
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.units import KIB

BLOCKS, BLOCK_BYTES = 32, 4 * KIB
MODEL_BYTES = BLOCKS * BLOCK_BYTES


class Card(CpuDevice):
    def __init__(self, capacity):
        super().__init__()
        self.capacity, self.used, self.peak = capacity, 0, 0

    def take(self, nbytes):
        if nbytes > 0 and self.used + nbytes > self.capacity:
            raise torch.OutOfMemoryError("out of memory")
        self.used += nbytes
        self.peak = max(self.peak, self.used)

    def borrow(self, nbytes):
        self.synchronize()  # Queued copies hold views of freed buffers.
        self.take(nbytes)
        self.take(-nbytes)

    def free_bytes(self):
        self.synchronize()
        return self.capacity - self.used

    def allocated_bytes(self):
        self.synchronize()
        return self.used

    def take_peaks(self):
        self.synchronize()
        peak, self.peak = self.peak, self.used
        return peak, 2 * peak


class Server:
    def __init__(self, capacity, models=1, **settings):
        self.card = card = Card(capacity)
        self.streamer = Streamer(card, Settings(**settings), yielding=False)
        allocate = self.streamer._link.allocate

        def counted(nbytes):
            card.synchronize()
            card.take(nbytes)
            buffer = allocate(nbytes)
            weakref.finalize(buffer.untyped_storage(), card.take, -nbytes)
            return buffer

        self.streamer._link.allocate = counted
        self.models = [add_model(self.streamer, [BLOCK_BYTES] * BLOCKS)[0] for _ in range(models)]
        self.streamer.prepare()

    def request(self, size=1, encoder=0, activations=0, vae=0, warm_up=False, frame=1):
        """What each step sent."""
        streamer, sent = self.streamer, []
        streamer.begin_request(size, frame, is_warm_up=warm_up)
        try:
            self.card.borrow(encoder)
            for model in self.models:
                for step in range(3):
                    streamer.begin_step()
                    if step == 0:
                        streamer.open(model, size)
                    run(model, range(BLOCKS // 2))
                    self.card.borrow(activations)
                    run(model, range(BLOCKS // 2, BLOCKS))
                    streamer.end_step()
                    sent.append(report(streamer).wire_bytes_per_step)
                streamer.close(model)
            self.card.borrow(vae)
        except torch.OutOfMemoryError:
            streamer.fail_request(out_of_memory=True)
            raise
        streamer.end_request()
        return sent

    @property
    def stats(self):
        return report(self.streamer)


@pytest.fixture(autouse=True)
def toy_margins(monkeypatch):
    monkeypatch.setattr(budget, "SPARE_BYTES", KIB)
    monkeypatch.setattr(budget, "ACTIVATION_FLOOR_BYTES", 2 * KIB)


@pytest.mark.parametrize("resident", [None, 1])
def test_with_memory_to_spare_the_second_request_fetches_nothing(resident):
    server = Server(4 * MODEL_BYTES, resident=resident)
    needs = {"encoder": 20 * KIB, "activations": 10 * KIB, "vae": 30 * KIB}
    assert server.request(**needs)[-1] == 0
    assert server.request(**needs) == [0, 0, 0]
    assert server.stats.idle_bytes == server.card.allocated_bytes() == MODEL_BYTES


@pytest.mark.parametrize("part", ["encoder", "activations", "vae"])
def test_first_request_fits_wherever_nothing_resident_would(part):
    buffers = 2 * BLOCK_BYTES if part == "activations" else 0
    server = Server(MODEL_BYTES)
    for _ in range(3):
        server.request(**{part: MODEL_BYTES - buffers})
        assert (server.stats.resident_bytes == 0) == (part == "activations")


def test_only_what_the_vae_needs_is_given_up_for_it():
    server = Server(MODEL_BYTES + 16 * KIB)
    for _ in range(2):
        server.request(vae=64 * KIB)
    kept = server.stats.idle_bytes
    assert kept == pytest.approx(63 * KIB, abs=MODEL_BYTES // SLABS)
    assert server.request(vae=64 * KIB) == [MODEL_BYTES - kept, 0, 0]


@pytest.mark.parametrize("seed", range(10))
def test_no_order_of_sizes_runs_out_where_nothing_resident_would_fit(seed):
    rng, kept = random.Random(seed), []
    server = Server(MODEL_BYTES + 32 * KIB)
    # Each part takes up to the whole card at the largest size, and grows up to quadratically.
    powers = {part: rng.uniform(0, 2) for part in ("encoder", "activations", "vae")}
    for size in rng.choices([1, 2, 3, 5, 8, 16], k=12):
        most = server.card.capacity - 2 * BLOCK_BYTES
        server.request(size, **{part: int(most * (size / 16) ** n) for part, n in powers.items()})
        kept.append(server.stats.resident_bytes)
    assert max(kept) > 0


@pytest.mark.parametrize("part", ["encoder", "vae"])
@pytest.mark.parametrize("size", [50, 100])
def test_fewer_and_larger_frames_get_the_room_that_a_frame_needs(part, size):
    server = Server(MODEL_BYTES + 32 * KIB)
    for _ in range(2):
        server.request(100, frame=4, **{part: 16 * KIB})
    assert server.stats.idle_bytes == MODEL_BYTES
    server.request(size, frame=20, **{part: 80 * KIB})


def test_sglangs_requests_are_sized_by_the_clip_and_by_a_frame():
    clip = SimpleNamespace(
        prompt=["a", "b"], width=8, height=4, num_frames=5, num_outputs_per_prompt=3
    )
    from_image = SimpleNamespace(**{**vars(clip), "prompt": "a", "width": None, "height": None})
    assert lifecycle._pixels([clip, from_image]) == (192 * 5 + 3 * 5, 192 + 3)


def test_a_small_request_after_a_large_one_fills_the_card_from_its_second_step():
    server = Server(MODEL_BYTES + 32 * KIB)
    server.request(100, activations=60 * KIB)
    first, _, last = server.request(1, activations=KIB)
    assert first > 0 == last


def test_moving_between_plans_copies_only_the_difference():
    server, kept = Server(MODEL_BYTES + 16 * KIB), {}
    needs = {2: 64 * KIB, 1: 32 * KIB}
    for size in (2, 2, 1, 1):
        server.request(size, activations=needs[size])
        kept[size] = server.stats.resident_bytes
    assert kept[1] - kept[2] >= 32 * KIB
    ahead = 2 * BLOCK_BYTES + MODEL_BYTES // SLABS
    for size, growth in ((2, 0), (1, kept[1] - kept[2])):
        first, _, steady = server.request(size, activations=needs[size])
        assert growth <= first - steady <= growth + ahead


def test_memory_that_another_process_takes_is_left_to_it():
    server = Server(2 * MODEL_BYTES)
    server.request(activations=16 * KIB)
    server.card.capacity = MODEL_BYTES + 4 * KIB
    server.request(activations=16 * KIB)
    assert 0.6 * MODEL_BYTES < server.stats.resident_bytes < MODEL_BYTES - 16 * KIB


def test_memory_that_vanishes_during_allocation_costs_only_the_residents(caplog):
    server = Server(MODEL_BYTES // 2)
    server.card.free_bytes = lambda: 2 * MODEL_BYTES
    for _ in range(2):
        server.request()
        assert server.stats.resident_bytes == 0
    assert "less device memory than was free" in caplog.text


def test_a_request_that_outgrows_its_size_fails_only_once():
    server = Server(MODEL_BYTES + 32 * KIB)
    server.request()
    with pytest.raises(torch.OutOfMemoryError):
        server.request(activations=MODEL_BYTES)
    assert server.card.allocated_bytes() == 0
    server.request(activations=MODEL_BYTES)


def test_a_warm_up_keeps_nothing_and_leaves_the_peak_counter_alone():
    server = Server(4 * MODEL_BYTES)
    server.request(encoder=3 * MODEL_BYTES, warm_up=True)
    assert (server.stats.resident_bytes, server.card.peak) == (0, 3 * MODEL_BYTES)


def test_two_models_share_the_cap():
    server = Server(4 * MODEL_BYTES, models=2, memory=40 * KIB)
    server.card.take_peaks = lambda: (0, 0)
    for _ in range(2):
        server.request()
    assert 36 * KIB <= server.card.peak <= 40 * KIB


def test_the_gap_between_two_runs_is_not_taken_for_the_vaes_need():
    server = Server(MODEL_BYTES + 32 * KIB, models=2)
    server.request(vae=MODEL_BYTES)
    server.models.pop()  # Few steps may all fall to the first transformer.
    server.request(vae=MODEL_BYTES)
    assert server.stats.resident_bytes > 32 * KIB


def test_closing_frees_the_buffers_even_inside_a_block():
    server = Server(MODEL_BYTES, resident=0)
    server.streamer.open(server.models[0], 1)
    server.models[0].enter(0)
    server.streamer.close(server.models[0])
    toy.synchronize(server.card)
    assert server.card.used == 0


def test_each_reader_gets_its_own_peak():
    card = Card(100)
    peaks = Peaks(card)
    assert [peaks.take(reader) for reader in "ab"] == [0, 0]
    card.borrow(50)
    assert peaks.take("a") == 50
    card.borrow(20)
    assert (peaks.take("a"), peaks.hidden["b"], peaks.take("b")) == (20, (50, 100), 50)
