"""A request that fits at residency 0 succeeds under `auto`, on a made-up card."""

import random
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.multimodal_gen.configs.sample.sampling_params import SamplingParams
from sglang.multimodal_gen.runtime.pipelines_core.schedule_batch import Req
from support.card import BLOCK_BYTES, MODEL_BYTES, Server, toy_margins  # noqa: F401

from sglang_chunkflow.integration import recovery, request_fields
from sglang_chunkflow.runtime.activation_memory import SUCCESSES_PER_FAILURE
from sglang_chunkflow.runtime.planner import SLICED_REQUESTS
from sglang_chunkflow.units import KIB

RETRY = "runs this request again"


@pytest.fixture
def serve(monkeypatch):
    """`Server.request` through the real hook. `stage` runs first, in each attempt."""
    monkeypatch.setattr(recovery, "collect_garbage", lambda: None)  # Takes a second.

    def serve(server, batch=None, modules=(), stage=lambda: None, **work):
        worker = SimpleNamespace(
            streamer=server.streamer,
            dispatcher=None,
            device=server.card,
            monitor=None,
            exchange=None,
            replica_size=1,
        )
        monkeypatch.setattr(recovery, "current_worker", lambda: worker)
        manager = SimpleNamespace(pipeline=SimpleNamespace(modules=dict(modules)))
        executor = SimpleNamespace(component_residency_manager=manager)
        batch = batch or Req(sampling_params=SamplingParams(prompt="a"))

        def execute(stages):
            return recovery.execute(lambda *_: stage() or stages(), executor, (), batch, None)

        return server.request(execute=execute, **work)

    return serve


def random_work(rng, capacity):
    size, inputs = rng.choice([1, 2, 4, 8]), rng.choice([0, 0, 1, 2])
    hidden = rng.choice([(4, 4, 4), (4, 4, 4), (1, 2, 4), (1, 4, 1)])

    def need(share):
        # Mostly as sizes would have it, but a fifth of the time anything up to too much.
        return int(capacity * (rng.uniform(0, 1.1) if rng.random() < 0.2 else share))

    return {
        "size": size,
        "inputs": inputs,
        "hidden": tuple(size * n * (1 + inputs) for n in hidden),
        "encoder": need(0.05 + 0.2 * inputs),
        "activations": tuple(need(size * n * (1 + inputs) / 110) for n in hidden),
        "vae": need(size / 10),
    }


