"""What a benchmark needs of the machine."""

from importlib.util import find_spec

from sglang_chunkflow.errors import ChunkFlowError


def require_gpu(without: str = "") -> None:
    """`without` names the options that need none."""
    import torch

    if not torch.cuda.is_available():
        advice = f" Without one, use {without}." if without else ""
        raise ChunkFlowError(f"Measuring needs a GPU.{advice}")


def require_package(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise ChunkFlowError(f"{purpose} needs {package}. Run: pip install {package}")
