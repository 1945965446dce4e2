"""What particular DiTs do with their blocks' weights, besides calling the blocks."""

from collections.abc import Iterator, Sequence

import torch

from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.streaming import outside_use

# Layers go by their class's name, since importing every model would slow start-up.
# A method that the model calls before its first block, and the children that it reads.
_READ_AHEAD = {
    "HeliosCrossAttention": ("project_kv", ("to_k", "to_v", "norm_k")),
    "LingBotWorldCamConditioner": (
        "compute_scale_shift",
        ("cam_injector", "cam_scale_layer", "cam_shift_layer"),
    ),
}
# A method that a stage calls in place of the block.
_OTHER_FORWARD = {"SanaWMBlock": "forward_long"}
# SGLang fuses this norm only if its few kilobytes are contiguous, which no placeholder is.
_KEPT = ("LingBotVideoRMSNorm",)
# Its stage runs the layers inside each block by itself.
_NEVER_CALLS_BLOCKS = "OfficialDiffusersLTX2RefinerModule"


def check(model: torch.nn.Module) -> None:
    if type(model).__name__ == _NEVER_CALLS_BLOCKS:
        raise ChunkFlowError(
            "SANA-WM's refiner never calls its blocks, so they cannot be streamed. Add "
            "--component-residency transformer_2=component-offload."
        )


def kept_parameters(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Those that must stay on the device."""
    for layer in model.modules():
        if type(layer).__name__ in _KEPT:
            yield from layer.parameters()


def keep_fp8_weights(model: torch.nn.Module) -> None:
    """Ideogram 4's layers would swap each FP8 weight for a lasting BF16 one on the device.

    Told that the matter is settled, they convert it in every call, which gives the same bits.
    """
    for layer in model.modules():
        if "_fp8_dequant_decided" in vars(layer):
            vars(layer)["_fp8_dequant_decided"] = True


def adapt_blocks(blocks: Sequence[torch.nn.Module], device: Device) -> None:
    for block in blocks:
        outside_use.guard_moves(block)
        if method := _OTHER_FORWARD.get(type(block).__name__):
            outside_use.stream_method(block, method)
        for layer in block.modules():
            if read := _READ_AHEAD.get(type(layer).__name__):
                outside_use.lend_weights(layer, *read, device)
