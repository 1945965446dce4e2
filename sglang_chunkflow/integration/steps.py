"""The hooks through which SGLang's denoising loops reach the worker's `StepTracker`."""

from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

import torch
from sglang.multimodal_gen.runtime.managers import forward_context

from sglang_chunkflow.integration import compiling, guidance
from sglang_chunkflow.integration.block_hooks import hooks_of
from sglang_chunkflow.integration.plugin import Original
from sglang_chunkflow.integration.step_tracker import StepTracker
from sglang_chunkflow.integration.worker import Worker, current_worker


def enter_profiler(original: Original, profiler: Any) -> Any:
    if (worker := current_worker()) and profiler._should_record_as_step():
        worker.steps.begin_named_step()
    return original(profiler)


def exit_profiler(original: Original, profiler: Any, *exception: Any) -> Any:
    if (worker := current_worker()) and profiler._should_record_as_step():
        worker.steps.end_named_step()
    return original(profiler, *exception)


def predict_with_cfg(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Around lockstep, as no step may begin or end inside one of its coroutines."""
    if worker := current_worker():
        worker.steps.before_guidance()
    return guidance.predict_with_cfg(original, *args, **kwargs)


def run_stage(original: Original, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    finally:
        if worker := current_worker():
            worker.steps.end_stage()
            if worker.streamer:
                worker.streamer.end_stage()


def watch_blocks(worker: Worker, dits: Iterable[Any]) -> None:
    """Blocks are all that every loop calls: some bypass the DiT's `forward`."""
    hook = partial(_before_block, worker.steps)
    if compiling.is_on(worker.server_args):
        # A hook breaks the graph, which only a streamed model's hooks have done already.
        dits, hook = filter(hooks_of, dits), torch.compiler.disable(hook)
    for dit in dits:
        modules = dict(dit.named_modules())
        for name in getattr(dit, "layer_names", ()):
            if isinstance(blocks := modules.get(name), torch.nn.ModuleList | torch.nn.Sequential):
                for block in blocks:
                    block.register_forward_pre_hook(hook, prepend=True)


def _before_block(steps: StepTracker, block: torch.nn.Module, _: object) -> None:
    if steps.follows_blocks:
        steps.before_block(block, _position())


def _position() -> Hashable:
    """How far the running loop has got, as far as the host knows. `None` if it does not say."""
    context = forward_context._forward_context
    # Reading a tensor would wait for the device.
    if context is None or not isinstance(context.current_timestep, int | float):
        return None
    # Some loops set one context for all of their steps, but their scheduler counts them.
    scheduler = getattr(context.forward_batch, "scheduler", None)
    return context.current_timestep, getattr(scheduler, "step_index", None)
