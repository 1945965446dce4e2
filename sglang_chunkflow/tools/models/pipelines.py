"""Each family's diffusers pipeline, built on the meta device: shapes and configs, no weights."""

from dataclasses import dataclass, field
from typing import Any

import diffusers
import torch

from sglang_chunkflow.tools.models import encoders, vaes
from sglang_chunkflow.tools.models.catalog import HEAD_WIDTH, BuiltInModel

_TINY_TEXT_WIDTH = 64


@dataclass(frozen=True)
class Pipeline:
    """A diffusers pipeline's components, with shapes but no weights."""

    class_name: str
    components: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)  # more keys for model_index.json

    @property
    def networks(self) -> dict[str, torch.nn.Module]:
        return {
            name: component
            for name, component in self.components.items()
            if isinstance(component, torch.nn.Module)
        }


def build_pipeline(model: BuiltInModel, blocks: int, small_encoders: bool) -> Pipeline:
    build = {
        "wan": _wan,
        "wan-moe": _wan_moe,
        "wan-i2v": _wan_i2v,
        "flux": _flux,
        "hunyuan": _hunyuan,
        "qwen-image": _qwen_image,
        "qwen-image-edit": _qwen_image_edit,
        "z-image": _z_image,
    }[model.family]
    with torch.device("meta"):
        return build(model, model.split(blocks), small_encoders or model.is_tiny)


def _text_widths(model: BuiltInModel) -> tuple[int, int]:
    """The width of a text token, and of CLIP's pooled vector."""
    return (_TINY_TEXT_WIDTH, _TINY_TEXT_WIDTH) if model.is_tiny else (4096, 768)


def _wan_dit(model: BuiltInModel, depth: int, **options: Any) -> torch.nn.Module:
    return diffusers.WanTransformer3DModel(
        num_layers=depth,
        num_attention_heads=model.heads,
        attention_head_dim=HEAD_WIDTH,
        ffn_dim=model.ffn,
        text_dim=_text_widths(model)[0],
        out_channels=model.latent_channels,
        **{"in_channels": model.latent_channels, **options},
    )


def _wan(model: BuiltInModel, depths: tuple[int, ...], small: bool) -> Pipeline:
    text, _ = _text_widths(model)
    is_wan22 = model.name == "wan-5b"
    vae = vaes.wan22(small) if is_wan22 else vaes.wan21(small)
    components = {
        "transformer": _wan_dit(model, depths[0]),
        "vae": vae,
        "text_encoder": encoders.umt5(text, small),
        "tokenizer": encoders.byte_tokenizer(512),
    }
    with torch.device("cpu"):  # a scheduler computes its tables when it is made
        components["scheduler"] = diffusers.UniPCMultistepScheduler(
            flow_shift=5.0 if is_wan22 else 3.0,
            prediction_type="flow_prediction",
            use_flow_sigmas=True,
        )
    return Pipeline("WanPipeline", components, {"expand_timesteps": True} if is_wan22 else {})


def _wan_moe(model: BuiltInModel, depths: tuple[int, ...], small: bool) -> Pipeline:
    """One expert takes the noisy steps, and the other the rest."""
    second = {"transformer_2": _wan_dit(model, depths[0])}
    components = _wan(model, depths, small).components | second
    return Pipeline("WanPipeline", components, {"boundary_ratio": 0.875})


def _wan_i2v(model: BuiltInModel, depths: tuple[int, ...], small: bool) -> Pipeline:
    width = _TINY_TEXT_WIDTH if model.is_tiny else 1280
    # The noise, a mask and the image's latents.
    channels = model.latent_channels + 4 + model.latent_channels
    options = {"in_channels": channels, "image_dim": width, "added_kv_proj_dim": model.width}
    components = _wan(model, depths, small).components | {
        "transformer": _wan_dit(model, depths[0], **options),
        "image_encoder": encoders.clip_vision(width, small),
        "image_processor": encoders.clip_processor(),
    }
    return Pipeline("WanImageToVideoPipeline", components)


