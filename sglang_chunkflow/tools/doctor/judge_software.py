"""Whether what is installed can serve."""

from collections.abc import Iterator

from sglang_chunkflow.integration.inspection import Hooks
from sglang_chunkflow.integration.versions import INSTALL, SUPPORTED, listed, mismatch
from sglang_chunkflow.tools.doctor.facts import Facts, Finding

_INSTALL = f"Run: {INSTALL}"
_INSTALL_PLUGIN = "In a clone of sglang-chunkflow, with SGLang's Python, run: pip install ."
_NAMES_SHOWN = 3


def _release(version: str) -> str:
    return version.partition("+")[0]


def versions(facts: Facts) -> Iterator[Finding]:
    packages, wanted = facts.software.packages, facts.software.torch_for_sglang
    found = ", ".join(f"{name} {version}" for name, version in packages.items() if version)
    yield Finding("versions", "ok", f"Python {facts.software.python}, {found}.")
    for name in (name for name, version in packages.items() if version is None):
        advice = "Run: pip install greenlet" if name == "greenlet" else _INSTALL
        if name in ("triton", "cuda-bindings") and facts.hardware and not facts.gpus:
            yield Finding("versions", "limit", f"{name} is missing, and a GPU needs it.", advice)
        else:
            yield Finding("versions", "problem", f"{name} is not installed.", advice)
    if facts.hooks:
        yield from _contract(facts.hooks)
    torch = packages["torch"]
    if torch and wanted and _release(torch) != wanted:
        message = f"SGLang asks for torch {wanted}, and this is {torch}. Its kernels may not load."
        yield Finding("versions", "limit", message, f"If the server fails, run: {INSTALL}")


def _contract(found: Hooks) -> Iterator[Finding]:
    version, nearest = found.sglang_version, found.nearest_release
    differences = mismatch(version, nearest, found.differing)
    if found.differing and listed(version):
        advice = f"ChunkFlow was tested on {nearest} unmodified. Check it with `chunkflow ab`."
        yield Finding("versions", "limit", differences, advice)
    elif found.differing:
        supported = f"ChunkFlow supports SGLang {' and '.join(SUPPORTED)}."
        yield Finding("versions", "problem", f"{supported} {differences}", _INSTALL)
    else:
        yield Finding("versions", "ok", f"All that ChunkFlow uses of SGLang is as in {nearest}.")


def hooks(facts: Facts) -> Iterator[Finding]:
    found = facts.hooks
    if found is None:
        if facts.hooks_error:
            yield Finding("hooks", "problem", f"SGLang did not load: {facts.hooks_error}", _INSTALL)
        else:
            yield Finding("hooks", "unchecked", "The hooks need SGLang.")
        return
    problems = []
    if found.entry_points == 0:
        problems.append(("SGLang cannot find the plugin's entry point.", _INSTALL_PLUGIN))
    if found.entry_points > 1:
        message = f"{found.entry_points} packages offer a plugin named chunkflow."
        problems.append((message, "Uninstall all but sglang-chunkflow."))
    if found.allowed_plugins is not None and "chunkflow" not in found.allowed_plugins:
        names = ",".join(filter(None, (*found.allowed_plugins, "chunkflow")))
        message = "SGLANG_PLUGINS leaves out chunkflow, so SGLang will not know its flags."
        problems.append((message, f"Unset it, or set SGLANG_PLUGINS={names}"))
    if found.unresolved:
        shown = list(found.unresolved.items())[:_NAMES_SHOWN]
        names = "; ".join(f"{target} ({error})" for target, error in shown)
        message = f"{len(found.unresolved)} of {found.targets} hooked names do not resolve: {names}"
        problems.append((message, f"Use an unmodified SGLang. {_INSTALL}"))
    # Any cause above also fails the load, and so does another version of SGLang.
    if found.load_error and not problems:
        problems.append((f"The plugin did not load: {found.load_error}", _INSTALL))
    yield from (Finding("hooks", "problem", *problem) for problem in problems)
    if not problems:
        message = f"SGLang loads the plugin, and all {found.targets} hooked names resolve."
        yield Finding("hooks", "ok", message)


def devices(facts: Facts) -> Iterator[Finding]:
    found = facts.hardware
    if facts.hardware_error:
        message = f"The GPU trials failed: {facts.hardware_error}"
        yield Finding("gpu", "problem", message, "Check the packages above, and `nvidia-smi`.")
    elif found is None:
        yield Finding("gpu", "unchecked", "Finding GPUs needs torch.")
    elif found.gpus:
        driver = f", driver {found.driver}" if found.driver else ""
        yield Finding("gpu", "ok", f"{len(found.gpus)} found, CUDA {found.torch_cuda}{driver}.")
        if found.kernel_error:
            message = f"The kernel that unpacks weights did not run: {found.kernel_error}"
            advice = "Triton needs a C compiler and Python's headers. Or use --chunkflow-pack off."
            yield Finding("gpu", "problem", message, advice)
    elif found.driver_gpus:
        message = f"Driver {found.driver} sees {found.driver_gpus} GPU(s), but torch can use none."
        advice = f"Check CUDA_VISIBLE_DEVICES, and that the driver runs CUDA {found.torch_cuda}."
        build = f"This torch is built without CUDA. Uninstall it, then run: {INSTALL}"
        yield Finding("gpu", "problem", message, advice if found.torch_cuda else build)
    else:
        message = "There is no NVIDIA GPU. On a CPU, ChunkFlow checks outputs but gains no speed."
        advice = "If this host has one, check `nvidia-smi`, and start containers with --gpus all."
        yield Finding("gpu", "limit", message, advice)
    for gpu in facts.gpus:
        if gpu.error:
            message = f"GPU {gpu.index} failed its trials: {gpu.error}"
            advice = "Stop what `nvidia-smi` shows on it, or hide it with CUDA_VISIBLE_DEVICES."
            usable = any(not other.error for other in facts.gpus)
            yield Finding("gpu", "limit" if usable else "problem", message, advice)
        elif gpu.free_bytes is not None and gpu.free_bytes < 0.8 * gpu.memory_bytes:
            share = f"{1 - gpu.free_bytes / gpu.memory_bytes:.0%}"
            message = f"{share} of GPU {gpu.index}'s memory is in use, so fewer weights stay on it."
            advice = "Stop what `nvidia-smi` shows on it. That may also have slowed these trials."
            yield Finding("gpu", "limit", message, advice)
