"""Which sweep cases calibrate the cost model, and how a case becomes a prediction."""

from dataclasses import replace

from cases.sweeps.outcome import Outcome
from sglang_chunkflow.settings import read_settings
from sglang_chunkflow.simulator.hardware import Hardware
from sglang_chunkflow.simulator.prediction import Predictor
from sglang_chunkflow.simulator.scenario import Job, Scenario, Split
from sglang_chunkflow.simulator.step import Step
from sglang_chunkflow.tools.models.catalog import MODELS
from sglang_chunkflow.tools.plan.models import load_model

# Fixed before any sweep was measured. A case named here is never judged, in any arm, and no step
# time of another case enters the fit.
ONE_GPU = (
    "flux/batch-1/one-gpu",
    "wan-14b/832x480x5/one-gpu",
    "wan-5b/832x480x17/one-gpu",
    "hunyuan/832x480x5/one-gpu",
    "flux/batch-8/one-gpu",
    "wan-14b/832x480x33/one-gpu",
    "wan-5b/1280x704x41/one-gpu",
    "wan-5b/1280x704x81/one-gpu",
    "hunyuan/1280x720x21/one-gpu",
)
EXCHANGING = (
    "flux/batch-4/kernel",
    "wan-14b/832x480x17/copy-engine",
    "hunyuan/1280x720x9/copy-engine",
)
# Its collectives are so short that launching them sets the step.
LAUNCHING = ("wan-5b/832x480x17/kernel",)
NO_OFFLOAD = (*ONE_GPU, *EXCHANGING, *LAUNCHING)
# ChunkFlow's arm, where the host is likeliest to set its step.
FETCHING = ("wan-5b/832x480x17/one-gpu", "flux-memory/batch-1/75%")
CALIBRATION = tuple(dict.fromkeys((*NO_OFFLOAD, *FETCHING)))


def scenario_of(case: Outcome, hardware: Hardware) -> Scenario:
    """Only the link's reading is taken from the case's measurements."""
    point, shape = case.point, case.point.shape
    dit = replace(load_model(point.model).dit, depths=MODELS[point.model].split(point.blocks))
    job = Job(shape.width, shape.height, shape.frames or 1, point.batch, point.branches)
    hardware = replace(hardware, link_bytes_per_s=case.link_bytes_per_s.median)
    if point.emulated:
        hardware = replace(hardware, nvlink_bytes_per_s=None, transport=point.transport)
    return Scenario(dit, job, hardware, Split(sequence=2 if point.emulated else 1))


def chunkflow_step(case: Outcome, hardware: Hardware) -> Step:
    """From the arm's flags, as `chunkflow plan` would. What `auto` really chose is not read."""
    settings = read_settings(dict(flag.split("=", 1) for flag in case.ours.arm.flags))
    return Predictor(scenario_of(case, hardware), settings).choose().step
