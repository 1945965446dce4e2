"""A preset's whole pipeline on one GPU, for the simulator."""

from dataclasses import replace

from sglang_chunkflow.simulator.hardware import find_card
from sglang_chunkflow.simulator.scenario import Scenario, Split
from sglang_chunkflow.tools.plan.models import preset

H100 = find_card("h100-sxm")


def scenario_of(name, job, hardware=H100, **changes):
    model = preset(name)
    return Scenario(replace(model.dit, **changes), job, hardware, Split(), parts=model.parts)
