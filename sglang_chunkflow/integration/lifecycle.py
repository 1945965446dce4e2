"""Tells the streamer and the meter where requests, stages and steps begin and end."""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from sglang.multimodal_gen.runtime.disaggregation.roles import RoleType

from sglang_chunkflow.errors import says_out_of_memory
from sglang_chunkflow.integration import versions
from sglang_chunkflow.integration.measure import Meter
from sglang_chunkflow.integration.plugin import Original
from sglang_chunkflow.integration.stats import count_requests, publish
from sglang_chunkflow.integration.ulysses.state import current_session
from sglang_chunkflow.integration.weight_sizes import is_dit, stock_loaded_bytes
from sglang_chunkflow.integration.worker import current_worker
from sglang_chunkflow.runtime.streamer import Streamer
from sglang_chunkflow.units import MIB

_SGLANG = "SGLang"


def _meter() -> Meter:
    rank = current_worker()
    assert rank is not None and rank.meter is not None, "only measured workers have these hooks"
    return rank.meter


def run_request(original: Original, worker: Any, request: Any, **kwargs: Any) -> Any:
    rank = current_worker()
    if rank is None:
        return original(worker, request, **kwargs)
    rank.peaks.take(_SGLANG)
    session = current_session()
    with (
        rank.meter.request() if rank.meter else nullcontext(),
        session.request() if session else nullcontext(),
    ):
        if rank.streamer is None:
            return original(worker, request, **kwargs)
        is_warm_up = request.is_warmup or bool(request.extra.get("server_internal_prewarm"))
        rank.streamer.begin_request(*_pixels(kwargs["log_reqs"]), is_warm_up=is_warm_up)
        try:
            output = original(worker, request, **kwargs)
        except BaseException as error:
            _stop_request(rank.streamer, error, str(error))
            raise
    breakdown = None
    if failure := getattr(output, "error", None):
        _stop_request(rank.streamer, output, failure)
    else:
        breakdown = rank.streamer.end_request()
    publish(rank, worker, None if is_warm_up else breakdown, count_requests(kwargs["log_reqs"]))
    return output


def _stop_request(streamer: Streamer, outcome: object, message: str) -> None:
    if versions.current().was_cancelled(outcome):
        streamer.cancel_request()
    else:
        streamer.fail_request(out_of_memory=says_out_of_memory(message))


def _pixels(requests: Iterable[Any]) -> tuple[int, int]:
    """In all, and in one frame of each. A side that an input image decides is not known yet."""
    total = frames = 0
    for request in requests:
        prompts = len(request.prompt) if isinstance(request.prompt, list) else 1
        frame = _product(prompts, request.width, request.height, request.num_outputs_per_prompt)
        total, frames = total + _product(frame, request.num_frames), frames + frame
    return total, frames


def _product(*factors: object) -> int:
    return math.prod(factor for factor in factors if isinstance(factor, int) and factor)


def memory_snapshot(original: Original) -> Any:
    """SGLang's peaks must cover the whole request, though we have reset the counter within it."""
    snapshot, rank = original(), current_worker()
    if rank is not None and "peaks" in vars(rank):
        allocated, reserved = rank.peaks.hidden.get(_SGLANG, (0, 0))
        snapshot.peak_allocated_mb = max(snapshot.peak_allocated_mb, allocated / MIB)
        snapshot.peak_reserved_mb = max(snapshot.peak_reserved_mb, reserved / MIB)
    return snapshot


def run_stage(original: Original, stage: Any, *args: Any, **kwargs: Any) -> Any:
    if stage.role_affinity != RoleType.DENOISER:
        return original(stage, *args, **kwargs)
    rank, session = current_worker(), current_session()
    meter = rank.meter if rank else None
    with meter.denoising() if meter else nullcontext():
        batch = original(stage, *args, **kwargs)
    if session:
        session.exchanger.reset()  # The decoder needs the room.
    if meter:
        meter.keep_latents(getattr(batch, "latents", None))
    return batch


def stock_prefetch(original: Original, manager: Any, *args: Any, **kwargs: Any) -> None:
    original(manager, *args, **kwargs)
    if is_dit(manager.model):
        meter = _meter()
        meter.stock_block_bytes = max(meter.stock_block_bytes, stock_loaded_bytes(manager.model))
