"""A pipeline's components beside the DiT: its encoders and its VAE."""

import sys
from dataclasses import dataclass
from typing import NamedTuple

from sglang_chunkflow.planning.residency import BlockSizes, BundleSize
from sglang_chunkflow.simulator.architecture import PACKED_FP16_SHARE, PACKED_SHARE, VALUE_BYTES


@dataclass(frozen=True)
class Encoder:
    """A text or image encoder in 16 bits, which runs once for a new prompt."""

    layers: int
    # In one layer, and outside the layers.
    layer_values: int
    outer_values: int
    tokens: int
    # While the layers stream, the rest is on the GPU, unless SGLang keeps it on the host.
    is_outer_on_host: bool = False
    # ChunkFlow leaves the others to stock offload, which cannot pack them or put them on disk.
    is_streamed_by_us: bool = True
    # In place of BF16.
    is_fp16: bool = False

    @property
    def layer_bytes(self) -> int:
        return VALUE_BYTES * self.layer_values

    @property
    def block_bytes(self) -> int:
        return self.layers * self.layer_bytes

    @property
    def outer_bytes(self) -> int:
        return VALUE_BYTES * self.outer_values

    def blocks(self, *, packed: bool) -> BlockSizes:
        share = PACKED_FP16_SHARE if self.is_fp16 else PACKED_SHARE
        wire = round(self.layer_bytes * (share if packed else 1))
        return ((BundleSize(self.layer_bytes, wire),),) * self.layers


@dataclass(frozen=True)
class Tiling:
    """How a VAE cuts one axis into overlapping pieces. By default it takes the axis whole."""

    size: int = sys.maxsize
    stride: int = sys.maxsize

    def pieces(self, length: int) -> list[int]:
        """The first is the largest."""
        return [min(self.size, length - start) for start in range(0, length, self.stride)]


class VaeCache(NamedTuple):
    """A causal VAE's cache, which ChunkFlow can move off the GPU. In bytes a pixel of a frame."""

    nbytes: int
    # One frame of each of its two largest entries.
    frame_bytes: tuple[int, int]
    # What the VAE takes with it on the host, counting the entries on their way.
    working_bytes: int


@dataclass(frozen=True)
class Vae:
    """What decoding or encoding takes, for each pixel."""

    weight_bytes: int = 0
    # In BF16. Work at a lower rate counts as more.
    flops_per_pixel: float = 0
    # Its memory follows the pixels of a tile's frame, of the whole clip, and of the whole tile.
    frame_pixel_bytes: int = 0
    clip_pixel_bytes: int = 0
    tile_pixel_bytes: int = 0
    cache: VaeCache | None = None
    sides: Tiling = Tiling()
    frames: Tiling = Tiling()


@dataclass(frozen=True)
class Parts:
    """All of a pipeline's encoders, and its VAE."""

    encoders: tuple[Encoder, ...] = ()
    vae: Vae = Vae()
    # Any further components, which are taken to stay on the GPU.
    other_bytes: int = 0
    # The VAE's encoder, where the model takes an image. `vae` counts its weights.
    input_vae: Vae | None = None

    @property
    def weight_bytes(self) -> int:
        encoders = sum(e.block_bytes + e.outer_bytes for e in self.encoders)
        return self.vae.weight_bytes + self.other_bytes + encoders

    @property
    def gpu_bytes(self) -> int:
        """What stays on the GPU while the encoders stream."""
        outer = (e.outer_bytes for e in self.encoders if not e.is_outer_on_host)
        return self.vae.weight_bytes + self.other_bytes + sum(outer)

    @property
    def host_bytes(self) -> int:
        """What each rank then holds outside the encoders' layers."""
        return sum(e.outer_bytes for e in self.encoders if e.is_outer_on_host)


# For a prediction about the DiT alone.
NO_PARTS = Parts()
