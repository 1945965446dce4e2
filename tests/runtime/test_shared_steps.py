"""Steps that several requests take together: their bytes, their memory, and who may join."""

import random
from functools import partial

import pytest
import torch
from support.card import BLOCK_BYTES, MODEL_BYTES, Card, Server, toy_margins  # noqa: F401
from support.clocked import Clocked, clocked
from support.streamers import report, run

from sglang_chunkflow.device import probes
from sglang_chunkflow.device.cpu import CpuDevice
from sglang_chunkflow.planning.admission import (
    AUTO_REQUESTS,
    CROWDED_REQUESTS,
    Admission,
    LinkTimes,
    Waiting,
)
from sglang_chunkflow.planning.forecast import StepTimes
from sglang_chunkflow.runtime.lockstep import Lockstep
from sglang_chunkflow.runtime.request import RequestSize
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.units import KIB


def begin(streamer, pixels=1):
    streamer.begin_request(RequestSize(pixels))
    streamer.request.had_company = True
    streamer.begin_step()
    return streamer.request


def step(streamer, passes):
    """`passes` has each request's. They are left at the start of their next step."""
    requests, streamer.request = list(passes), next(iter(passes))
    lockstep = Lockstep(streamer.device)
    with streamer.shared_step(requests, lockstep) if requests[1:] else streamer.guided(1, None):
        outputs = lockstep.run(list(passes.values()))
    for streamer.request in requests:
        streamer.end_step()
        streamer.begin_step()
    return outputs


def end(streamer, request, model, decode=lambda: None):
    streamer.request = request
    request.timer.drop_step()
    streamer.release(model)
    decode()
    return streamer.end_request()


@pytest.mark.parametrize("seed", range(6))
def test_each_gets_its_own_bytes_as_others_come_and_go(worker, seed):
    rank, rng = worker(seed, resident=seed % 3 / 3, pack=seed < 3), random.Random(seed)
    (model, reference), streamer, inputs = rank.pair(), rank.streamer, {}
    for _ in range(12):
        while not inputs or rng.random() < 0.4:
            x = torch.randn(1, rng.randint(1, 9), model.head.in_features)
            inputs[begin(streamer)] = x.to(rank.device, torch.bfloat16)
        outputs = step(streamer, {request: partial(model, x) for request, x in inputs.items()})
        for output, (request, x) in zip(outputs, list(inputs.items()), strict=True):
            assert torch.equal(output, reference(x))
            if rng.random() < 0.3:
                end(streamer, request, streamer.models[0])
                del inputs[request]


@pytest.mark.parametrize("seed", range(10))
def test_residents_make_room_for_each_ones_encoder_and_vae(seed):
    server, rng = Server(MODEL_BYTES + 16 * KIB), random.Random(seed)
    streamer, card, (model,) = server.streamer, server.card, server.models
    sizes, resident_steps = {}, 0
    for _ in range(30):
        while not sizes or (len(sizes) < 4 and rng.random() < 0.4):
            size = rng.choice([1, 2, 4])
            sizes[begin(streamer, size)] = size
            card.borrow(size * 20 * KIB)
        blocks = range(len(model.blocks))
        step(streamer, {r: partial(run, streamer, model, blocks, n) for r, n in sizes.items()})
        resident_steps += len(sizes) > 1 and streamer.plan.resident_bytes > MODEL_BYTES / 2
        for request in [request for request in sizes if rng.random() < 0.3]:
            end(streamer, request, model, partial(card.borrow, sizes.pop(request) * 30 * KIB))
    assert resident_steps > 5


def test_requests_that_might_not_fit_are_stopped_before_their_first_block():
    server = Server(MODEL_BYTES)
    streamer, (model,) = server.streamer, server.models
    one_pass = partial(run, streamer, model, range(len(model.blocks)), 3500)
    first, second = begin(streamer), begin(streamer)
    with pytest.raises(torch.OutOfMemoryError, match="could run out"):
        step(streamer, {first: one_pass, second: one_pass})
    assert streamer.fetcher.used_bytes == 0 and streamer.request is first
    step(streamer, {first: one_pass})
    assert end(streamer, first, model).concurrency == 1


def spend(streamer, model, block_ms):
    for block in range(len(model.blocks)):
        streamer.enter(model, block)
        streamer.device.spend(block_ms)
        streamer.leave(model, block)


def test_a_shared_step_costs_one_fetch_and_each_request_its_share(monkeypatch):
    streamer, model = clocked(monkeypatch, resident=0)
    figures = []
    for count in (1, 3):
        passes = {begin(streamer): partial(spend, streamer, model, 0.5) for _ in range(count)}
        for _ in range(20):
            step(streamer, passes)
        figures.append([end(streamer, request, model) for request in passes])
    (alone,), together = figures
    for each in together:
        assert (each.steps, each.concurrency) == (20, pytest.approx(3))
        assert each.step_ms == pytest.approx(alone.step_ms)
        assert each.wire_bytes == pytest.approx(alone.wire_bytes / 3, rel=0.01)
        assert each.compute_ms == pytest.approx(3 * alone.compute_ms, rel=0.01)
    assert report(streamer).last_request is together[-1]


