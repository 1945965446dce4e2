"""Recognises where denoising steps begin and end."""

from typing import Any

from sglang_chunkflow.integration.plugin import Original
from sglang_chunkflow.integration.worker import current_worker


def enter_profiler(original: Original, profiler: Any) -> Any:
    rank = current_worker()
    if rank is not None and profiler._should_record_as_step():
        rank.begin_step()
    return original(profiler)


def exit_profiler(original: Original, profiler: Any, *exception: Any) -> Any:
    rank = current_worker()
    if rank is not None and profiler._should_record_as_step() and not any(exception):
        rank.end_step()
    return original(profiler, *exception)
