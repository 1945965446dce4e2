"""A DiT's shape, and the bundles that SGLang's version of its blocks comes to."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from sglang_chunkflow.planning.residency import BlockSizes, BundleSize, HashedSizes

Family = Literal["wan", "flux", "hunyuan", "qwen-image", "z-image", "flux2", "ltx-2", "other"]
# Cross-attention to the text; or joint attention, with weights for each stream or for both.
Style = Literal["cross", "double", "single"]
# FP8 that SGLang makes at load, or that the checkpoint holds.
Quantization = Literal["fp8", "stored fp8"]

VALUE_BYTES = 2
# Measured on Gaussian weights. Trained ones are within 0.006 of it.
PACKED_SHARE = 0.701
_PACKED_FP8_SHARE = 0.88
# Measured on trained weights.
PACKED_FP16_SHARE = 0.89
# The server slices these, loads them block by block, and runs their requests together.
_FULLY_SUPPORTED = ("wan", "flux", "hunyuan", "qwen-image")


class Block(NamedTuple):
    """One kind of block, in numbers of values."""

    style: Style
    # As SGLang fuses them.
    matrices: tuple[int, ...]
    # All the biases and norms together.
    vectors: int
    # What each token is multiplied by, and what is read for so few that memory sets the speed.
    row_values: int
    read_values: int = 0
    # Further matrices: those that quantisation leaves alone, and those for the text's K and V.
    unquantised: tuple[int, ...] = ()
    text: tuple[int, ...] = ()


@dataclass(frozen=True)
class Dit:
    """The dimensions of a diffusion transformer, which set its compute and its bytes."""

    family: Family
    heads: int
    head_width: int
    ffn: int
    # For each list of blocks that streams.
    blocks: tuple[Block, ...]
    depths: tuple[int, ...]
    text_tokens: int
    # Pixels along a token's side.
    side: int
    # Values in the weights that never stream.
    outer_values: int
    # The first latent frame holds one frame, and each later one this many. Images have none.
    frame_stride: int = 0
    # By default. The others have their guidance distilled.
    is_guided: bool = False
    # Wan's image-to-video models, and what their blocks attend to beside the text.
    takes_images: bool = False
    image_tokens: int = 0
    # SGLang scales their frames down to this.
    max_frame_pixels: int = 1280 * 720
    # Of an image to edit, which go through the blocks with the noise.
    input_tokens: int = 0
    # Blocks of the first kind that run over all tokens, and never stream.
    outer_blocks: int = 0
    # Wan 2.2's two experts each serve some of the steps.
    transformers: int = 1
    quantization: Quantization | None = None
    # Whether the files at hand are known to be in 16 bits, however it was published.
    has_16_bit_files: bool = False

    @property
    def width(self) -> int:
        return self.heads * self.head_width

    @property
    def is_video(self) -> bool:
        return self.frame_stride > 0

    @property
    def is_fully_supported(self) -> bool:
        return self.family in _FULLY_SUPPORTED

    @property
    def loads_by_block(self) -> bool:
        return self.is_fully_supported and self.quantization != "stored fp8"

    @property
    def has_fp32_files(self) -> bool:
        """SGLang converts those whole, where it only maps the others."""
        return self.family == "wan" and not (self.quantization or self.has_16_bit_files)

    @property
    def batches_guidance(self) -> bool:
        """Whether its pipeline runs both branches as one pass, which ChunkFlow leaves alone."""
        return self.family == "ltx-2"

    @property
    def joins_text(self) -> bool:
        """Whether the text's tokens are rows of the hidden states."""
        return self.blocks[0].style != "cross"

    @property
    def caches_text(self) -> bool:
        return self.family == "wan" and not self.image_tokens

    @property
    def kinds(self) -> tuple[Block, ...]:
        """Of each block, in order."""
        lists = zip(self.blocks, self.depths, strict=True)
        return tuple(block for block, depth in lists for _ in range(depth))

    @property
    def fixed_bytes(self) -> int:
        """What never streams, which includes one `FP32LayerNorm` in each of Wan's blocks."""
        norms = 2 * self.width * sum(self.depths) * (self.family == "wan")
        return VALUE_BYTES * (self.outer_values + norms) * self.transformers

    @property
    def block_bytes(self) -> int:
        return sum(bundle.raw for block in block_sizes(self, packed=False) for bundle in block)

    def latent_frames(self, frames: int) -> int:
        return (frames - 1) // (self.frame_stride or 1) + 1

    def frames(self, latent_frames: int) -> int:
        return (latent_frames - 1) * (self.frame_stride or 1) + 1


def _bundles(dit: Dit, block: Block, packed: bool) -> tuple[BundleSize, ...]:
    def bundle(values: int, quantised: bool, cacheable: bool = False) -> BundleSize:
        raw = values * (1 if quantised else VALUE_BYTES)
        share = _PACKED_FP8_SHARE if quantised else PACKED_SHARE
        return BundleSize(raw, round(raw * share) if packed else raw, cacheable)

    is_fp8 = dit.quantization is not None
    bundles = [bundle(values, is_fp8) for values in block.matrices]
    bundles += [bundle(values, is_fp8, dit.caches_text) for values in block.text]
    # The vectors are 0.05% of a block, so they count as one bundle.
    bundles += [bundle(values, False) for values in (*block.unquantised, block.vectors) if values]
    return tuple(sorted(bundles, key=lambda bundle: -bundle.raw))


@lru_cache(maxsize=16)
def block_sizes(dit: Dit, *, packed: bool) -> BlockSizes:
    sizes = {block: _bundles(dit, block, packed) for block in dit.blocks}
    return HashedSizes(sizes[block] for block in dit.kinds)
