"""Stands in for `--chunkflow-resident` during one request of a server that runs on `auto`."""

from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import replace
from unittest.mock import patch

from sglang_chunkflow.runtime.revisions import Revisions
from sglang_chunkflow.runtime.streamer import Streamer


def residency(streamer: Streamer, share: float) -> AbstractContextManager[object]:
    settings, allotment = replace(streamer.settings, resident=share), streamer._allotment
    # Copies, so that `auto` learns nothing from the steps that it is judged against.
    sizers = deepcopy(allotment._sizers)
    return patch.multiple(
        allotment, _settings=settings, _revisions=Revisions(settings), _sizers=sizers
    )
