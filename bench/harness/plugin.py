"""Servers that run `bench/plugin`, which emulates a peer and reads options from each prompt."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bench_options import READY
from harness import PLUGIN
from harness.arms import SIDE_BY_SIDE_FLAGS, Setup
from harness.points import EMULATED, Point
from sglang_chunkflow.stats import RankStats
from sglang_chunkflow.tools.ab import sampling, subject
from sglang_chunkflow.tools.ab.comparison import REPEATABLE
from sglang_chunkflow.tools.ab.report import Sample
from sglang_chunkflow.tools.client import ServerError
from sglang_chunkflow.tools.server import Server

_STOCK_UNPINNED = re.compile(r"pins \d+ of \d+ layers|stays pageable")


class PluginServer(Server):
    """A server on one GPU that checks that each request ran as its point asks."""

    def wait_ready(self) -> None:
        super().wait_ready()
        log = self.log.read_text(errors="replace")
        if _STOCK_UNPINNED.search(log) and self.stats().device != "CPU":
            # Its copies would be slow, and every gain too high.
            raise ServerError("SGLang could not pin its weights; lower --max-servers")
        if READY not in log:
            raise ServerError("bench/plugin did not load; SGLANG_PLUGINS must not leave it out")

    def warm_up(self, point: Point) -> bool:
        return sampling.warm_up(self.client, point.request)

    def sample(self, point: Point) -> Sample:
        sample = sampling.take_sample(self, point.request)
        measured = sample.ranks[0].measured
        if measured is None or len(measured.step_ms) != point.steps:
            raise ServerError(f"the server did not time {point.steps} steps")
        if point.emulated != all(measured.collective_ms):
            raise ServerError(f"its collectives, {measured.collective_ms}, do not fit the case")
        return sample

    def stats(self) -> RankStats:
        return self.client.stats()[0]


def plugin_setup(
    model: Path, scratch: Path, server_flags: Sequence[str], *, alone: bool = False
) -> Setup:
    """Servers that do not run `alone` leave cores to the others."""
    # One cache, so that a kernel is compiled once and not in every server.
    defaults = {**REPEATABLE, "TORCHINDUCTOR_CACHE_DIR": str(scratch / "compiled")}
    if not alone:
        defaults |= {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    path = os.pathsep.join(filter(None, [str(PLUGIN), os.environ.get("PYTHONPATH")]))
    flags = [*subject.at_path(str(model)).flags, *SIDE_BY_SIDE_FLAGS, *server_flags]
    return Setup(flags, defaults, {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}, PluginServer)


def primers(group: Sequence[Point]) -> list[Point]:
    """One-step requests that get every kernel compiled while the servers can do so at once.

    They are the same for every server, as a compiled kernel's rounding can depend on the shapes
    that it saw first. They are narrower than any case, so that `auto` learns nothing from a crowd.
    """
    first = group[0]
    chosen = [(first, 64), (first, 128)]
    chosen += [(point, 64) for point in group if point.batch > 1][:1]
    if any(point.emulated for point in group):
        chosen += [(replace(first, transport=transport), 64) for transport in EMULATED]
    return [
        replace(point, steps=1, shape=replace(point.shape, width=point.shape.width - less))
        for point, less in chosen
    ]
