"""What this machine has."""

import torch


def gpu_memory_bytes() -> int | None:
    """The first GPU's memory, or `None` without one."""
    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else None
