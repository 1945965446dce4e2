"""The time and memory that a VAE takes to decode a result, or to encode an input."""

import math
from dataclasses import dataclass, replace
from typing import Self

from sglang_chunkflow.planning import budget
from sglang_chunkflow.simulator.activations import GAPS
from sglang_chunkflow.simulator.hardware import Hardware
from sglang_chunkflow.simulator.parts import Vae
from sglang_chunkflow.simulator.scenario import Job, Scenario

# Fitted on an H100 and an H200.
_GEMM_SHARE = 0.5
# A cache on the host is pinned and freed in each pass. Fitted on H100 hosts.
_PIN_BYTES_PER_S = 4.5e9
# Frames that a VAE with a cache takes at once, after the first.
_CHUNK_FRAMES = 4
# A clip's last form, in BF16 and as floats. An input's first, in FP32, is as large.
_CLIP_PIXEL_BYTES = 24
_HOST_PIXEL_BYTES = 6
# SGLang scales an image to edit to this area.
_EDITED = Job(1024, 1024)


@dataclass(frozen=True)
class VaePass:
    """A VAE's work on one batch of clips or images."""

    vae: Vae
    job: Job
    hardware: Hardware
    is_input: bool = False
    # How much of its cache ChunkFlow keeps off the GPU.
    spilled: float = 0

    @property
    def _host_cache_bytes(self) -> int:
        """An image's cache is dropped, and not moved."""
        cache, job = self.vae.cache, self.job
        return (
            int(self.spilled * cache.nbytes * job.frame_pixels) if cache and job.frames > 1 else 0
        )

    @property
    def seconds(self) -> float:
        """Where tiles overlap, pixels are worked on more than once. Copies run beside that."""
        vae, job = self.vae, self.job
        axes = (*map(vae.sides.pieces, (job.width, job.height)), vae.frames.pieces(job.frames))
        flops = vae.flops_per_pixel * job.batch * math.prod(map(sum, axes))
        compute_s = flops / (_GEMM_SHARE * self.hardware.gemm_flops_per_s)
        chunks, moved = math.ceil(job.frames / _CHUNK_FRAMES), self._host_cache_bytes
        copy_s = chunks * moved / self.hardware.link_bytes_per_s
        return max(compute_s, copy_s) + moved / _PIN_BYTES_PER_S

    @property
    def gpu_bytes(self) -> int:
        """Once any of a cache is on the host, finished frames wait there too. An input stays."""
        vae, job, spilled = self.vae, self.job, self.spilled
        clip = vae.clip_pixel_bytes * job.pixels
        if spilled and vae.cache:
            pixel_bytes = spilled * vae.cache.working_bytes + (1 - spilled) * vae.frame_pixel_bytes
            working = int(pixel_bytes * job.frame_pixels) + clip * self.is_input
        else:
            area = job.batch * vae.sides.pieces(job.width)[0] * vae.sides.pieces(job.height)[0]
            tile = vae.frame_pixel_bytes + vae.tile_pixel_bytes * vae.frames.pieces(job.frames)[0]
            working = tile * area + clip
        return max(working, _CLIP_PIXEL_BYTES * job.pixels)

    @property
    def host_bytes(self) -> int:
        """A result's frames in BF16, and any cache that has left the GPU."""
        return _HOST_PIXEL_BYTES * self.job.pixels * (not self.is_input) + self._host_cache_bytes

    def within(self, free_bytes: int, slicing: bool | None) -> Self:
        """As ChunkFlow would run it in that much GPU memory."""
        cache, job = self.vae.cache, self.job
        if cache is None or slicing is False:
            return self
        if slicing or job.frames == 1 or GAPS * self.gpu_bytes > free_bytes:
            return replace(self, spilled=1)
        room = budget.vae_cache_room(free_bytes, (n * job.frame_pixels for n in cache.frame_bytes))
        return replace(self, spilled=min(max(1 - room / (cache.nbytes * job.frame_pixels), 0), 1))


def decoding(scenario: Scenario) -> VaePass:
    return VaePass(scenario.parts.vae, scenario.job, scenario.hardware)


def input_encoding(scenario: Scenario) -> VaePass:
    """Wan pads its image to a whole clip. A model without an input has an empty pass."""
    vae = scenario.parts.input_vae
    job = replace(scenario.job, batch=1) if scenario.dit.takes_images else _EDITED
    job = job if vae else replace(job, batch=0)
    return VaePass(vae or Vae(), job, scenario.hardware, is_input=True)
