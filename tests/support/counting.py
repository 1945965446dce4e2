"""Counts work without a clock."""

import sys
from pathlib import Path

import sglang_chunkflow

_PACKAGE = str(Path(sglang_chunkflow.__file__).parent)


def lines_run(work):
    """How many lines of the package `work()` runs on this thread. Each turn of a loop counts."""
    count, previous = 0, sys.gettrace()

    def on_call(frame, *_):
        return on_line if frame.f_code.co_filename.startswith(_PACKAGE) else None

    def on_line(frame, event, _):
        nonlocal count
        count += event == "line"
        return on_line

    sys.settrace(on_call)
    try:
        work()
    finally:
        sys.settrace(previous)
    return count
