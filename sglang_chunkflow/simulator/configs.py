"""Reads a transformer's diffusers config."""

from collections.abc import Mapping
from typing import Any

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.simulator.architecture import Dit

Config = Mapping[str, Any]

WAN, FLUX = "WanTransformer3DModel", "FluxTransformer2DModel"
HUNYUAN = "HunyuanVideoTransformer3DModel"

MAX_DEPTH, _MAX_HEADS, _MAX_WIDTH = 256, 1024, 1 << 18
_TIME_FEATURES = 256
_CLIP_TOKENS = 257
# Only Wan 2.2's VAE has this many channels, and it compresses 16x where the others do 8x.
_WAN22_CHANNELS = 48


def read_config(class_name: object, config: Config) -> Dit:
    readers = {WAN: _wan, FLUX: _flux, HUNYUAN: _hunyuan}
    if not isinstance(class_name, str) or class_name not in readers:
        raise ChunkFlowError(
            f"its class is {class_name!r}, and there is a cost model only for diffusers' "
            f"{', '.join(readers)}; time other models with `chunkflow ab`"
        )
    if config.get("quantization_config"):
        raise ChunkFlowError("it is quantised, and the cost model is for BF16; use `chunkflow ab`")
    return readers[class_name](config)


def _checked(key: str, value: object, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value <= most:
        raise ChunkFlowError(f"{key} must be a number from 1 to {most}, not {value!r}")
    if value != int(value):
        raise ChunkFlowError(f"{key} must be a whole number, not {value!r}")
    return int(value)


def _number(config: Config, key: str, default: int | None = None, most: int = _MAX_WIDTH) -> int:
    """Keys that set the size of the blocks have no default, as a guess would decide the answer."""
    value = default if config.get(key) is None else config[key]
    if value is None:
        raise ChunkFlowError(f"it has no {key}; use the model's own config.json")
    return _checked(key, value, most)


def _heads(config: Config) -> tuple[int, int]:
    keys = ("num_attention_heads", "attention_head_dim")
    return _number(config, keys[0], most=_MAX_HEADS), _number(config, keys[1], most=_MAX_HEADS)


def _depths(config: Config, *keys: str) -> tuple[int, ...]:
    return tuple(_number(config, key, most=MAX_DEPTH) for key in keys)


def _linear(inputs: int, outputs: int) -> int:
    return (inputs + 1) * outputs


def _embedder(inputs: int, d: int) -> int:
    return _linear(inputs, d) + _linear(d, d)


def _wan(config: Config) -> Dit:
    heads, head_width = _heads(config)
    d, patch = heads * head_width, config.get("patch_size", [1, 2, 2])
    if not isinstance(patch, list | tuple) or list(patch) != [1, 2, 2]:
        raise ChunkFlowError(f"patch_size must be [1, 2, 2], as in every Wan model, not {patch!r}")
    inputs = _number(config, "in_channels", 16)
    outputs = _number(config, "out_channels", inputs)
    outer = _linear(4 * inputs, d) + _linear(d, 4 * outputs) + _linear(d, 6 * d) + 2 * d
    outer += _embedder(_TIME_FEATURES, d) + _embedder(_number(config, "text_dim", 4096), d)
    if config.get("image_dim"):
        image = _number(config, "image_dim")
        outer += _linear(image, image) + _linear(image, d) + 2 * (image + d)
    return Dit(
        "wan",
        heads,
        head_width,
        ffn=_number(config, "ffn_dim"),
        depths=_depths(config, "num_layers"),
        text_tokens=512,
        side=32 if outputs == _WAN22_CHANNELS else 16,
        outer_values=outer,
        image_tokens=_CLIP_TOKENS if config.get("added_kv_proj_dim") else 0,
    )


def _conditioning(config: Config, d: int) -> int:
    """The timestep, the pooled text and any distilled guidance, and the last modulation."""
    times = 2 if config.get("guidance_embeds") else 1
    pooled = _embedder(_number(config, "pooled_projection_dim", 768), d)
    return times * _embedder(_TIME_FEATURES, d) + pooled + _linear(d, 2 * d)


def _flux(config: Config) -> Dit:
    heads, head_width = _heads(config)
    d, inputs = heads * head_width, _number(config, "in_channels", 64)
    outer = _linear(inputs, d) + _linear(d, _number(config, "out_channels", inputs))
    outer += _conditioning(config, d) + _linear(_number(config, "joint_attention_dim", 4096), d)
    depths = _depths(config, "num_layers", "num_single_layers")
    return Dit("flux", heads, head_width, 4 * d, depths, 512, 16, outer)


def _hunyuan(config: Config) -> Dit:
    heads, head_width = _heads(config)
    d, text = heads * head_width, _number(config, "text_embed_dim", 4096)
    ffn, patch = d * _number(config, "mlp_ratio", 4, most=16), _number(config, "patch_size", 2, 16)
    inputs, outputs = (_number(config, key, 16) for key in ("in_channels", "out_channels"))
    refiner = 4 * _linear(d, d) + _linear(d, ffn) + _linear(ffn, d) + _linear(d, 2 * d) + 4 * d
    outer = _linear(inputs * patch**2, d) + _linear(d, outputs * patch**2)
    outer += _conditioning(config, d) + _embedder(_TIME_FEATURES, d) + _embedder(text, d)
    outer += _linear(text, d) + refiner * _number(config, "num_refiner_layers", 2, MAX_DEPTH)
    depths = _depths(config, "num_layers", "num_single_layers")
    # SGLang keeps 256 tokens of text, less its template's 95.
    return Dit("hunyuan", heads, head_width, ffn, depths, 161, 8 * patch, outer)
