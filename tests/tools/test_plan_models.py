"""What `chunkflow plan` makes of presets, folders, FP8 and a card of one's own."""

import json
import shutil
from dataclasses import replace
from importlib import import_module

import diffusers
import pytest
import torch

from sglang_chunkflow.simulator.hardware import find_card
from sglang_chunkflow.simulator.scenario import Scenario, Split
from sglang_chunkflow.simulator.work import block_call
from sglang_chunkflow.tools.models import vaes
from sglang_chunkflow.tools.models.catalog import MODELS
from sglang_chunkflow.tools.models.pipelines import build_pipeline
from sglang_chunkflow.tools.models.write import write_model
from sglang_chunkflow.tools.plan import shapes
from sglang_chunkflow.tools.plan.models import PRESETS, load_model, preset
from sglang_chunkflow.tools.plan.other_dit import other_dit
from sglang_chunkflow.units import GIB

FLUX_VAE = {"_class_name": "AutoencoderKL", "block_out_channels": [32] * 4, "latent_channels": 16}
FLUX_VAE |= {"down_block_types": ["DownEncoderBlock2D"] * 4}
FLUX_VAE |= {"up_block_types": ["UpDecoderBlock2D"] * 4}
SD3 = {"_class_name": "SD3Transformer2DModel", "num_layers": 4, "patch_size": 2}


def write_configs(folder, **configs):
    for name, config in configs.items():
        (folder / name).mkdir(parents=True)
        (folder / name / "config.json").write_text(json.dumps(config))
    return folder


def test_every_preset_goes_by_its_id_and_runs_on_a_4090(plan):
    for name, entry in PRESETS.items():
        assert load_model(entry.hub_id) == load_model(name.upper()) == preset(name)
    for name in ("wan-i2v-a14b", "qwen-image-edit", "z-image-turbo", "flux2-dev", "ltx-2"):
        answer = plan(f"{name} --gpu 4090")
        assert answer["verdict"]["runs"] and answer["flags"][1] == PRESETS[name].hub_id


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("wan-1.3b", "wan.WanT2V_1_3B_SamplingParams"),
        ("wan-5b", "wan.Wan2_2_TI2V_5B_SamplingParam"),
        ("wan-a14b", "wan.Wan2_2_T2V_A14B_SamplingParam"),
        ("wan-i2v-a14b", "wan.Wan2_2_I2V_A14B_SamplingParam"),
        ("wan-i2v-14b", "wan.WanI2V_14B_480P_SamplingParam"),
        ("flux2-dev", "flux.Flux2SamplingParams"),
        ("qwen-image", "qwenimage.QwenImageSamplingParams"),
        ("z-image", "zimage.ZImageSamplingParams"),
        ("z-image-turbo", "zimage.ZImageTurboSamplingParams"),
        ("ltx-2", "ltx_2.LTX2SamplingParams"),
    ],
)
def test_default_requests_are_sglangs(name, place):
    module, _, class_name = place.partition(".")
    theirs = getattr(import_module(f"sglang.multimodal_gen.configs.sample.{module}"), class_name)()
    width = theirs.width or theirs._default_width or 1280
    height = theirs.height or theirs._default_height or 720
    job, is_guided = PRESETS[name].job, theirs.negative_prompt is not None
    assert (job.width, job.height, job.frames) == (width, height, theirs.num_frames)
    assert job.steps == theirs.num_inference_steps
    assert job.branches == 1 + (is_guided and theirs.guidance_scale > 1)


@pytest.mark.parametrize(
    ("name", "config", "make"),
    [
        ("wan-14b", "WanT2V720PConfig", vaes.wan21),
        ("wan-i2v-14b", "WanI2V480PConfig", vaes.wan21),
        ("wan-a14b", "Wan2_2_T2V_A14B_Config", vaes.wan21),
        ("wan-i2v-a14b", "Wan2_2_I2V_A14B_Config", vaes.wan21),
        ("wan-5b", "Wan2_2_TI2V_5B_Config", vaes.wan22),
    ],
)
def test_a_vaes_cache_is_that_of_its_network_in_sglangs_precision(name, config, make):
    theirs = getattr(import_module("sglang.multimodal_gen.configs.pipeline_configs.wan"), config)
    value_bytes = {"bf16": 2, "fp32": 4}[theirs.vae_decode_precision]
    with torch.device("meta"):
        vae, entries = make(small=False), [None] * 64
        latent = torch.empty(1, vae.config.z_dim, 1, 4, 4)
        for is_first in (True, False):
            vae.decoder(latent, feat_cache=entries, feat_idx=[0], first_chunk=is_first)
    pixels = (4 * vae.config.scale_factor_spatial) ** 2
    frames = [value_bytes * e[0, :, 0].numel() / pixels for e in entries if e is not None]
    cache = preset(name).parts.vae.cache
    assert list(cache.frame_bytes) == sorted(frames, reverse=True)[:2]
    assert cache.nbytes == pytest.approx(2 * sum(frames), rel=0.01)


