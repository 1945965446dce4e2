"""Streamed weights touched from outside their blocks. `test_every_dit.py` has the real cases."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.dits.building import find
from support.releases import only_on
from support.workers import WIDTH, Block, each_setting
from torch import nn

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.runtime.outside_use import lend_weights
from sglang_chunkflow.store.binding import is_placeholder

STAGES = "runtime.pipelines_core.stages.model_specific_stages."


def placeholders(model):
    return [name for name, parameter in model.named_parameters() if is_placeholder(parameter)]


@each_setting
def test_moving_a_model_leaves_its_streamed_weights_alone(worker, settings):
    rank = worker(**settings)
    model, reference = rank.pair()
    rank.assert_serves(model, reference)
    before = placeholders(model)
    model.to("cpu").to(rank.device, torch.bfloat16)
    model._apply(lambda tensor: tensor.to(copy=True))  # What a move between devices does.
    assert placeholders(model) == before != []
    rank.assert_serves(model, reference)


def test_converting_streamed_weights_is_refused_unless_offload_is_off(worker):
    rank = worker(resident=0.0)
    model, reference = rank.pair()
    with pytest.raises(ChunkFlowError, match=r"cannot convert it to torch\.float32"):
        model.float()
    rank.assert_serves(model, reference)
    model.disable_offload()
    assert model.float().a[0].up.weight.equal(reference.a[0].up.weight.float())


@each_setting
def test_lent_weights_are_right_and_are_given_back(worker, settings):
    rank = worker(**settings)
    model, reference = rank.pair()
    block, x = model.b[1], torch.ones(WIDTH, dtype=torch.bfloat16, device=rank.device)
    block.early = lambda x: block.up(block.k(x))
    lend_weights(block, "early", ("k", "up"), rank.streamer.device)
    for _ in range(2):  # Before any weight is resident, and after.
        before = placeholders(model)
        with torch.inference_mode():
            assert block.early(x).equal(reference.b[1].up(reference.b[1].k(x)))
            with pytest.raises(RuntimeError):
                block.early(x[1:])
        assert placeholders(model) == before
        rank.assert_serves(model, reference)


def test_a_model_whose_stage_never_calls_its_blocks_is_refused(worker):
    from sglang.multimodal_gen.runtime.pipelines_core.stages.model_specific_stages.sana_wm import (
        refiner,
    )

    inner = nn.ModuleDict({"transformer_blocks": nn.ModuleList([nn.Linear(WIDTH, WIDTH)])})
    with pytest.raises(ChunkFlowError, match="transformer_2=component-offload"):
        worker().offload(refiner.OfficialDiffusersLTX2RefinerModule(inner), "transformer_2")
    assert placeholders(inner) == []


@only_on("1.0.1")
@pytest.mark.parametrize(
    "name", ["mini:ViduS3DenseBackbone", "pro:ViduS3MoEBackbone", "refiner:ViduS3DenseRefiner"]
)
def test_a_model_whose_weights_are_buffers_is_refused(worker, name):
    model = object.__new__(find(f"runtime.models.dits.vidu_s3.{name}"))  # It needs a checkpoint.
    nn.Module.__init__(model)
    model.vidu_blocks = nn.ModuleList([Block()])
    with pytest.raises(ChunkFlowError, match=r"Vidu S3 .* Leave out --chunkflow"):
        worker().offload(model)


@only_on("1.0.1")
def test_a_weight_that_is_cached_by_address_never_streams(worker):
    rank = worker(resident=0.0)
    model = rank.dit()
    router = find("runtime.models.dits.magi2_moe:Magi2MultiHeadRouter")
    model.a[0].router = router(num_heads=2, num_experts=4, head_dim=8, top_k=2, route_scale=1.0)
    released = placeholders(rank.offload(model))
    assert "a.0.up.weight" in released and "a.0.router.gate" not in released


@only_on("1.0.1")
def test_moss_image_pairs_its_branches_as_without_offload(worker, monkeypatch):
    stage = object.__new__(find(f"{STAGES}moss_image:MOSSImageDenoisingStage"))
    stage._cache_dit_enabled = False
    latents = SimpleNamespace(is_cuda=True, dtype=torch.bfloat16, shape=[1])
    batch = mock.Mock(enable_teacache=False, enable_spectrum=False)
    batch.sampling_params.lora = None
    args = find("runtime.server_args:ServerArgs")  # The class has the defaults.
    monkeypatch.setattr(args, "disable_autocast", True)
    for model in worker().pair():
        model._sequence_parallel = False
        with torch.inference_mode():
            assert stage._supports_paired_cfg_execution(model, latents, batch, args)
    assert stage._batched_cfg_fits(2**60)


@only_on("1.0.1")
def test_ltx_shares_its_first_blocks_between_passes_as_without_offload(worker):
    module, rank = find(f"{STAGES}ltx_2.denoising"), worker()
    stage = object.__new__(module.LTX2DenoisingStage)
    stage._cache_dit_enabled = False
    passes = [
        module.LTX2GuidancePassSpec("cond", None, None, None),
        module.LTX2GuidancePassSpec("perturbed", None, None, None, (2,)),
    ]
    model = rank.model({"transformer_blocks": nn.ModuleList(Block() for _ in range(3))})
    step = SimpleNamespace(current_model=model)
    assert stage._ltx2_stg_shared_prefix_block(step, passes, False) == 2
    rank.offload(model)
    assert stage._ltx2_stg_shared_prefix_block(step, passes, False) == 2
