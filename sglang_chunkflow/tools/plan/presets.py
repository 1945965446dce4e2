"""The published models that can be planned for by name, and each one's default request."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sglang_chunkflow.simulator import configs
from sglang_chunkflow.simulator.architecture import Dit
from sglang_chunkflow.simulator.configs import Config
from sglang_chunkflow.simulator.scenario import Job


@dataclass(frozen=True)
class Preset:
    """A model on the Hugging Face Hub."""

    hub_id: str
    class_name: str
    # What its transformer's config says of its size.
    config: Config
    # SGLang's default request.
    job: Job
    # Fields of `Dit` that no transformer's config tells.
    more: Mapping[str, Any] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()

    @property
    def dit(self) -> Dit:
        return replace(configs.read_config(self.class_name, self.config), **self.more)


def _config(heads: int, layers: int, **more: Any) -> Config:
    return {"num_attention_heads": heads, "attention_head_dim": 128, "num_layers": layers, **more}


def _wan(name: str, config: Config, job: Job, *aliases: str, **more: int) -> Preset:
    return Preset(f"Wan-AI/{name}-Diffusers", configs.WAN, config, job, more, aliases)


def _qwen(name: str, job: Job, *aliases: str, **more: int) -> Preset:
    return Preset(f"Qwen/{name}", configs.QWEN_IMAGE, _config(24, 60), job, more, aliases)


def _z_image(name: str, job: Job) -> Preset:
    config, more = {"dim": 3840, "n_heads": 30, "n_layers": 30}, {"is_guided": job.branches > 1}
    return Preset(f"Tongyi-MAI/{name}", configs.Z_IMAGE, config, job, more)


_WAN_14B = _config(40, 40, ffn_dim=13824)
_WAN_I2V = {**_WAN_14B, "in_channels": 36, "out_channels": 16}
_WAN_CLIP = {**_WAN_I2V, "image_dim": 1280, "added_kv_proj_dim": 5120}
_480P, _720P, _A14B = (
    Job(832, 480, 81, 1, 2),
    Job(1280, 720, 81, 1, 2),
    Job(1280, 720, 81, 1, 2, 40),
)
_SQUARE, _WIDE = Job(1024, 1024), Job(1280, 720, branches=2)
_EDIT, _EDIT_PLUS = Job(1024, 1024, branches=2), Job(1024, 1024, branches=2, steps=40)
# The image to edit has a megapixel. The text encoder sees all of it, or in later models 384x384.
EDITS = {
    "QwenImageEditPipeline": {"input_tokens": 4096, "text_tokens": 1400},
    "QwenImageEditPlusPipeline": {"input_tokens": 4096, "text_tokens": 256},
}

PRESETS = {
    "wan-5b": _wan(
        "Wan2.2-TI2V-5B",
        _config(24, 30, ffn_dim=14336, in_channels=48),
        Job(1280, 704, 121, 1, 2),
        "wan2.2-5b",
    ),
    "wan-14b": _wan("Wan2.1-T2V-14B", _WAN_14B, _720P, "wan2.1-14b"),
    "wan-a14b": _wan(
        "Wan2.2-T2V-A14B", _WAN_14B, _A14B, "wan2.2-a14b", "wan2.2-14b", transformers=2
    ),
    "wan-i2v-a14b": _wan("Wan2.2-I2V-A14B", _WAN_I2V, _A14B, "wan2.2-i2v-14b", transformers=2),
    "wan-i2v-14b": _wan("Wan2.1-I2V-14B-480P", _WAN_CLIP, _480P, max_frame_pixels=832 * 480),
    "wan-i2v-14b-720p": _wan("Wan2.1-I2V-14B-720P", _WAN_CLIP, _720P),
    "wan-1.3b": _wan("Wan2.1-T2V-1.3B", _config(12, 30, ffn_dim=8960), _480P, "wan2.1-1.3b"),
    "flux-dev": Preset(
        "black-forest-labs/FLUX.1-dev",
        configs.FLUX,
        _config(24, 19, num_single_layers=38, guidance_embeds=True),
        _SQUARE,
        aliases=("flux", "flux.1"),
    ),
    "flux2-dev": Preset(
        "black-forest-labs/FLUX.2-dev",
        configs.FLUX2,
        _config(48, 8, num_single_layers=48),
        _SQUARE,
        aliases=("flux.2",),
    ),
    "hunyuan-video": Preset(
        "hunyuanvideo-community/HunyuanVideo",
        configs.HUNYUAN,
        _config(24, 20, num_single_layers=40, guidance_embeds=True),
        Job(1280, 720, 125),
        aliases=("hunyuan",),
    ),
    "qwen-image": _qwen("Qwen-Image", _WIDE, "qwen-image-20b"),
    "qwen-image-2512": _qwen("Qwen-Image-2512", _WIDE),
    "qwen-image-edit": _qwen(
        "Qwen-Image-Edit", _EDIT, "qwen-image-edit-20b", **EDITS["QwenImageEditPipeline"]
    ),
    **{
        f"qwen-image-edit-{month}": _qwen(
            f"Qwen-Image-Edit-{month}", _EDIT_PLUS, **EDITS["QwenImageEditPlusPipeline"]
        )
        for month in (2509, 2511)
    },
    "z-image": _z_image("Z-Image", _WIDE),
    "z-image-turbo": _z_image("Z-Image-Turbo", Job(1024, 1024, steps=9)),
    "ltx-2": Preset(
        "Lightricks/LTX-2", configs.LTX2, _config(32, 48), Job(768, 512, 121, 1, 2, 40)
    ),
}


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower().rstrip("/ ").rpartition("/")[2]).removesuffix(
        "diffusers"
    )


def find_preset(text: str) -> str | None:
    """By its name or its id, whatever the owner, letter case and punctuation."""
    for name, preset in PRESETS.items():
        if _plain(text) in map(_plain, (name, preset.hub_id, *preset.aliases)):
            return name
    return None


def near_presets(text: str) -> list[str]:
    """Those whose id starts so, as Wan2.2's three do, or else the one that is spelt most alike."""
    start = _plain(text)
    family = [
        name for name, one in PRESETS.items() if start and _plain(one.hub_id).startswith(start)
    ]
    return family or difflib.get_close_matches(text.lower().rpartition("/")[2], PRESETS, 1, 0.8)
