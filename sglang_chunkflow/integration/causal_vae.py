"""Keeps Wan's and Qwen-Image's VAE within device memory, by moving what waits to the host."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from sglang.multimodal_gen.runtime.utils.precision import resolve_decode_precision

from sglang_chunkflow.integration import compiling, plugin, targets
from sglang_chunkflow.integration.plugin import Original
from sglang_chunkflow.integration.worker import Worker, current_worker
from sglang_chunkflow.planning.budget import VAE_WORKING_FRAMES
from sglang_chunkflow.slicing.causal_cache import CausalCache, NoCache
from sglang_chunkflow.slicing.methods import replacing

logger = logging.getLogger(__name__)

_CHANNELS = 3
_CACHES = ("_feat_map", "_enc_feat_map")
# One convolution's input, padded input, output and residual, in frames of the last level.
_LEAST_WORKING_FRAMES = 18
# At the end, each value of the clip is held in BF16 or wider, and as a float, beside its chunks.
_LEAST_OUTPUT_BYTES, _OUTPUT_BYTES = 6, 8


def start(worker: Worker, modules: Mapping[str, Any]) -> None:
    settings = worker.settings
    if settings is None or settings.slicing is False or compiling.is_on(worker.server_args):
        return
    methods = {
        targets.method_of(m, name) for m in modules.values() for name in ("encode", "decode")
    }
    plugin.install({t: hook for t, hook in targets.CAUSAL_VAES.items() if t in methods})


def decoding_bytes(modules: Mapping[str, Any], request: Any, server_args: Any) -> tuple[int, int]:
    """The least that a clip's decoding could take, and about what it does. Zeros if unknown."""
    vae, sides = modules.get("vae"), (request.width, request.height, request.num_frames)
    is_known = (
        targets.method_of(vae, "decode") == targets.WAN_VAE + "decode"
        and getattr(vae, "use_feature_cache", False)
        and all(isinstance(side, int) and side > 1 for side in sides)
        # An input image may change the size, and another decoder may be asked for.
        and request.image_path is None
        and getattr(request, "vae_decoder", None) != "light"
    )
    if vae is None or not is_known or not hasattr(vae, "decoder"):
        return 0, 0
    pixels = request.width * request.height // (vae.config.patch_size or 1) ** 2
    dtype = resolve_decode_precision(server_args, quality=request.sampling_params.quality)
    frame_bytes = pixels * vae.decoder.conv_out.in_channels * dtype.itemsize
    values = _CHANNELS * math.prod(sides)
    least = max(_LEAST_WORKING_FRAMES * frame_bytes, _LEAST_OUTPUT_BYTES * values)
    return least, max(VAE_WORKING_FRAMES * frame_bytes, _OUTPUT_BYTES * values)


def encode(original: Original, vae: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    with _own_caches(vae, x):
        return original(vae, x, *args, **kwargs)


def decode(original: Original, vae: Any, z: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    with _own_caches(vae, z):
        return original(vae, z, *args, **kwargs)


def decode_clip(original: Original, vae: Any, z: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Wan's keeps each chunk's frames in a list, which it joins after the last."""
    chunks: list[torch.Tensor] = []

    def decode_chunk(x: torch.Tensor) -> torch.Tensor:
        if chunks and any(cache.uses_host for cache in caches):
            chunks[-1].data = chunks[-1].cpu()
        chunks.append(vae.decoder.forward(x))
        if len(chunks) == z.shape[2]:
            for cache in caches:
                cache.close()
            while chunks[:-1]:
                chunk = chunks.pop(0)
                chunk.data = chunk.to(x.device)
            return chunks.pop()
        return chunks[-1]

    if not vae.use_feature_cache:
        return original(vae, z, *args, **kwargs)
    with _own_caches(vae, z) as caches, replacing(vae.decoder, "forward", decode_chunk):
        return original(vae, z, *args, **kwargs)


@contextmanager
def _own_caches(vae: Any, clip: torch.Tensor) -> Iterator[Sequence[CausalCache]]:
    """The VAE makes its caches anew before and after each pass, and for each tile."""
    worker, caches = current_worker(), list[CausalCache]()
    if worker is None or (streamer := worker.streamer) is None:
        yield caches
        return

    def clear_cache() -> None:
        stack.close()
        caches.clear()
        vae.clear_cache()
        for name in filter(vars(vae).__contains__, _CACHES):
            if clip.shape[2] == 1:
                vars(vae)[name] = NoCache(vars(vae)[name])
            else:
                room = 0 if streamer.settings.slicing else streamer.memory.reach_bytes()
                length, pins = len(vars(vae)[name]), worker.server_args.pin_cpu_memory
                cache = CausalCache(length, worker.device, worker.vae_streams, room, pins=pins)
                vars(vae)[name] = cache
                caches.append(stack.enter_context(closing(cache)))

    failures = _failed_allocations()
    try:
        with ExitStack() as stack, replacing(vae, "clear_cache", clear_cache):
            yield caches
    finally:
        vae.clear_cache()
    # torch then tries cuDNN's next kernel, and keeps to it.
    if _failed_allocations() > failures:
        logger.warning(
            "A convolution of the VAE found no GPU memory for its usual kernel and took another, "
            "so frames of this size may differ in their last bits until the server restarts."
        )


def _failed_allocations() -> int:
    return torch.cuda.memory_stats().get("num_ooms", 0)
