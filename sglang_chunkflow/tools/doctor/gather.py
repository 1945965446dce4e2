"""Collects the facts. It changes no setting."""

import os
import platform
import re
import shutil
from collections.abc import Callable
from importlib import metadata
from importlib.util import find_spec

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.integration.inspection import Hooks
from sglang_chunkflow.tools.doctor import system
from sglang_chunkflow.tools.doctor.facts import Facts, GpuSurvey, Software
from sglang_chunkflow.tools.doctor.probe import run_probe
from sglang_chunkflow.units import GIB, MIB, format_size

DEFAULT_PIN_BYTES = 4 * GIB
UNKNOWN_VERSION = "unknown"
_MODULES = {
    "sglang-chunkflow": "sglang_chunkflow",
    "sglang": "sglang",
    "torch": "torch",
    "triton": "triton",
    "cuda-bindings": "cuda.bindings",
    "greenlet": "greenlet",
}


def _version(package: str) -> str | None:
    try:
        if find_spec(_MODULES[package]) is None:
            return None
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # A source tree, or a build under another name.
        return UNKNOWN_VERSION
    except ImportError:
        return None


def _torch_for_sglang() -> str | None:
    try:
        requirements = "\n".join(metadata.requires("sglang") or ())
    except metadata.PackageNotFoundError:
        return None
    match = re.search(r"^torch==([\w.]+)$", requirements, re.MULTILINE)
    return match[1] if match else None


def pin_trial_bytes(asked: int | None, available: int | None) -> int:
    """Pinned pages cannot be reclaimed, so a trial must leave the host room to live."""
    if asked is None:
        return 256 * MIB if available is None else min(DEFAULT_PIN_BYTES, available // 4)
    if available is None:
        raise ChunkFlowError("This host does not say how much memory is free. Leave out --pin.")
    if asked > (most := available * 3 // 4):
        raise ChunkFlowError(
            f"--pin {format_size(asked)} could run this host out of memory. "
            f"Ask for at most {most // MIB}MiB, three quarters of what is free."
        )
    return asked


def gather(pin_bytes: int | None, announce: Callable[[str], None]) -> Facts:
    packages = {package: _version(package) for package in _MODULES}
    software = Software(
        platform.python_version(), packages, _torch_for_sglang(), bool(shutil.which("numactl"))
    )
    memory = system.read_memory()
    pin_bytes = pin_trial_bytes(pin_bytes, memory.available_bytes)
    hardware = hardware_error = hooks = hooks_error = None
    if packages["torch"]:
        announce("Measuring the GPUs.")
        hardware, hardware_error = run_probe(f"{__package__}.survey:survey", GpuSurvey, pin_bytes)
    if packages["sglang"]:
        announce("Loading SGLang to check the hooks.")
        hooks, hooks_error = run_probe(f"{Hooks.__module__}:inspect_hooks", Hooks)
    nodes = system.read_numa_nodes(os.sched_getaffinity(0))
    return Facts(software, memory, nodes, hooks, hardware, hooks_error, hardware_error)
