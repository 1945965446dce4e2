"""The built-in models' names and shapes, for writing and for planning. It loads no torch."""

from dataclasses import dataclass

from sglang_chunkflow.errors import ChunkFlowError

# Deeper than any real model, yet a mistyped count is refused instead of built for hours.
MAX_BLOCKS = 256
# Tiny models keep it too, as SGLang's fused kernels need it.
HEAD_WIDTH = 128


@dataclass(frozen=True)
class BuiltInModel:
    """A real model's shape, or a tiny one's, that can be written with random weights."""

    name: str
    family: str
    model_id: str  # for SGLang's --model-id
    block_lists: tuple[int, ...]  # FLUX and HunyuanVideo: double-stream, then single-stream
    block_bytes: int  # approximate mean, in BF16
    heads: int
    ffn: int | None = None  # Wan's; the other families derive theirs from the width
    latent_channels: int = 16

    @property
    def width(self) -> int:
        return self.heads * HEAD_WIDTH

    @property
    def blocks(self) -> int:
        return sum(self.block_lists)

    @property
    def is_video(self) -> bool:
        return self.family.startswith(("wan", "hunyuan"))

    @property
    def is_tiny(self) -> bool:
        return self.name.endswith("-tiny")

    @property
    def default_folder(self) -> str:
        """SGLang recognises a folder whose name contains a model id."""
        return f"{self.model_id}-tiny-random" if self.is_tiny else f"{self.model_id}-random"

    def split(self, blocks: int) -> tuple[int, ...]:
        """The length of each block list when there are `blocks` in all."""
        lists = len(self.block_lists)
        if not lists <= blocks <= MAX_BLOCKS:
            raise ChunkFlowError(f"{self.name} takes {lists} to {MAX_BLOCKS} blocks, not {blocks}")
        if lists == 1:
            return (blocks,)
        first = min(max(round(blocks * self.block_lists[0] / self.blocks), 1), blocks - 1)
        return first, blocks - first


_A14B, _I2V, _EDIT = "Wan2.2-T2V-A14B-Diffusers", "Wan2.1-I2V-14B-480P-Diffusers", "Qwen-Image-Edit"

MODELS: dict[str, BuiltInModel] = {
    model.name: model
    for model in (
        # Ulysses can split four heads over two or four ranks.
        BuiltInModel("wan-tiny", "wan", "Wan2.1-T2V-1.3B-Diffusers", (4,), 6_320_000, 4, 1024),
        BuiltInModel("flux-tiny", "flux", "FLUX.1-dev", (4, 4), 13_400_000, 4),
        BuiltInModel("hunyuan-tiny", "hunyuan", "HunyuanVideo", (4, 4), 13_400_000, 4),
        BuiltInModel("qwen-image-tiny", "qwen-image", "Qwen-Image", (4,), 18_900_000, 4),
        # Its FFN is 8/3 as wide as the model, and SGLang's CUDA activation needs a multiple of 16.
        BuiltInModel("z-image-tiny", "z-image", "Z-Image", (4,), 15_740_000, 6),
        BuiltInModel("wan-moe-tiny", "wan-moe", _A14B, (4,), 6_320_000, 4, 1024),
        BuiltInModel("wan-i2v-tiny", "wan-i2v", _I2V, (4,), 7_370_000, 4, 1024),
        BuiltInModel("qwen-image-edit-tiny", "qwen-image-edit", _EDIT, (4,), 18_900_000, 4),
        BuiltInModel(
            "wan-5b", "wan", "Wan2.2-TI2V-5B-Diffusers", (30,), 327_000_000, 24, 14336, 48
        ),
        BuiltInModel("wan-14b", "wan", "Wan2.1-T2V-14B-Diffusers", (40,), 703_000_000, 40, 13824),
        BuiltInModel("flux-dev", "flux", "FLUX.1-dev", (19, 38), 415_000_000, 24),
        BuiltInModel("hunyuan-video", "hunyuan", "HunyuanVideo", (20, 40), 415_000_000, 24),
        BuiltInModel("qwen-image-20b", "qwen-image", "Qwen-Image", (60,), 680_000_000, 24),
        BuiltInModel("z-image-turbo", "z-image", "Z-Image-Turbo", (30,), 362_000_000, 30),
        BuiltInModel("wan-a14b", "wan-moe", _A14B, (40,), 703_000_000, 40, 13824),
        BuiltInModel("wan-i2v-14b", "wan-i2v", _I2V, (40,), 808_000_000, 40, 13824),
        BuiltInModel("qwen-image-edit-20b", "qwen-image-edit", _EDIT, (60,), 680_000_000, 24),
    )
}


def find_model(name: str) -> BuiltInModel:
    """The model that a name, a family or a real model's id stands for, in any letter case."""
    wanted = name.strip().lower().replace("_", "-").rstrip("/").rpartition("/")[2]
    for model in MODELS.values():
        alias = model.family if model.is_tiny else model.model_id.lower()
        names = model.name, alias, alias.removesuffix("-diffusers")
        if wanted.replace("-", "") in (known.replace("-", "") for known in names):
            return model
    raise ChunkFlowError(f"no built-in model is called {name!r}; choose from {', '.join(MODELS)}")
