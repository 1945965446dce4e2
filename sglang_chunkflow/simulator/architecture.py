"""A DiT's shape, and the bundles that SGLang's version of its blocks comes to in BF16."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from sglang_chunkflow.planning.residency import BlockSizes, BundleSize

Family = Literal["wan", "flux", "hunyuan"]
Kind = Literal["wan", "double", "single"]

VALUE_BYTES = 2
# Measured on Gaussian weights. Trained ones are within 0.006 of it.
PACKED_SHARE = 0.701


@dataclass(frozen=True)
class Dit:
    """The dimensions of a diffusion transformer, which set its compute and its bytes."""

    family: Family
    heads: int
    head_width: int
    ffn: int
    # FLUX and HunyuanVideo: double-stream, then single-stream.
    depths: tuple[int, ...]
    text_tokens: int
    # Pixels along a token's side.
    side: int
    # Values in the weights outside the blocks.
    outer_values: int
    # What Wan's image-to-video blocks attend to beside the text.
    image_tokens: int = 0
    # Wan 2.2's two experts each serve some of the steps.
    transformers: int = 1

    @property
    def width(self) -> int:
        return self.heads * self.head_width

    @property
    def is_video(self) -> bool:
        return self.family != "flux"

    @property
    def is_guided(self) -> bool:
        """By default. The others have their guidance distilled."""
        return self.family == "wan"

    @property
    def takes_images(self) -> bool:
        """Wan's image-to-video models, as far as a config tells. Only the 5B has wide tokens."""
        return self.family == "wan" and (self.image_tokens > 0 or self.side == 32)

    @property
    def caches_text(self) -> bool:
        return self.family == "wan" and not self.image_tokens

    @property
    def kinds(self) -> tuple[Kind, ...]:
        names: tuple[Kind, ...] = ("wan",) if self.family == "wan" else ("double", "single")
        return tuple(k for k, depth in zip(names, self.depths, strict=True) for _ in range(depth))

    @property
    def fixed_bytes(self) -> int:
        """What never streams, which includes one `FP32LayerNorm` in each of Wan's blocks."""
        norms = 2 * self.width * self.kinds.count("wan")
        return VALUE_BYTES * (self.outer_values + norms) * self.transformers

    @property
    def block_bytes(self) -> int:
        return sum(bundle.raw for block in block_sizes(self, packed=False) for bundle in block)


def _values(dit: Dit, kind: Kind) -> tuple[list[int], int]:
    """In each matrix, as SGLang fuses them, and in all the vectors together."""
    d, f, head = dit.width, dit.ffn, dit.head_width
    square, wide = d * d, d * f
    if kind == "wan":
        image = 2 if dit.image_tokens else 0
        matrices = [3 * square, *[square] * (3 + image), wide, wide]
        return matrices, (19 + (3 if image else 0)) * d + f
    qkv = [square] * 3 if dit.family == "flux" else [3 * square]
    if kind == "double":
        return 2 * [6 * square, *qkv, square, wide, wide], 22 * d + 2 * f + 4 * head
    inputs = [*qkv, wide] if dit.family == "flux" else [3 * square + wide]
    return [3 * square, *inputs, square + wide], 7 * d + f + 2 * head


def _bundles(dit: Dit, kind: Kind, share: float) -> tuple[BundleSize, ...]:
    def bundle(values: int, cacheable: bool = False) -> BundleSize:
        return BundleSize(VALUE_BYTES * values, round(VALUE_BYTES * values * share), cacheable)

    matrices, vectors = _values(dit, kind)
    text = [bundle(dit.width**2, dit.caches_text)] * 2 if kind == "wan" else []
    # The vectors are 0.05% of a block, so they count as one bundle.
    bundles = [*map(bundle, matrices), *text, bundle(vectors)]
    return tuple(sorted(bundles, key=lambda bundle: -bundle.raw))


@lru_cache(maxsize=16)
def block_sizes(dit: Dit, *, packed: bool) -> BlockSizes:
    sizes = {kind: _bundles(dit, kind, PACKED_SHARE if packed else 1) for kind in set(dit.kinds)}
    return tuple(sizes[kind] for kind in dit.kinds)