@pytest.mark.parametrize(
    ("name", "config"),
    [("hunyuan-video", "hunyuan.HunyuanConfig"), ("flux-dev", "flux.FluxPipelineConfig")],
)
def test_encoders_pack_by_sglangs_precision(name, config, tiny_model):
    module, _, class_name = config.partition(".")
    configs = import_module(f"sglang.multimodal_gen.configs.pipeline_configs.{module}")
    precisions = getattr(configs, class_name)().text_encoder_precisions
    for model in (preset(name), load_model(str(tiny_model(name.partition("-")[0])))):
        for encoder, precision in zip(model.parts.encoders, precisions, strict=True):
            (layer,) = encoder.blocks(packed=True)[0]
            assert round(layer.wire / layer.raw, 1) == {"bf16": 0.7, "fp16": 0.9}[precision]


@pytest.mark.parametrize("name", ["wan-i2v-14b", "flux-dev", "qwen-image-edit-20b"])
def test_a_folder_of_configs_is_sized_like_its_preset(name, tmp_path):
    pipeline = build_pipeline(MODELS[name], MODELS[name].blocks, small_encoders=False)
    configs = {
        part: {**network.config.to_dict(), "architectures": [type(network).__name__]}
        if "encoder" in part
        else {**network.config, "_class_name": type(network).__name__}
        for part, network in pipeline.networks.items()
    }
    write_configs(tmp_path, **configs)
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": pipeline.class_name}))
    found, known = load_model(str(tmp_path)), load_model(name)
    # Only a folder's name tells Wan's model for 480p from that for 720p.
    dit = replace(known.dit, max_frame_pixels=1280 * 720)
    assert (found.dit, found.default_job) == (dit, known.default_job)
    assert ["--model-id" in text for text in found.warnings] == [True] * dit.takes_images
    for size in ("weight_bytes", "gpu_bytes", "host_bytes"):
        assert getattr(found.parts, size) == pytest.approx(getattr(known.parts, size), rel=0.001)


def test_files_that_are_there_are_measured_without_building_anything(tiny_model, monkeypatch):
    folder = tiny_model("flux")
    monkeypatch.setattr(shapes, "find_spec", lambda _: None)
    model = load_model(str(folder))
    assert model.file_bytes == sum(f.stat().st_size for f in folder.glob("*/*.safetensors"))
    encoders = sum(f.stat().st_size for f in folder.glob("text_encoder*/*.safetensors"))
    assert model.parts.weight_bytes - model.parts.vae.weight_bytes == pytest.approx(
        encoders, rel=0.05
    )
    assert not model.warnings


def test_wans_files_count_as_fp32_unless_they_are_seen_to_be_smaller(tiny_model, tmp_path):
    assert not load_model(str(tiny_model("wan"))).dit.has_fp32_files
    write_model("wan", tmp_path, fp32=True)
    assert load_model(str(tmp_path)).dit.has_fp32_files
    for file in tmp_path.glob("transformer/*.safetensors"):
        file.unlink()
    assert load_model(str(tmp_path)).dit.has_fp32_files


def test_encoders_that_cannot_be_sized_are_named(tiny_model, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_model("wan"), tmp_path / "wan")
    (file,) = folder.glob("text_encoder/*.safetensors")
    file.write_bytes(b"version https://git-lfs")
    model = load_model(str(folder))
    assert "is damaged" in model.warnings[0] and model.parts == preset("wan-14b").parts
    file.unlink()
    monkeypatch.setattr(shapes, "find_spec", lambda _: None)
    assert "or diffusers and transformers" in load_model(str(folder)).warnings[0]


