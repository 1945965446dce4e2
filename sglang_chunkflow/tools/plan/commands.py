"""The flags of `sglang serve` for each way to serve."""

import shlex
from collections.abc import Sequence

from sglang_chunkflow.simulator.host import HostStore
from sglang_chunkflow.simulator.options import Option
from sglang_chunkflow.simulator.request import Run
from sglang_chunkflow.simulator.scenario import Scenario, default_split
from sglang_chunkflow.units import MIB

_RESIDENT_DIT = ["--dit-layerwise-offload", "false", "--dit-cpu-offload", "false"]


def command(flags: Sequence[str]) -> str:
    return shlex.join(["sglang", "serve", *flags])


def _gpu_flags(scenario: Scenario) -> list[str]:
    split, hosts, replicas = scenario.split, scenario.hardware.hosts, scenario.hardware.replicas
    gpus = replicas * split.gpus
    flags = ["--num-gpus", str(gpus)] * (gpus > 1) + ["--dp-size", str(replicas)] * (replicas > 1)
    if hosts > 1:
        flags += ["--nnodes", str(hosts), "--node-rank", "RANK", "--dist-init-addr", "HOST:PORT"]
    return flags + ([] if split == default_split(scenario.dit, split.gpus) else split.flags)


def host_cap(host: HostStore) -> dict[str, str]:
    """The flag and its value, where the server's own reserve would be too small."""
    if host.advised_cap is None or host.advised_cap < host.least_cap:
        return {}
    return {"--chunkflow-host-memory": f"{host.advised_cap // MIB}MiB"}


def chunkflow_flags(option: Option, given: Sequence[str] = ()) -> list[str]:
    """`given` are the user's own, as pairs of a flag and its value."""
    values = dict(zip(given[::2], given[1::2], strict=True)) | host_cap(option.predictor.host)
    own = [part for pair in values.items() for part in pair]
    return [*_gpu_flags(option.scenario), "--chunkflow", *option.flags, *own]


def stock_flags(run: Run) -> list[str]:
    share = run.resident_share
    encoders = "text_encoder" + ",image_encoder" * bool(run.scenario.dit.image_tokens)
    if share == 1:
        return [*_RESIDENT_DIT, "--layerwise-offload-components", encoders]
    flags = ["--layerwise-offload-components", f"dit,{encoders}"]
    if share:
        flags += ["--dit-layerwise-resident-layers", f"{share:g}"]
        flags += ["--dit-layerwise-residency-policy", "strided"]
        flags += ["--dit-layerwise-residency-lifetime", "permanent"]
    return flags


def way_flags(run: Run, option: Option, given: Sequence[str]) -> list[str]:
    if run.way == "chunkflow":
        return chunkflow_flags(option, given)
    if run.way == "stock":
        return [*_gpu_flags(run.scenario), *stock_flags(run)]
    return [*_gpu_flags(run.scenario), *_RESIDENT_DIT, "--performance-mode", "speed"]
