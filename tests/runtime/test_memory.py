"""When residents come and go, on a made-up card that runs out of memory as a real one does."""

import random
from unittest.mock import Mock

import pytest
import torch
from support import toy
from support.card import BLOCK_BYTES, MODEL_BYTES, Card, Server, toy_margins  # noqa: F401
from support.streamers import add_model, run

from sglang_chunkflow.device.peaks import Peaks
from sglang_chunkflow.fetch.residents import SLABS
from sglang_chunkflow.runtime.request import InputSize, RequestSize
from sglang_chunkflow.units import KIB


@pytest.mark.parametrize("resident", [None, 1])
def test_with_memory_to_spare_the_second_request_fetches_nothing(resident):
    server = Server(4 * MODEL_BYTES, resident=resident)
    needs = {"encoder": 20 * KIB, "activations": 10 * KIB, "vae": 30 * KIB}
    assert server.request(**needs)[-1] == 0
    assert server.request(**needs) == [0, 0, 0]
    assert server.stats.idle_bytes == server.card.allocated_bytes() == MODEL_BYTES


@pytest.mark.parametrize("sleeps", [False, True])
def test_residents_come_back_after_the_reply_unless_the_server_is_put_to_sleep(sleeps):
    server = Server(4 * MODEL_BYTES)
    server.request(vae=64 * KIB, idles=False)
    assert server.card.allocated_bytes() == 0
    if sleeps:
        server.streamer.free_device()
    server.streamer.idle()
    assert (server.card.allocated_bytes() == 0) == sleeps


def test_a_preload_that_fails_leaves_the_residents_to_the_next_request(monkeypatch, caplog):
    server = Server(4 * MODEL_BYTES)
    server.request(vae=64 * KIB, idles=False)
    with monkeypatch.context() as patch:
        patch.setattr(server.streamer.copy_stream, "send", Mock(side_effect=OSError("no memory")))
        server.streamer.idle()
    assert "leaves its residents to the next request" in caplog.text
    assert server.request(vae=64 * KIB) == [MODEL_BYTES, 0, 0]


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


def test_residents_from_disk_come_back_into_the_vaes_room_before_an_encoders(monkeypatch):
    server = Server(MODEL_BYTES + 24 * KIB, layers=16)
    monkeypatch.setattr(type(server.models[0].group), "is_on_disk", True)
    for _ in range(3):
        sent = server.request(vae=64 * KIB)
    assert sent == [0, 0, 0] and not server.streamer.request.at_minimum
    assert server.stats.idle_bytes == MODEL_BYTES


@pytest.mark.parametrize("kib", [60, 100, 130])
def test_as_many_of_them_come_back_as_the_first_stage_has_room_for(kib, monkeypatch):
    server = Server(kib * KIB, layers=16)
    monkeypatch.setattr(type(server.models[0].group), "is_on_disk", True)
    for _ in range(4):
        server.request(encoder=20 * KIB, activations=12 * KIB, vae=50 * KIB)
    streamer = server.streamer
    room = streamer.planner.idle_room(streamer.request, streamer.request.first_stage)
    assert room - BLOCK_BYTES < server.stats.idle_bytes <= room < streamer.plan.resident_bytes
    assert not streamer.request.at_minimum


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


def test_an_input_image_gets_room_that_a_prompt_did_not_need():
    server = Server(MODEL_BYTES + 32 * KIB)
    for _ in range(2):
        server.request(encoder=KIB)
    assert server.stats.idle_bytes == MODEL_BYTES
    server.request(inputs=1, encoder=MODEL_BYTES)


def test_a_timestep_for_each_token_makes_a_size_of_its_own_and_a_longer_prompt_does_not():
    def size(prompt, *timesteps):
        return InputSize.of(map(torch.empty, [(1, 900, 8), (1, prompt, 8), timesteps]))

    plain, longer, from_image = size(20, 1, 6, 8), size(77, 1, 6, 8), size(20, 1, 900, 6, 8)
    assert plain.key == longer.key != from_image.key
    assert from_image.outgrows(plain) and not longer.outgrows(plain)


def test_the_plan_follows_inputs_that_grow_between_steps():
    server = Server(MODEL_BYTES + 16 * KIB)
    server.request(activations=4 * KIB)
    growing = {"hidden": (1, 1, 4, 4, 4), "activations": (4 * KIB,) * 2 + (80 * KIB,) * 3}
    for _ in range(3):
        _, small, _, _, large = server.request(**growing)
        assert small == 0 < large < MODEL_BYTES
    assert server.stats.idle_bytes == MODEL_BYTES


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


