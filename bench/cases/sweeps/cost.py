"""Rough run times on an H100 host with 16 cores. They plan a run, and enter no result."""

from collections.abc import Sequence

from cases.sweeps.arms import is_tuned
from cases.sweeps.suite import STARTUP
from harness.arms import Spec
from harness.models import Sizes
from harness.points import Point
from sglang_chunkflow.stats import BlockList
from sglang_chunkflow.tools.ab.sampling import TUNING_STEPS, WARM_UP_STEPS
from sglang_chunkflow.tools.models.catalog import MODELS

_FLOPS, _LINK_BYTES_PER_S, _WRITE_BYTES_PER_S = 420e12, 45e9, 0.7e9
_REQUEST_S, _SOLO_START_S, _EACH_MORE_START_S, _COMPILE_S = 0.25, 45, 3, 20
_TUNING_REQUESTS = 3
_TEXT_TOKENS = {"flux": 512, "hunyuan": 161, "wan": 0, "qwen-image": 30}


def rough_sizes(point: Point) -> Sizes:
    """For a model that has not been written yet."""
    model = MODELS[point.model]
    counts = model.split(point.blocks)
    return Sizes([BlockList("transformer", n, n * model.block_bytes) for n in counts], 0)


def write_s(point: Point) -> float:
    return 5 + rough_sizes(point).block_bytes / _WRITE_BYTES_PER_S


def start_s(servers: int) -> float:
    return servers and _SOLO_START_S + _COMPILE_S + _EACH_MORE_START_S * (servers - 1)


def case_s(point: Point, specs: Sequence[Spec], rounds: int) -> float:
    if point.group == STARTUP:
        return rounds * len(specs) * _SOLO_START_S
    tuned = sum(map(is_tuned, specs))
    steps = rounds * len(specs) * point.steps
    steps += tuned * (WARM_UP_STEPS + _TUNING_REQUESTS * TUNING_STEPS)
    requests = rounds * len(specs) + tuned * (1 + _TUNING_REQUESTS)
    return steps * _step_s(point) + requests * _REQUEST_S


def _step_s(point: Point) -> float:
    model = MODELS[point.model]
    width, ffn = model.width, model.ffn or 4 * model.width
    tokens = point.tokens // point.batch + _TEXT_TOKENS[point.family]
    projections = 12 if point.family == "wan" else 8
    flops = point.batch * tokens * width * (projections * width + 4 * ffn + 4 * tokens)
    block_s = flops / _FLOPS
    if point.emulated:
        block_s = block_s / 2 + 2 * point.tokens * width / _LINK_BYTES_PER_S
    copy_s = model.block_bytes / _LINK_BYTES_PER_S
    return point.blocks * point.branches * max(block_s, copy_s)
