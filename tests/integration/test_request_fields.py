"""Which servers run requests together, and which requests."""

import logging
from types import SimpleNamespace

import pytest
from sglang.multimodal_gen.configs.sample.sampling_params import SamplingParams
from sglang.multimodal_gen.runtime.disaggregation.roles import RoleType
from sglang.multimodal_gen.runtime.pipelines_core.schedule_batch import Req

from sglang_chunkflow.integration import concurrency
from sglang_chunkflow.integration.request_fields import head_of, settings_of
from sglang_chunkflow.settings import Settings


def settings(**fields):
    return settings_of(Req(sampling_params=SamplingParams(**{"prompt": "a", **fields})))


def test_size_steps_guidance_seed_and_image_may_differ():
    size = {"width": 64, "height": 32, "num_frames": 5, "num_inference_steps": 2}
    unlike = settings(prompt="b", seed=3, guidance_scale=4.0, image_path="b.png", **size)
    assert unlike == settings() is not None


@pytest.mark.parametrize("fields", [{"quality": "high"}, {"attention_backend_override": "fa"}])
def test_what_alters_the_model_must_be_equal(fields):
    assert settings() != settings(**fields) == settings(seed=9, **fields)


@pytest.mark.parametrize("name", ["enable_teacache", "enable_cache_dit", "profile"])
def test_what_keeps_state_runs_alone(name):
    assert settings(**{name: True}) is None


def queued(side=None, **fields):
    return Req(sampling_params=SamplingParams(prompt="a", width=side, height=side, **fields))


def test_a_request_without_a_size_counts_as_a_usual_one():
    assert head_of([queued()], 1).pixels == pytest.approx(
        head_of([queued(1024)], 1).pixels, rel=0.1
    )


def test_the_head_of_the_queue_counts_with_those_that_it_may_be_merged_with():
    small, large = queued(64, num_inference_steps=3), queued(128)
    one = head_of([small], 4).pixels
    assert head_of([small] * 3, 1) == (one, 3, False)
    assert head_of([small] * 3, 4) == (3 * one, 3, True)
    assert head_of([small, large, object(), small, small], 2) == (2 * one, 3, False)


def test_so_do_control_calls_and_groups_of_outputs():
    assert settings_of(object()) is None and settings_of([Req(prompt="a")] * 2) is None


@pytest.mark.parametrize(
    ("pipeline", "exchange", "flags", "cause"),
    [
        ("ZImagePipeline", None, {}, "ZImagePipeline has not been checked"),
        ("FluxPipeline", "v-first", {}, "--chunkflow-exchange"),
        ("FluxPipeline", None, {"enable_torch_compile": True}, "--enable-torch-compile"),
        ("FluxPipeline", None, {"request_time_limit": ["60"]}, "--request-time-limit"),
    ],
)
def test_a_server_that_cannot_says_why(caplog, pipeline, exchange, flags, cause):
    args = SimpleNamespace(disagg_role=RoleType.MONOLITHIC, **flags)
    worker = SimpleNamespace(server_args=args, settings=Settings(concurrency=2))
    worker.activation = SimpleNamespace(exchange=exchange)
    scheduler = SimpleNamespace(worker=SimpleNamespace(pipeline=type(pipeline, (), {})()))
    with caplog.at_level(logging.WARNING):
        assert concurrency.start(worker, worker, scheduler) is None
    assert "runs requests in turn" in caplog.text and cause in caplog.text
