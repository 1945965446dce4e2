"""Each family's diffusers pipeline, built on the meta device: shapes and configs, no weights."""

from dataclasses import dataclass, field
from typing import Any

import diffusers
import torch

from sglang_chunkflow.tools.models import encoders, vaes
from sglang_chunkflow.tools.models.catalog import BuiltInModel

# Tiny models keep the real head size, which SGLang's fused kernels need, and have four
# heads so that Ulysses can split them over two or four ranks.
_HEAD_DIM = 128
_TINY_HEADS = 4
_TINY_TEXT_WIDTH = 64
# Its FFN is 8/3 as wide as the model, and SGLang's CUDA activation needs a multiple of 16.
_Z_IMAGE_HEADS = 6

_WAN_HEADS_AND_FFN = {
    "wan-tiny": (_TINY_HEADS, 1024),
    "wan-5b": (24, 14336),
    "wan-14b": (40, 13824),
}


@dataclass(frozen=True)
class Pipeline:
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
        "flux": _flux,
        "hunyuan": _hunyuan,
        "qwen-image": _qwen_image,
        "z-image": _z_image,
    }[model.family]
    with torch.device("meta"):
        return build(model, model.split(blocks), small_encoders or model.is_tiny)


def _text_widths(model: BuiltInModel) -> tuple[int, int]:
    """The width of a text token, and of CLIP's pooled vector."""
    return (_TINY_TEXT_WIDTH, _TINY_TEXT_WIDTH) if model.is_tiny else (4096, 768)


def _wan(model: BuiltInModel, depths: tuple[int, ...], small: bool) -> Pipeline:
    heads, ffn = _WAN_HEADS_AND_FFN[model.name]
    text, _ = _text_widths(model)
    is_wan22 = model.name == "wan-5b"
    vae: Any = vaes.wan22(small) if is_wan22 else vaes.wan21(small)
    components = {
        "transformer": diffusers.WanTransformer3DModel(
            num_layers=depths[0],
            num_attention_heads=heads,
            attention_head_dim=_HEAD_DIM,
            ffn_dim=ffn,
            text_dim=text,
            in_channels=vae.config.z_dim,
            out_channels=vae.config.z_dim,
        ),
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
    heads, text = (_TINY_HEADS, _TINY_TEXT_WIDTH) if model.is_tiny else (24, 3584)
    components = {
        "transformer": diffusers.QwenImageTransformer2DModel(
            num_layers=depths[0],
            num_attention_heads=heads,
            attention_head_dim=_HEAD_DIM,
            joint_attention_dim=text,
        ),
        "vae": vaes.qwen_image(small),
        "text_encoder": encoders.qwen_vl(text, small),
        "tokenizer": encoders.byte_tokenizer(1024),
        "scheduler": _euler(use_dynamic_shifting=True),
    }
    return Pipeline("QwenImagePipeline", components)


def _z_image(_: BuiltInModel, depths: tuple[int, ...], small: bool) -> Pipeline:
    tokenizer = encoders.byte_tokenizer(512)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    components = {
        "transformer": diffusers.ZImageTransformer2DModel(
            n_layers=depths[0],
            n_refiner_layers=1,
            dim=_Z_IMAGE_HEADS * _HEAD_DIM,
            n_heads=_Z_IMAGE_HEADS,
            n_kv_heads=_Z_IMAGE_HEADS,
            cap_feat_dim=_TINY_TEXT_WIDTH,
        ),
        "vae": vaes.flux(small),
        "text_encoder": encoders.qwen3(_TINY_TEXT_WIDTH),
        "tokenizer": tokenizer,
        "scheduler": _euler(shift=6.0),
    }
    # SGLang has other names for these two, and would take the published model's values.
    components["transformer"].register_to_config(
        num_layers=depths[0], num_attention_heads=_Z_IMAGE_HEADS
    )
    return Pipeline("ZImagePipeline", components)


def _two_streams(model: BuiltInModel, depths: tuple[int, ...]) -> dict[str, Any]:
    return {
        "num_layers": depths[0],
        "num_single_layers": depths[1],
        "num_attention_heads": _TINY_HEADS if model.is_tiny else 24,
        "attention_head_dim": _HEAD_DIM,
        "guidance_embeds": True,
    }


def _euler(**config: Any) -> Any:
    with torch.device("cpu"):
        return diffusers.FlowMatchEulerDiscreteScheduler(**config)