@pytest.mark.parametrize("name", ["wan-14b", "flux-dev", "qwen-image", "flux2-dev", "ltx-2"])
def test_the_rough_model_is_near_a_familys_own(name):
    entry, known = PRESETS[name], preset(name)
    config = {key: min(n, 2) if "layers" in key else n for key, n in entry.config.items()}
    with torch.device("meta"):
        network = getattr(diffusers, entry.class_name)(**config)
    found = {name: tuple(weight.shape) for name, weight in network.named_parameters()}
    rough = other_dit(network.config, found, {"scale_factor_spatial": 8}, [entry.class_name])
    assert (rough.width, rough.heads, rough.is_video) == (
        known.dit.width,
        known.dit.heads,
        known.dit.is_video,
    )
    scenario = Scenario(known.dit, known.default_job, find_card("l40s"), Split())
    for ours, theirs in zip(rough.blocks, known.dit.blocks, strict=True):
        seconds = [block_call(scenario, b, cached=False).compute_s for b in (ours, theirs)]
        assert seconds[0] == pytest.approx(seconds[1], rel=0.1 if name == "ltx-2" else 0.02)


def test_another_pipeline_is_sized_on_the_meta_device(plan, tmp_path):
    write_configs(tmp_path, transformer=SD3, vae=FLUX_VAE)
    answer = plan(f"{tmp_path} --gpu 3060")
    with torch.device("meta"):
        network = diffusers.SD3Transformer2DModel(num_layers=4)
    assert answer["model"]["weight_bytes"] == 2 * network.num_parameters()
    assert (answer["model"]["blocks"], answer["request"]["tokens"]) == (4, 4096)
    assert answer["verdict"]["runs"] and "rough guesses" in " ".join(answer["warnings"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"_class_name": "Unheard3DModel"}, "download its safetensors files"),
        ({"_class_name": "DiffusionPipeline"}, "no network called"),
        ({"num_layers": 10**9}, "num_layers must be at most 256"),
        ({"attention_head_dim": "wide"}, "cannot be built from it"),
        ({"_class_name": "UNet2DModel"}, "not a stack of transformer blocks"),
    ],
)
def test_other_pipelines_that_cannot_be_sized(refusal, tmp_path, change, message):
    write_configs(tmp_path, transformer=SD3 | change, vae=FLUX_VAE)
    assert message in refusal(f"{tmp_path} --gpu 3060")


def test_fp8_halves_the_matrices_that_sglang_quantises(plan, refusal, tmp_path):
    def share(name):
        plain, fp8 = (plan(f"{name} --gpu l40s {flag}") for flag in ("", "--quantization FP8"))
        assert all("--quantization fp8" in way["command"] for way in fp8["verdict"]["ways"])
        return fp8["stock_host_bytes"] / plain["stock_host_bytes"]

    # FLUX's modulation, 27% of its blocks, stays in BF16.
    assert (share("qwen-image"), share("flux")) == pytest.approx((0.5, 0.636), abs=0.002)
    stored = {"_class_name": PRESETS["qwen-image"].class_name, **PRESETS["qwen-image"].config}
    write_configs(tmp_path, transformer=stored | {"quantization_config": {"quant_method": "fp8"}})
    assert load_model(str(tmp_path)).dit == replace(
        preset("qwen-image").dit, quantization="stored fp8"
    )
    assert "in FP8 already" in refusal(f"{tmp_path} --gpu l4 --quantization fp8")


def test_a_model_that_loads_whole_needs_the_ram_for_it(plan):
    streamed, whole = (plan(f"{name} --gpu 4060 --ram 12g") for name in ("flux", "z-image"))
    assert streamed["verdict"]["runs"]
    assert whole["verdict"]["ways"][2]["shortages"][0]["stage"] == "loading"


def test_a_card_of_ones_own_is_like_the_preset_with_its_figures(plan):
    own = plan("flux --tflops 312 --memory-bandwidth 1555GB/s --gpu-memory 40GiB")
    assert own["verdict"] == plan("flux --gpu a100-40gb-pcie")["verdict"]
    assert own["hardware"]["name"] == "custom" and own["hardware"]["memory_bytes"] < 40 * GIB


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("flux --tflops 80", "needs all of"),
        ("flux --gpu custom", "needs all of"),
        ("flux --gpu l4 --tflops 80", "Leave out --hardware"),
        ("flux --tflops 0", "from 1 to"),
        ("flux --gpu l4 --quantization gguf", "only fp8"),
        ("qwen-imgae --gpu l4", "Did you mean qwen-image?"),
        ("Wan2.2 --gpu l4", "Did you mean wan-5b or wan-a14b or wan-i2v-a14b?"),
    ],
)
def test_bad_models_and_cards_are_refused(refusal, line, message):
    assert message in refusal(line)


def test_wan_2_2_is_not_taken_for_the_2_1_of_its_size(printed):
    assert "Wan2.2-T2V-A14B" in printed("wan2.2-14b --gpu l4")
    assert "Wan2.2-I2V-A14B" in printed("Wan2.2-I2V-14B --gpu l4")