@pytest.mark.parametrize(("block_ms", "most"), [(0.1, AUTO_REQUESTS), (0.7, 4), (2.6, 1), (9, 1)])
def test_auto_admits_while_the_link_is_the_limit(monkeypatch, block_ms, most):
    """A block's fetch takes about 3 ms."""
    streamer, model = clocked(monkeypatch, resident=0, concurrency=None)
    passes = {begin(streamer, 10): partial(spend, streamer, model, block_ms)}
    assert not streamer.admits([10], Waiting(10))
    for _ in range(6):
        step(streamer, passes)
        assert not streamer.admits([10] * len(passes), Waiting(1000))
        while streamer.admits([10] * len(passes), Waiting(10)):
            passes[begin(streamer, 10)] = partial(spend, streamer, model, block_ms)
    assert len(passes) == most


class LoadedServer:
    """Four clients, and room for most of the DiT. It crosses in 8 ms, and the encoder in 4."""

    def __init__(self, monkeypatch, capacity=MODEL_BYTES * 7 // 8, **settings):
        class ClockedCard(Clocked, Card):
            def __init__(self, capacity):
                with monkeypatch.context() as patch:
                    patch.setattr(Card, "__init__", CpuDevice.__init__)
                    Clocked.__init__(self, monkeypatch)
                self.capacity, self.used, self.peak = capacity, 0, 0

        monkeypatch.setattr("support.card.Card", ClockedCard)
        monkeypatch.setattr(probes, "rough_link_bytes_per_s", lambda _: 16e3 * KIB)
        self.server = Server(capacity, layers=16, **settings)

    def serve(self, steps, times=1, encodes=True):
        """How many ran together the last time, the time for each, and the encoder's bytes."""
        server, streamer = self.server, self.server.streamer
        (model,), encoders = server.models, streamer.encoders
        for _ in range(times):
            passes, began, fetched = {}, server.card.timestamp(), encoders.fetcher.used_bytes
            for queued in (4, 3, 2, 1):
                if passes and not streamer.admits([1] * len(passes), Waiting(1, steps, queued < 2)):
                    break
                streamer.begin_request(RequestSize(1))
                run(encoders, server.encoder, range(16 * encodes))
                streamer.end_stage()
                streamer.begin_step()
                passes[streamer.request] = partial(spend, streamer, model, 1 / 16)
            for _ in range(steps):
                step(streamer, passes)
            for request in passes:
                end(streamer, request, model)
        each_ms = (server.card.timestamp() - began) / len(passes)
        return len(passes), each_ms, encoders.fetcher.used_bytes - fetched


def test_shared_steps_give_their_room_to_the_encoder(monkeypatch):
    with monkeypatch.context() as patch:
        _, in_turn_ms, in_turn_bytes = LoadedServer(patch, concurrency=1).serve(4, 12)
    together, shared_ms, shared_bytes = LoadedServer(monkeypatch).serve(4, 12)
    assert together == 4 and shared_bytes < in_turn_bytes / 3
    assert shared_ms < 8.5 and in_turn_ms > 11  # Compute takes 8.


def test_a_shared_step_counts_once_against_the_encoders_fetch(monkeypatch):
    together, _, fetched = LoadedServer(monkeypatch, MODEL_BYTES // 2).serve(30, 5)
    assert together == 4 and fetched < 3 * 16 * BLOCK_BYTES


def test_long_requests_are_not_delayed_for_the_encoders_sake(monkeypatch):
    server = LoadedServer(monkeypatch)
    assert server.serve(30, 4)[0] == 1
    assert server.serve(2)[0] == 4
    assert [server.serve(30)[0] for _ in range(3)] == [1, 1, 1]


def test_nor_are_those_whose_prompts_are_cached(monkeypatch):
    assert LoadedServer(monkeypatch).serve(4, 6, encodes=False)[0] == 1


def test_the_last_in_the_queue_may_be_one_too_many_but_never_the_second():
    admission = Admission(Settings())
    admission.learn(StepTimes(30, wait_ms=20), pixels=10, link=LinkTimes(30))
    assert admission.admits([10] * 2, Waiting(10)) and not admission.admits([10] * 3, Waiting(10))
    assert admission.admits([10] * 3, Waiting(10, is_last=True))
    assert not admission.admits([10] * 4, Waiting(10, is_last=True))
    assert not admission.admits([30], Waiting(10, is_last=True))
    assert not admission.admits([10] * 3, Waiting(30, is_last=True))


def test_a_number_admits_whatever_the_link_but_not_what_has_just_failed_to_fit():
    admission = Admission(Settings(concurrency=3))
    assert admission.admits([5, 5], Waiting(9)) and not admission.admits([1, 1, 1], Waiting(1))
    admission.note_no_room(12)
    for _ in range(CROWDED_REQUESTS):
        assert admission.admits([5], Waiting(6)) and not admission.admits([5, 5], Waiting(2))
        admission.end_request()
    assert admission.admits([5, 5], Waiting(9))
