"""Tells the streamer and the meter where requests, stages and steps begin and end."""

from typing import Any

from sglang.multimodal_gen.runtime.disaggregation.roles import RoleType

from sglang_chunkflow.engine.meter import Meter
from sglang_chunkflow.engine.plugin import Original
from sglang_chunkflow.engine.rank import current_rank
from sglang_chunkflow.engine.weight_sizes import is_dit, stock_loaded_bytes


def _meter() -> Meter:
    rank = current_rank()
    assert rank is not None and rank.meter is not None, "only measured workers have these hooks"
    return rank.meter


def enter_profiler(original: Original, profiler: Any) -> Any:
    if profiler._should_record_as_step():
        _meter().begin_step()
    return original(profiler)


def exit_profiler(original: Original, profiler: Any, *exception: Any) -> Any:
    rank = current_rank()
    if rank is not None and profiler._should_record_as_step():
        if rank.streamer:
            rank.streamer.end_step()
        if rank.meter:
            rank.meter.end_step()
    return original(profiler, *exception)


def run_request(original: Original, *args: Any, **kwargs: Any) -> Any:
    with _meter().request():
        return original(*args, **kwargs)


def run_stage(original: Original, stage: Any, *args: Any, **kwargs: Any) -> Any:
    if stage.role_affinity != RoleType.DENOISER:
        return original(stage, *args, **kwargs)
    with _meter().denoising():
        batch = original(stage, *args, **kwargs)
    _meter().keep_latents(getattr(batch, "latents", None))
    return batch


def stock_prefetch(original: Original, manager: Any, *args: Any, **kwargs: Any) -> None:
    original(manager, *args, **kwargs)
    if is_dit(manager.model):
        meter = _meter()
        meter.stock_block_bytes = max(meter.stock_block_bytes, stock_loaded_bytes(manager.model))