@pytest.mark.parametrize("seed", range(12))
def test_no_request_fails_that_fits_at_residency_0(serve, caplog, seed):
    rng, blocks = random.Random(seed), 8
    layout = {"models": 1 + seed % 2, "turns": (None, "step", "block")[seed % 3]}
    whole = int(layout["models"] * blocks * BLOCK_BYTES * rng.uniform(0.6, 2.5))
    ours, plain = (Server(whole, blocks=blocks, resident=r, **layout) for r in (None, 0))
    outcomes, kept = [], []
    for _ in range(25):
        # Another process takes memory between requests and within them, and gives it back.
        before = int(whole * rng.choice([1, 1, 1, rng.uniform(0.5, 1)]))
        stolen = rng.choice([0, 0, 0, rng.randrange(whole // 2)])
        work = random_work(rng, whole)
        ours.card.capacity = max(before, ours.card.allocated_bytes())
        try:
            served = bool(serve(ours, stolen=stolen, **work))
        except torch.OutOfMemoryError:
            served = False
            assert ours.card.allocated_bytes() == 0
        plain.card.capacity = ours.card.capacity
        try:
            fits = bool(plain.request(**work))
        except torch.OutOfMemoryError:
            fits = False
        assert served or not fits
        assert ours.card.allocated_bytes() == ours.stats.idle_bytes
        outcomes.append(fits)
        kept.append(ours.stats.resident_bytes)
    assert any(outcomes) and max(kept) > 0 and RETRY in caplog.text


def test_a_size_that_ran_out_is_not_run_twice_again(serve, caplog):
    """Activations grow, though what the blocks receive does not."""
    server, pyramid = Server(MODEL_BYTES // 2), (4 * KIB, 7 * KIB, 16 * KIB)
    for _ in range(4):
        serve(server, activations=pyramid)
    assert caplog.text.count(RETRY) == 1
    assert server.stats.resident_bytes > MODEL_BYTES // 4


def test_room_grows_for_a_need_that_no_peak_shows(serve, caplog):
    server = Server(MODEL_BYTES)
    borrow = server.card.borrow

    def borrow_with_gaps(nbytes):
        if nbytes and server.card.free_bytes() < 5 * nbytes:
            raise torch.OutOfMemoryError
        borrow(nbytes)

    server.card.borrow = borrow_with_gaps
    for _ in range(8):
        caplog.clear()
        serve(server, activations=8 * KIB)
    assert RETRY not in caplog.text and server.stats.resident_bytes > MODEL_BYTES // 4


@pytest.mark.parametrize(("shortages", "requests"), [(1, 3), (3, 2 * SUCCESSES_PER_FAILURE + 1)])
def test_residents_return_once_another_process_has_left(serve, shortages, requests):
    server = Server(8 * BLOCK_BYTES, blocks=8)

    def resident_after(requests):
        for _ in range(requests):
            serve(server, activations=4 * KIB)
        return server.stats.resident_bytes

    usual = resident_after(3)
    for _ in range(shortages):
        resident_after(1)
        server.card.capacity = BLOCK_BYTES + KIB
        for _ in range(3):
            with pytest.raises(torch.OutOfMemoryError):
                resident_after(1)
        server.card.capacity = 8 * BLOCK_BYTES
    assert resident_after(requests) == usual > 0


@pytest.mark.parametrize(
    "message",
    [
        "cuMemHostRegister failed: CUDA_ERROR_OUT_OF_MEMORY",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
def test_a_library_that_runs_out_behind_another_error_counts_too(serve, message):
    server = Server(2 * MODEL_BYTES)
    serve(server)
    serve(server)

    def stage():
        if server.card.allocated_bytes():
            raise RuntimeError("Error on rank 0") from RuntimeError(message)

    assert serve(server, stage=stage) and server.streamer.request.at_minimum


def test_the_second_attempt_starts_from_the_same_request(serve):
    generator = torch.Generator().manual_seed(3)
    batch, seen = Req(sampling_params=SamplingParams(prompt="a", width=8), generator=generator), []

    def stage():
        noise = torch.rand(1, generator=batch.generator).item()
        seen.append(
            (batch.width, len(batch.prompt_embeds), dict(batch.extra), batch.latents, noise)
        )
        batch.width, batch.latents, batch.extra["done"] = 16, noise, True
        batch.prompt_embeds.append(noise)

    serve(Server(MODEL_BYTES), batch, stage=stage, activations=(0, 0, MODEL_BYTES // 2))
    assert len(seen) == 2 and seen[0] == seen[1]


def test_an_explicit_residency_gives_way_for_one_request(serve, caplog):
    server = Server(MODEL_BYTES, resident=0.75)
    serve(server, activations=MODEL_BYTES // 2)
    assert "Lower --chunkflow-resident" in caplog.text and server.stats.resident_bytes == 0
    serve(server)
    assert server.stats.resident_bytes == 0.75 * MODEL_BYTES


def test_a_request_that_fits_only_in_slices_gets_them_and_so_do_the_next(serve):
    server, attempts = Server(MODEL_BYTES // 2), []
    server.streamer.can_slice = True

    def slices_of(size, activations):
        attempts.clear()
        stage = lambda: attempts.append(server.streamer.request.is_sliced)  # noqa: E731
        serve(server, stage=stage, size=size, activations=activations)
        return attempts

    assert slices_of(8, MODEL_BYTES) == [False, False, True] and server.stats.sliced
    assert slices_of(1, KIB) == [False] and not server.stats.sliced
    assert all(slices_of(8, MODEL_BYTES) == [True] for _ in range(SLICED_REQUESTS))
    assert slices_of(8, KIB) == [False]


@pytest.mark.parametrize(
    ("settings", "can_slice", "expected"),
    [
        ({}, True, [False, False, True]),
        ({}, False, [False, False]),
        ({"slicing": False}, True, [False, False]),
        ({"slicing": True}, True, [True, True]),
    ],
)
def test_attempts_end_when_none_would_have_more_room(serve, settings, can_slice, expected):
    server, attempts = Server(MODEL_BYTES, **settings), []
    server.streamer.can_slice = can_slice
    with pytest.raises(torch.OutOfMemoryError, match="It needs more than 128KiB") as raised:
        stage = lambda: attempts.append(server.streamer.request.is_sliced)  # noqa: E731
        serve(server, stage=stage, activations=8 * MODEL_BYTES)
    assert attempts == expected
    assert ("--chunkflow-slice off" in str(raised.value)) == (settings == {"slicing": False})


@pytest.mark.parametrize(("part", "needed"), [("activations", "164KiB"), ("vae", "160KiB")])
def test_a_request_that_cannot_fit_is_told_what_it_needs(serve, part, needed):
    server = Server(MODEL_BYTES, gpu_memory=MODEL_BYTES)
    serve(server, size=1, frame=1, **{part: 20 * KIB})
    told = f"needs about {needed}, and it has 128KiB. Ask for less, or raise --chunkflow-gpu-memory"
    with pytest.raises(torch.OutOfMemoryError, match=told):
        serve(server, size=8, frame=8, **{part: 160 * KIB})


@pytest.mark.parametrize("part", ["encoder", "vae"])
def test_nothing_is_run_again_where_it_would_have_no_more_room(serve, part):
    attempts = []
    with pytest.raises(torch.OutOfMemoryError):
        stage = partial(attempts.append, 1)
        serve(Server(MODEL_BYTES, resident=0), stage=stage, **{part: 2 * MODEL_BYTES})
    assert attempts == [1]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, ValueError])
def test_a_failure_leaves_nothing_on_the_card_while_its_error_lives(serve, error):
    from sglang.multimodal_gen.runtime.models.vaes.wanvae import AutoencoderKLWan

    server, batch = Server(MODEL_BYTES), Req(sampling_params=SamplingParams(prompt="a"))
    vae = AutoencoderKLWan.__new__(AutoencoderKLWan)
    config = SimpleNamespace(load_decoder=True, load_encoder=False)
    vars(vae).update(config=config, decoder=torch.nn.Module())

    def decode():
        in_frame, batch.latents, cached = (server.card.hold(torch.ones(1), KIB) for _ in range(3))
        vars(vae)["_feat_map"] = [cached]
        raise error(len(in_frame))

    def stage():
        try:
            decode()
        except error as cause:
            raise RuntimeError("in a stage") from cause

    with pytest.raises(RuntimeError) as raised:
        serve(server, batch, {"vae": vae}, stage)
    assert server.card.allocated_bytes() == 0 and isinstance(raised.value.__cause__, error)


def test_a_second_attempt_is_measured_without_the_first_ones_garbage(serve, monkeypatch):
    server, garbage = Server(2 * MODEL_BYTES), []
    monkeypatch.setattr(recovery, "collect_garbage", garbage.clear)
    monkeypatch.setattr(server.card, "avoid_gaps", avoid_gaps := mock.Mock())

    def stage():
        if not server.streamer.request.at_minimum:
            garbage.append(server.card.hold(torch.empty(1), 40 * KIB))

    serve(server, stage=stage, encoder=30 * KIB, activations=2 * MODEL_BYTES - 30 * KIB)
    request = server.streamer.request
    assert request.at_minimum and avoid_gaps.call_count == 1
    assert request.peaks.taken[request.first_stage] == 30 * KIB


def test_requests_are_sized_by_the_clip_by_a_frame_and_by_their_inputs():
    sides = {"width": 8, "height": 4, "num_frames": 5, "num_outputs_per_prompt": 3}
    clip = SimpleNamespace(prompt=["a", "b"], image_path=None, video_path="v", **sides)
    edit = {"prompt": "a", "width": None, "height": None, "image_path": ["x", "y"]}
    from_images = SimpleNamespace(**vars(clip) | edit | {"video_path": None})
    frame = 192 + 3 * 1000**2  # A side that is left open counts as 1,000.
    assert request_fields.size_of([clip, from_images]) == (frame * 5, frame, 3)


def test_a_spoilt_attempt_leaves_no_file_if_the_next_one_fails(serve, monkeypatch, tmp_path):
    server, path = Server(2 * MODEL_BYTES), tmp_path / "clip.mp4"
    execute = recovery.execute

    def attempt(*_):
        request = server.streamer.request
        if request.at_minimum:
            raise ValueError("second attempt")
        request.is_spoilt = True
        path.touch()
        return [SimpleNamespace(output_file_paths=[str(path)])]

    monkeypatch.setattr(recovery, "execute", lambda _, *rest: execute(attempt, *rest))
    with pytest.raises(ValueError, match="second attempt"):
        serve(server)
    assert not path.exists()


@pytest.mark.parametrize(
    ("preview_interval", "is_warmup", "may_spoil"),
    [(0, False, True), (2, False, False), (0, True, False)],
)
def test_no_attempt_may_be_spoilt_that_is_seen_or_is_the_last(
    serve, preview_interval, is_warmup, may_spoil
):
    server, batch = Server(2 * MODEL_BYTES), Req(sampling_params=SamplingParams(prompt="a"))
    batch.sampling_params.preview_interval, batch.is_warmup = preview_interval, is_warmup
    serve(server, batch)
    assert server.streamer.request.may_spoil == may_spoil
