"""Stands in for `--chunkflow-resident` during one request of a server that runs on `auto`."""

from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import replace
from unittest.mock import patch

from sglang_chunkflow.runtime.streamer import Streamer


def residency(streamer: Streamer, share: float) -> AbstractContextManager[object]:
    settings, planner = replace(streamer.settings, resident=share), streamer.planner
    # Copies, so that `auto` learns nothing from the steps that it is judged against.
    return patch.multiple(planner, settings=settings, searches=deepcopy(planner.searches))
