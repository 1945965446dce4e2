"""The VAEs that `plan` has no GPU's figures for, against their tensors on the meta device."""

import weakref

import diffusers
import pytest
import torch
from sglang.multimodal_gen.configs.models.vaes.ltx_video import LTXVideoVAEConfig
from sglang.multimodal_gen.configs.pipeline_configs import wan
from sglang.multimodal_gen.runtime.models.vaes.ltx_2_vae import AutoencoderKLLTX2Video
from sglang.multimodal_gen.runtime.models.vaes.wanvae import AutoencoderKLWan
from support.scenarios import scenario_of
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sglang_chunkflow.simulator import vae
from sglang_chunkflow.simulator.scenario import Job
from sglang_chunkflow.tools.plan.models import preset

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


class PeakBytes(TorchDispatchMode):
    """The most bytes that the tensors made under it hold at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if torch.is_tensor(tensor) and not function.is_view:
                storage = tensor.untyped_storage()
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage), None)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.fixture(autouse=True)
def fused_attention(monkeypatch):
    """A GPU's kernels never hold the matrix of scores."""
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda q, *_, **__: torch.empty_like(q)
    )


def counted(make, method, shape, dtype=torch.bfloat16):
    with torch.device("meta"):
        network = torch.nn.Module.to(make(), dtype)
    with torch.no_grad(), PeakBytes() as count:
        getattr(network, method)(torch.empty(shape, dtype=dtype, device="meta"))
    return count.peak


def test_counting_gives_the_peak_of_a_vae_that_was_measured():
    config = wan.Wan2_2_T2V_A14B_Config()
    dtype = DTYPES[config.vae_decode_precision]
    peak = counted(lambda: AutoencoderKLWan(config.vae_config), "decode", (1, 16, 3, 32, 32), dtype)
    ours = vae.decoding(scenario_of("wan-a14b", Job(256, 256, 9)))
    assert ours.gpu_bytes == pytest.approx(peak, rel=0.05)


@pytest.mark.parametrize(
    ("name", "make"),
    [("wan-i2v-14b", wan.WanI2V480PConfig), ("wan-i2v-a14b", wan.Wan2_2_I2V_A14B_Config)],
)
def test_wan_encodes_its_image_as_a_clip_in_sglangs_precision(name, make):
    config = make()
    dtype, shape = DTYPES[config.vae_precision], (1, 3, 9, 256, 256)
    peak = counted(lambda: AutoencoderKLWan(config.vae_config), "encode", shape, dtype)
    ours = vae.input_encoding(scenario_of(name, Job(256, 256, 9)))
    assert ours.gpu_bytes == pytest.approx(peak, rel=0.05)


def test_an_edit_encodes_a_megapixel_whatever_it_makes():
    peak = counted(diffusers.AutoencoderKLQwenImage, "encode", (1, 3, 1, 1024, 1024))
    ours = vae.input_encoding(scenario_of("qwen-image-edit", Job(512, 512, batch=2)))
    assert peak < ours.gpu_bytes < 1.3 * peak


def test_flux2_decodes_in_as_much_as_flux1():
    peak = counted(diffusers.AutoencoderKLFlux2, "decode", (1, 32, 128, 128))
    ours = vae.decoding(scenario_of("flux2-dev", Job(1024, 1024)))
    assert peak < ours.gpu_bytes < 1.1 * peak


def test_ltx2_decodes_in_tiles():
    def make():
        network = AutoencoderKLLTX2Video(LTXVideoVAEConfig())
        network.enable_tiling()
        return network

    peak = counted(make, "decode", (1, 128, 16, 16, 24))
    ours = vae.decoding(scenario_of("ltx-2", Job(768, 512, 121)))
    # With room for cuDNN's workspace, as in HunyuanVideo's.
    assert peak < ours.gpu_bytes < 2 * peak


@pytest.mark.parametrize("name", ["wan-14b", "wan-5b", "qwen-image", "flux-dev"])
def test_a_model_without_an_input_spends_nothing_on_one(name):
    empty = vae.input_encoding(scenario_of(name, preset(name).default_job)).within(0, None)
    assert (empty.gpu_bytes, empty.host_bytes, empty.seconds) == (0, 0, 0)
