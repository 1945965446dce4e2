"""Notices when a model replaces a parameter that streams."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.integration.weight_sizes import local_part
from sglang_chunkflow.store.bundle import Weight


class ParameterCheck:
    """Whether a block still holds the parameters that stream for it, under any name.

    Walking its layers on every call would slow a step, so it remembers where each one was found.
    """

    def __init__(self, block: torch.nn.Module, weights: Sequence[Weight]) -> None:
        self._block = block
        self._names = {id(weight.parameter): weight.name for weight in weights}
        self._entries = self._find()

    def run(self) -> None:
        for table, key, value in self._entries:
            if table.get(key) is not value:
                self._entries = self._find()  # LoRA only moves layers into its wrappers.
                return

    def _find(self) -> list[tuple[Mapping[str, Any], str, object]]:
        """The entries of torch's tables that lead from the block to its parameters."""
        entries: list[tuple[Mapping[str, Any], str, object]] = []
        missing = dict(self._names)
        for layer in self._block.modules():
            entries += [(layer._modules, key, child) for key, child in layer._modules.items()]
            for key, parameter in layer._parameters.items():
                if parameter is not None and (held := id(local_part(parameter))) in self._names:
                    entries.append((layer._parameters, key, parameter))
                    missing.pop(held, None)
        if missing:
            raise ChunkFlowError(
                f"The model has replaced {next(iter(missing.values()))}, which ChunkFlow streams. "
                "The new weight would stay on the device, outside the memory plan. Serve this "
                "model without --chunkflow."
            )
        return entries