def test_running_out_of_memory_frees_everything_and_forgets_no_other_size():
    server = Server(MODEL_BYTES + 32 * KIB)
    for size in (1, 1, 2):
        server.request(size)
    with pytest.raises(torch.OutOfMemoryError):
        server.request(2, activations=MODEL_BYTES)
    assert server.card.allocated_bytes() == 0
    server.request(2, activations=MODEL_BYTES)
    assert server.request(1)[1] == 0


def test_any_other_failure_leaves_no_more_than_an_idle_server_holds():
    server = Server(MODEL_BYTES + 16 * KIB)
    for _ in range(2):
        server.request(vae=64 * KIB)
    streamer, idle = server.streamer, server.card.allocated_bytes()
    streamer.begin_request(RequestSize(1))
    run(streamer, server.models[0], range(3))
    assert server.card.allocated_bytes() > idle
    streamer.fail_request(out_of_memory=False)
    assert 0 < server.card.allocated_bytes() <= idle


def test_a_warm_up_keeps_nothing_and_leaves_the_peak_counter_alone():
    server = Server(4 * MODEL_BYTES)
    server.request(encoder=3 * MODEL_BYTES, warm_up=True)
    assert (server.stats.resident_bytes, server.card.peak) == (0, 3 * MODEL_BYTES)


@pytest.mark.parametrize("turns", [None, "step", "block"])
def test_two_models_share_the_cap(turns):
    server = Server(4 * MODEL_BYTES, models=2, turns=turns, memory=40 * KIB)
    server.card.take_peaks = lambda: (0, 0)
    for _ in range(2):
        server.request()
    assert 36 * KIB <= server.card.peak <= 40 * KIB


@pytest.mark.parametrize("resident", [None, 1])
def test_with_memory_for_both_experts_neither_is_fetched_again(resident):
    server = Server(3 * MODEL_BYTES, models=2, resident=resident)
    needs = {"encoder": 20 * KIB, "activations": 10 * KIB, "vae": 30 * KIB}
    server.request(**needs)
    sent = server.streamer.copy_stream.sent_bytes
    for _ in range(2):
        server.request(**needs)
    assert server.streamer.copy_stream.sent_bytes == sent
    assert server.stats.weight_bytes == server.card.allocated_bytes() == 2 * MODEL_BYTES


def test_with_memory_for_one_expert_each_has_it_all_in_its_turn():
    server = Server(MODEL_BYTES + 16 * KIB, models=2)
    for _ in range(3):
        sent = server.request(activations=KIB)
    assert sent[:3] == [0] * 3 and sent[3] > 0 and sent[4:] == [0] * 2


@pytest.mark.parametrize("is_alike", [True, False])
def test_a_second_expert_is_fetched_once_if_it_has_the_shapes_of_the_first(is_alike):
    server = Server(MODEL_BYTES + 16 * KIB, models=1 + is_alike)
    if not is_alike:
        server.models.append(add_model(server.streamer, [BLOCK_BYTES // 2] * 64)[0])
    sent = server.request(activations=KIB)
    assert sent[1] > 0 and (sent[4] == 0) == is_alike


@pytest.mark.parametrize("turns", ["step", "block"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("resident", [0, 0.5, None])
def test_models_that_take_turns_are_fetched_once_a_pass_under_one_plan(turns, packed, resident):
    server = Server(100 * MODEL_BYTES, 2, turns, blocks=8, packed=packed, resident=resident)
    server.request()
    misses, sent = server.stats.on_demand_loads, server.request(activations=(0,) * 10)
    streamed = server.stats.host_bytes * (0 if resident is None else 1 - resident)
    # The first step also fills the ring.
    assert sum(sent[1:]) / 9 <= 1.05 * streamed
    assert (len(server.streamer.request.runs), server.stats.on_demand_loads) == (1, misses)


def test_a_share_that_fits_each_model_but_not_both_gives_way_to_the_cap(caplog):
    cap = MODEL_BYTES * 5 // 8
    server = Server(4 * MODEL_BYTES, 2, "block", resident=0.5, memory=cap)
    server.card.take_peaks = lambda: (0, 0)
    server.request()
    assert cap // 2 < server.card.peak <= cap and "as its DiTs run together" in caplog.text


def test_the_gap_between_two_runs_is_not_taken_for_the_vaes_need():
    server = Server(MODEL_BYTES + 32 * KIB, models=2)
    server.request(vae=MODEL_BYTES)
    server.models.pop()  # Few steps may all fall to the first transformer.
    server.request(vae=MODEL_BYTES)
    assert server.stats.resident_bytes > 32 * KIB


def test_closing_frees_the_buffers_even_inside_a_block():
    server = Server(MODEL_BYTES, resident=0)
    server.streamer.enter(server.models[0], 0)
    server.streamer.release(server.models[0])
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