def _flux(model: BuiltInModel, depths: tuple[int, ...], small: bool) -> Pipeline:
    text, pooled = _text_widths(model)
    components = {
        "transformer": diffusers.FluxTransformer2DModel(
            **_two_streams(model, depths),
            joint_attention_dim=text,
            pooled_projection_dim=pooled,
        ),
        "vae": vaes.flux(small),
        "text_encoder": encoders.clip(pooled, small),
        "text_encoder_2": encoders.t5(text, small),
        "tokenizer": encoders.byte_tokenizer(77),
        "tokenizer_2": encoders.byte_tokenizer(512),
        "scheduler": _euler(shift=3.0, use_dynamic_shifting=True),
    }
    return Pipeline("FluxPipeline", components)


def _hunyuan(model: BuiltInModel, depths: tuple[int, ...], small: bool) -> Pipeline:
    text, pooled = _text_widths(model)
    components = {
        "transformer": diffusers.HunyuanVideoTransformer3DModel(
            **_two_streams(model, depths),
            num_refiner_layers=1 if model.is_tiny else 2,
            text_embed_dim=text,
            pooled_projection_dim=pooled,
        ),
        "vae": vaes.hunyuan(small),
        "text_encoder": encoders.llama(text, small),
        "text_encoder_2": encoders.clip(pooled, small),
        # In bytes, the template ahead of the prompt overflows SGLang's 256 tokens by itself.
        "tokenizer": encoders.byte_tokenizer(8192, keep_end=True),
        "tokenizer_2": encoders.byte_tokenizer(77),
        "scheduler": _euler(shift=7.0),
    }
    if model.is_tiny:
        # SGLang cuts the text to this length, then drops 95 tokens. On a CPU, its usual
        # 161 would cost several times more than a small clip's own tokens.
        components["text_encoder"].config.text_len = 95 + 32
    return Pipeline("HunyuanVideoPipeline", components)


def _qwen_image(model: BuiltInModel, depths: tuple[int, ...], small: bool) -> Pipeline:
    text = _TINY_TEXT_WIDTH if model.is_tiny else 3584
    components = {
        "transformer": diffusers.QwenImageTransformer2DModel(
            num_layers=depths[0],
            num_attention_heads=model.heads,
            attention_head_dim=HEAD_WIDTH,
            joint_attention_dim=text,
        ),
        "vae": vaes.qwen_image(small),
        "text_encoder": encoders.qwen_vl(text, small),
        "tokenizer": encoders.byte_tokenizer(1024),
        "scheduler": _euler(use_dynamic_shifting=True),
    }
    return Pipeline("QwenImagePipeline", components)


def _qwen_image_edit(model: BuiltInModel, depths: tuple[int, ...], small: bool) -> Pipeline:
    text = _TINY_TEXT_WIDTH if model.is_tiny else 3584
    processor = encoders.qwen_vl_processor(model.is_tiny)
    components = _qwen_image(model, depths, small).components | {
        "text_encoder": encoders.qwen_vl(text, small, sees_images=True),
        "tokenizer": processor.tokenizer,
        "processor": processor,
    }
    return Pipeline("QwenImageEditPipeline", components)


def _z_image(model: BuiltInModel, depths: tuple[int, ...], small: bool) -> Pipeline:
    text = _TINY_TEXT_WIDTH if model.is_tiny else 2560
    tokenizer = encoders.byte_tokenizer(512)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    components = {
        "transformer": diffusers.ZImageTransformer2DModel(
            n_layers=depths[0],
            n_refiner_layers=1 if model.is_tiny else 2,
            dim=model.width,
            n_heads=model.heads,
            n_kv_heads=model.heads,
            cap_feat_dim=text,
        ),
        "vae": vaes.flux(small),
        "text_encoder": encoders.qwen3(text, small),
        "tokenizer": tokenizer,
        "scheduler": _euler(shift=6.0),
    }
    # SGLang has other names for these two, and would take the published model's values.
    components["transformer"].register_to_config(
        num_layers=depths[0], num_attention_heads=model.heads
    )
    return Pipeline("ZImagePipeline", components)


def _two_streams(model: BuiltInModel, depths: tuple[int, ...]) -> dict[str, Any]:
    return {
        "num_layers": depths[0],
        "num_single_layers": depths[1],
        "num_attention_heads": model.heads,
        "attention_head_dim": HEAD_WIDTH,
        "guidance_embeds": True,
    }


def _euler(**config: Any) -> Any:
    with torch.device("cpu"):
        return diffusers.FlowMatchEulerDiscreteScheduler(**config)
