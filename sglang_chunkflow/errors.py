"""The one exception that users are meant to read."""

import re


class ChunkFlowError(ValueError):
    """A request that cannot be met. The message names the cause and the fix."""


def says_out_of_memory(message: str) -> bool:
    """In the words of torch, the CUDA driver, cuBLAS or cuDNN."""
    words = r"out[ _]?of[ _]?memory|can't allocate memory|alloc(ation)?_failed"
    return bool(re.search(words, message, re.IGNORECASE))
