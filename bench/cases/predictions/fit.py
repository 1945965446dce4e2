"""Fits a card's rates to the calibration cases. What they leave open stays near the preset."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import least_squares

from cases.predictions.calibration import (
    EXCHANGING,
    FETCHING,
    NO_OFFLOAD,
    chunkflow_step,
    scenario_of,
)
from cases.sweeps.outcome import Outcome
from harness.points import Point
from sglang_chunkflow.simulator.hardware import Hardware
from sglang_chunkflow.simulator.step import without_offload

# Each rate: the field of a point whose cases share it (or all do), and the standard deviation of
# its logarithm about the preset's.
_RATES = {
    "gemm_flops_per_s": (None, 0.1),
    "attention_flops_per_s": (None, 0.3),
    "elementwise_bytes_per_s": ("model", 0.6),
    "exchange_share": ("family", 0.3),
    "launch_s": ("family", 1.2),
    "exchange_launch_s": (None, 1.0),
}
_STEP_NOISE, _COLLECTIVE_NOISE = 0.01, 0.04
_LAUNCH_SPREAD = 0.3
_SCAN, _ROUNDS = np.linspace(-1.5, 1.5, 61), 3
# A smaller miss is likelier drift than a host that cannot keep up.
_HOST_BOUND = 1.05
_FETCH_TIMES = np.geomspace(1e-4, 2e-2, 512)

Key = tuple[str, str]


def _key(rate: str, point: Point) -> Key:
    if rate == "fetch_s":  # FLUX and HunyuanVideo have the same kinds of block.
        return rate, "wan" if point.family == "wan" else "joint"
    owner = _RATES[rate][0]
    return rate, getattr(point, owner) if owner else ""


@dataclass(frozen=True)
class Fit:
    """A card's preset, and the rates that replace its own for each model or family."""

    card: Hardware
    values: dict[Key, float]

    def hardware(self, point: Point) -> Hardware:
        own = {key[0]: value for key, value in self.values.items() if key == _key(key[0], point)}
        return replace(self.card, **own)


def fit(card: Hardware, cases: Sequence[Outcome]) -> Fit:
    found = _fit_no_offload(card, [case for case in cases if case.point.name in NO_OFFLOAD])
    for case in cases:
        if case.point.name in FETCHING:
            found = _fit_fetches(found, case)
    # Rounding keeps the page the same wherever it is rendered.
    return Fit(card, {key: float(f"{value:.3g}") for key, value in found.values.items()})


def _fit_no_offload(card: Hardware, cases: Sequence[Outcome]) -> Fit:
    keys = sorted({_key(rate, case.point) for case in cases for rate in _RATES})
    launches = [index for index, (rate, _) in enumerate(keys) if rate == "launch_s"]

    def scaled(logs: np.ndarray) -> Fit:
        values = (
            getattr(card, rate) * math.exp(x) for (rate, _), x in zip(keys, logs, strict=True)
        )
        return Fit(card, dict(zip(keys, values, strict=True)))

    def misses(logs: np.ndarray) -> np.ndarray:
        trial = scaled(logs)
        found = [x / _RATES[rate][1] for (rate, _), x in zip(keys, logs, strict=True)]
        # A slow host is slow for every family, also for one whose cases do not show it.
        found += list((logs[launches] - logs[launches].mean()) / _LAUNCH_SPREAD)
        for case in cases:
            step = without_offload(scenario_of(case, trial.hardware(case.point)))
            measured = case.resident
            found.append(math.log(1e3 * step.seconds / measured.step_ms.median) / _STEP_NOISE)
            if case.point.name in EXCHANGING:
                ratio = 1e3 * step.collective_s / measured.collective_ms.median
                found.append(math.log(ratio) / _COLLECTIVE_NOISE)
        return np.array(found)

    logs = np.zeros(len(keys))
    for _ in range(_ROUNDS if keys else 0):
        # A launch time has no gradient until it sets the step, so it is scanned first.
        for index in (i for i, (rate, _) in enumerate(keys) if rate.endswith("launch_s")):
            trials = [np.where(np.arange(len(keys)) == index, x, logs) for x in _SCAN]
            logs = min([logs, *trials], key=lambda trial: float(np.sum(misses(trial) ** 2)))
        logs = least_squares(misses, logs).x
    return scaled(logs)


def _fit_fetches(found: Fit, case: Outcome) -> Fit:
    """The host's time for a fetch, if that is what sets the case's step."""
    hardware, measured_s = found.hardware(case.point), case.ours.step_ms.median / 1e3
    step = chunkflow_step(case, hardware)
    if step.host_s < measured_s < _HOST_BOUND * step.device_s:
        return found

    def is_enough(fetch_s: float) -> bool:
        return chunkflow_step(case, replace(hardware, fetch_s=fetch_s)).seconds >= measured_s

    # A search, since the residents that `auto` keeps depend on the answer.
    fetch_s = float(_FETCH_TIMES[bisect_left(_FETCH_TIMES[:-1], True, key=is_enough)])
    return Fit(found.card, {**found.values, _key("fetch_s", case.point): fetch_s})
