"""Recognises where denoising steps begin and end."""

from typing import Any

from sglang_chunkflow.integration.plugin import Original
from sglang_chunkflow.integration.worker import current_worker


def enter_profiler(original: Original, profiler: Any) -> Any:
    rank = current_worker()
    if rank is not None and profiler._should_record_as_step():
        if rank.streamer:
            rank.streamer.begin_step()
        if rank.meter:
            rank.meter.begin_step()
    return original(profiler)


def exit_profiler(original: Original, profiler: Any, *exception: Any) -> Any:
    rank = current_worker()
    if rank is not None and profiler._should_record_as_step():
        if rank.streamer and not any(exception):
            rank.streamer.end_step()
        if rank.meter:
            rank.meter.end_step()
    return original(profiler, *exception)
