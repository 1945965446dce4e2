"""The benchmark's SGLang plugin: an emulated peer, options by request, and next to no decoding."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any
from unittest.mock import patch

from sglang.multimodal_gen.runtime.platforms.plugins import HookRegistry, HookType

from bench_options import HAS_PEER, NO_PROBE, READY, UNBATCHED, Options

Original = Callable[..., Any]

_RUNTIME = "sglang.multimodal_gen.runtime."
_THUMBNAIL_SIDE, _THUMBNAIL_FRAMES = 8, 2


def _start_worker(original: Original, *args: Any, **named: Any) -> None:
    from sglang.multimodal_gen.runtime.pipelines_core.stages.denoising import DenoisingStage

    import emulated_peer
    from sglang_chunkflow.integration import measure as meter
    from sglang_chunkflow.integration import worker as rank

    if missing := _HOOKS.keys() - HookRegistry._patched:
        raise RuntimeError(f"the benchmark could not hook {', '.join(missing)}")
    emulated_peer.install()
    if os.environ.get(HAS_PEER):
        # On one GPU, `--chunkflow-yield auto` would see no collectives to yield to.
        emulated_peer.rebind(rank.Worker, "_collectives_cross_host_link", lambda _: True)
    if os.environ.get(NO_PROBE):
        emulated_peer.rebind(meter, "link_bandwidth", lambda _: None)
    if os.environ.get(UNBATCHED) and hasattr(DenoisingStage, "_should_batch_cfg"):  # From 1.0.
        emulated_peer.rebind(DenoisingStage, "_should_batch_cfg", lambda *_, **__: False)
    original(*args, **named)
    print(READY, flush=True)


def _set_batch(original: Original, request_id: str, **named: Any) -> Any:
    """The HTTP API stops at ten images a request, and the paper's sweep goes to sixteen."""
    named["num_outputs_per_prompt"] = Options.parse(named["prompt"]).batch
    return original(request_id, **named)


@cache
def _exchange_state(worker: Any, exchange: str) -> Any:
    """What `--chunkflow-exchange` would set up on the first rank of two."""
    from sglang_chunkflow.exchange.transport import Transport
    from sglang_chunkflow.integration.ulysses.setup import make_state
    from sglang_chunkflow.integration.worker import current_worker
    from sglang_chunkflow.settings import read_exchange

    settings, transport = read_exchange({"chunkflow_exchange": exchange}), Transport(None, 0, 2)
    return settings and make_state(current_worker(), settings, worker.pipeline.modules, transport)


def _execute(original: Original, worker: Any, requests: Any, *args: Any, **named: Any) -> Any:
    import hand_set
    from sglang_chunkflow.integration.worker import current_worker
    from sglang_chunkflow.runtime import step_timer

    options = Options.parse(requests[0].prompt)
    current_worker().exchange = _exchange_state(worker, options.exchange or "none")
    with ExitStack() as stack:
        if options.resident is not None:
            stack.enter_context(hand_set.residency(current_worker().streamer, options.resident))
        if options.trace_every:
            stack.enter_context(patch.object(step_timer, "TRACE_EVERY", options.trace_every))
        return original(worker, requests, *args, **named)


def _decode(original: Original, stage: Any, batch: Any, *args: Any, **named: Any) -> Any:
    import torch

    options = Options.parse(batch.prompt)
    if len(batch.latents) != options.batch:
        raise RuntimeError(f"denoised a batch of {len(batch.latents)}, not {options.batch}")
    if options.thumbnail:  # The whole latents have been kept for their hash by now.
        corner = batch.latents[..., :_THUMBNAIL_SIDE, :_THUMBNAIL_SIDE]
        corner = corner[:, :, :_THUMBNAIL_FRAMES] if corner.ndim == 5 else corner
        batch.latents = corner.contiguous()
        torch.cuda.empty_cache()  # The next server to be timed needs the room.
    return original(stage, batch, *args, **named)


_HOOKS = {
    _RUNTIME + "managers.gpu_worker.GPUWorker.__init__": _start_worker,
    _RUNTIME + "managers.gpu_worker.GPUWorker.execute_forward": _execute,
    _RUNTIME + "entrypoints.openai.image_api._build_request_sampling_params": _set_batch,
    _RUNTIME + "pipelines_core.stages.decoding.DecodingStage.forward": _decode,
}


def register() -> None:
    for target, hook in _HOOKS.items():
        HookRegistry.register(target, hook, HookType.AROUND)
