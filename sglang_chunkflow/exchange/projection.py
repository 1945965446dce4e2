"""Takes V out of a fused projection, so that it can leave before the rest is computed."""

import logging
from collections.abc import Callable, Hashable, Sequence

import torch

from sglang_chunkflow.planning.lru import get_or_add
from sglang_chunkflow.stats import GemmSplit

logger = logging.getLogger(__name__)

Linear = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

# The parts of a fused projection are Q and K together, then V, then whatever else it holds.
VALUE = 1
_SHAPES_KEPT = 256


class Splitter:
    """Computes V apart from a fused projection, where that changes no bit.

    A GEMM library picks its kernel by shape, and kernels may add up in different orders. So each
    shape is computed both ways when it is first seen, and stays fused if a bit differs. Ranks need
    not agree, as their collectives are the same either way.
    """

    def __init__(self, linear: Linear) -> None:
        self._linear = linear
        self._trials: dict[Hashable, GemmSplit] = {}

    @property
    def trials(self) -> list[GemmSplit]:
        return list(self._trials.values())

    def project(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor,
        widths: Sequence[int],
        send: Callable[[torch.Tensor], None],
    ) -> list[torch.Tensor]:
        """The output in parts of these `widths`. `send` gets V as soon as there is one."""
        widths = list(widths)
        parts = list(zip(weight.split(widths), bias.split(widths), strict=True))
        key = x.shape, x.stride(), x.dtype, weight.dtype, *widths
        trial = self._trials.get(key) or self._try(x, self._linear(x, weight, bias), parts)
        if get_or_add(self._trials, key, trial, _SHAPES_KEPT).changed_share:
            outputs = self._linear(x, weight, bias).split(widths, dim=-1)
            send(outputs[VALUE])
            return list(outputs)
        send(value := self._linear(x, *parts[VALUE]))
        return [value if i == VALUE else self._linear(x, *part) for i, part in enumerate(parts)]

    def _try(
        self,
        x: torch.Tensor,
        fused: torch.Tensor,
        parts: Sequence[tuple[torch.Tensor, torch.Tensor]],
    ) -> GemmSplit:
        changed, largest = 0, 0.0
        wanted = fused.split([len(bias) for _, bias in parts], dim=-1)
        for part, expected in zip(parts, wanted, strict=True):
            output = self._linear(x, *part)
            if not torch.equal(output, expected):
                changed += int(torch.count_nonzero(output != expected))
                largest = max(largest, float(output.sub_(expected).nan_to_num_().abs_().max()))
        rows, outputs = x.shape[:-1].numel(), fused.shape[-1]
        trial = GemmSplit(rows, x.shape[-1], outputs, changed / fused.numel(), largest)
        if changed:
            logger.warning(
                "ChunkFlow keeps a fused %dx%dx%d projection whole, as taking V out of it changes "
                "%.2g%% of its values, by up to %.2g. There V's exchange overlaps only norm and "
                "RoPE.",
                *(rows, trial.inputs, outputs, 100 * trial.changed_share, largest),
            )
        return trial
