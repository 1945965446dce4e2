"""The memory that a Wan clip's decoding is expected to take, before its first step."""

from types import SimpleNamespace

import pytest
import torch
from sglang.multimodal_gen.configs.pipeline_configs import wan
from sglang.multimodal_gen.configs.sample.sampling_params import SamplingParams
from sglang.multimodal_gen.runtime.models.vaes.wanvae import AutoencoderKLWan
from sglang.multimodal_gen.runtime.pipelines_core.schedule_batch import Req

from sglang_chunkflow.integration import causal_vae
from sglang_chunkflow.tools.plan.models import preset


@pytest.mark.parametrize(
    ("config", "precisions", "like"),
    [
        (wan.WanT2V720PConfig, {}, "wan-14b"),
        (wan.Wan2_2_T2V_A14B_Config, {}, "wan-a14b"),
        (wan.Wan2_2_T2V_A14B_Config, {"vae": "bf16"}, "wan-14b"),
    ],
)
def test_it_follows_the_precision_of_decoding(config, precisions, like):
    server_args = SimpleNamespace(pipeline_config=config(), component_precisions=precisions)
    with torch.device("meta"):
        vae = AutoencoderKLWan(server_args.pipeline_config.vae_config)
    request = Req(sampling_params=SamplingParams(prompt="a", width=1280, height=720, num_frames=9))
    least, usual = causal_vae.decoding_bytes({"vae": vae}, request, server_args)
    measured = preset(like).parts.vae.cache.working_bytes * 1280 * 720
    assert 0.5 * measured < least < measured
    assert usual == pytest.approx(measured, rel=0.15)
