"""Encoders stream beside the DiTs, and keep residents in the room that those leave."""

import random

import pytest
import torch
from support import toy
from support.card import BLOCK_BYTES, MODEL_BYTES, Server, toy_margins  # noqa: F401
from support.streamers import add_model, run

from sglang_chunkflow.planning import budget
from sglang_chunkflow.runtime.encoders import EncoderStreamer
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.units import KIB

LAYERS = 16
ENCODER_BYTES = LAYERS * BLOCK_BYTES


def fetched_once_settled(server, **work):
    """The encoder's bytes, and those of the DiT's last step."""
    for _ in range(3):
        sent = server.request(**work)
    assert not server.streamer.request.at_minimum
    return server.encoder_bytes, sent[-1]


@pytest.mark.parametrize("seed", range(8))
def test_layers_read_their_own_bytes_whatever_is_resident(make_device, seed):
    rng, device = random.Random(seed), make_device(seed)
    encoders, models, read, expected = EncoderStreamer(device, lambda: None), [], [], []
    for _ in range(2):
        layers = [toy.packable_parameters(rng) for _ in range(rng.randint(2, 6))]
        truth = [[toy.raw(p).clone() for p in layer.values()] for layer in layers]
        blocks = [toy.host(layer, device, pack=True) for layer in layers]
        models.append((encoders.add(blocks, 0), layers, truth))
    with toy.queued_compute(device):
        for _ in range(30):
            room = rng.randint(0, int(1.2 * encoders.wire_bytes))
            if change := rng.choice([encoders.preload, encoders.reserve, encoders.shrink, None]):
                change(room)
                assert encoders.resident_bytes <= room
            model, layers, truth = rng.choice(models)
            for index in range(rng.randint(1, len(layers))):
                encoders.enter(model, index)
                toy.read_late(device, layers[index].values(), read)
                expected.append(truth[index])
                encoders.leave(model, index)
        toy.synchronize(device)
    for found, wanted in zip(read, expected, strict=True):
        assert all(torch.equal(a.cpu(), b) for a, b in zip(found, wanted, strict=True))


def test_with_memory_to_spare_nothing_is_fetched_again():
    server = Server(2 * MODEL_BYTES, layers=LAYERS)
    assert fetched_once_settled(server) == (0, 0)
    sent = server.streamer.encoders.fetcher.copy_stream.sent_bytes
    server.request()
    assert server.streamer.encoders.fetcher.copy_stream.sent_bytes == sent


def test_a_server_that_never_idles_keeps_what_it_has_room_for():
    def fetched(capacity):
        return fetched_once_settled(Server(capacity, layers=LAYERS), idles=False)

    assert fetched(2 * MODEL_BYTES) == (0, 0)
    encoder, dit = fetched(MODEL_BYTES + 40 * KIB)
    assert dit == 0 and 0.5 * ENCODER_BYTES < encoder < 0.8 * ENCODER_BYTES


def test_the_dit_has_the_memory_first():
    encoder, dit = fetched_once_settled(Server(MODEL_BYTES + 40 * KIB, layers=LAYERS))
    assert dit == 0 and 0.5 * ENCODER_BYTES < encoder < 0.8 * ENCODER_BYTES


@pytest.mark.parametrize("stage", ["activations", "vae"])
def test_it_waits_in_the_room_that_later_stages_need(stage):
    server = Server(MODEL_BYTES + ENCODER_BYTES + 16 * KIB, layers=LAYERS)
    assert fetched_once_settled(server, **{stage: 48 * KIB}) == (0, 0)


@pytest.mark.parametrize("layers", [0, LAYERS])
@pytest.mark.parametrize("inputs", [0, 1])
@pytest.mark.parametrize("size", [1, 3])
def test_a_size_that_was_only_seen_with_a_cached_prompt_leaves_room_for_a_new_one(
    layers, inputs, size
):
    server, work = Server(MODEL_BYTES + 24 * KIB, layers=layers), {"encoder": 40 * KIB}
    server.request(size=2, inputs=inputs, **work)
    for cached in (True, True, False):
        server.request(size=size, inputs=inputs, cached=cached, **work)
        assert server.streamer.memory.holds_residents


def test_a_large_input_takes_no_room_from_a_size_whose_encoders_have_been_measured():
    server, small = Server(2 * MODEL_BYTES, layers=LAYERS), {"inputs": 1, "encoder": KIB}
    server.request(size=8, inputs=1, encoder=MODEL_BYTES)
    assert fetched_once_settled(server, **small) == (0, 0)
    server.request(cached=True, **small)
    assert server.streamer.encoders.resident_bytes == ENCODER_BYTES


@pytest.mark.parametrize("error", [ValueError, torch.OutOfMemoryError])
def test_a_prompt_cached_by_a_request_that_failed_leaves_room_for_a_new_one(error):
    def fail(stages):
        stages()
        raise error

    server = Server(MODEL_BYTES + 24 * KIB, layers=LAYERS)
    with pytest.raises(error):
        server.request(encoder=40 * KIB, execute=fail)
    for cached in (True, True, False):
        server.request(encoder=40 * KIB, cached=cached)
        assert server.streamer.memory.holds_residents


@pytest.mark.parametrize("settings", [{"resident": 0.5}, {"memory": MODEL_BYTES}])
def test_whoever_limits_the_dit_gets_no_resident_encoder(settings):
    server = Server(4 * MODEL_BYTES, layers=LAYERS, **settings)
    assert fetched_once_settled(server)[0] == ENCODER_BYTES


def test_a_long_request_keeps_none():
    assert budget.keeps_encoders(Settings(), fetch_ms=120, denoise_ms=600)
    assert not budget.keeps_encoders(Settings(), fetch_ms=120, denoise_ms=60_000)


def test_freeing_the_device_frees_its_residents():
    server = Server(2 * MODEL_BYTES, layers=LAYERS)
    fetched_once_settled(server)
    server.streamer.free_device()
    assert server.card.allocated_bytes() == 0


def test_its_residents_give_way_to_its_buffers():
    server = Server(MODEL_BYTES)
    encoders = server.streamer.encoders
    model, _ = add_model(encoders, [BLOCK_BYTES] * LAYERS)
    encoders.preload(ENCODER_BYTES // 2)
    server.card.capacity = server.card.allocated_bytes()
    run(encoders, model, range(LAYERS))
    assert encoders.resident_bytes == 0 and encoders.fetcher.used_bytes == ENCODER_BYTES
