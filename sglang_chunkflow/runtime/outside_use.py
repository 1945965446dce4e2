"""Serves code that touches a block's weights without calling the block."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.runtime.weight_editor import WeightHandle, handle_of
from sglang_chunkflow.store.binding import bind, is_placeholder, unbind


def _streamed(parameter: torch.Tensor) -> WeightHandle | None:
    handle = handle_of(parameter)
    return None if handle is None or handle.editor.is_loaded else handle


def stream_method(block: torch.nn.Module, name: str) -> None:
    """Make another of the block's methods go through its hooks, as `forward` does."""
    method = getattr(block, name)

    def through_hooks(*args: Any, **kwargs: Any) -> Any:
        vars(block)["forward"] = method
        try:
            return block(*args, **kwargs)
        finally:
            vars(block).pop("forward", None)  # Another guidance branch may have done so.

    setattr(block, name, through_hooks)


def lend_weights(
    layer: torch.nn.Module, name: str, children: Sequence[str], device: Device
) -> None:
    """Copy the children's weights to the device for each call of a method of `layer`.

    Streaming the block would fetch all the rest too, and size the run by this call's inputs.
    """
    method = getattr(layer, name)

    def with_weights(*args: Any, **kwargs: Any) -> Any:
        parameters = (p for child in children for p in layer.get_submodule(child).parameters())
        handles = [handle for p in parameters if is_placeholder(p) and (handle := _streamed(p))]
        lent = []
        try:
            for handle in handles:
                handle.editor.commit()
                stored = handle.editor.model.blocks[handle.block].holder(handle.name)
                lent.append(stored.bundle.weight(handle.name))
                with torch.inference_mode(False):
                    bind(lent[-1:], [stored.read(handle.name, device)])
            return method(*args, **kwargs)
        finally:
            unbind(lent, device.torch_device)

    setattr(layer, name, with_weights)


def guard_moves(block: torch.nn.Module) -> None:
    """`Module.to` passes over streamed weights. It would copy each placeholder out to full size."""
    apply = block._apply

    def apply_to_the_rest(change: Callable[[torch.Tensor], torch.Tensor], **options: Any) -> Any:
        def unless_streamed(tensor: torch.Tensor) -> torch.Tensor:
            if (handle := _streamed(tensor)) is None:
                return change(tensor)
            wanted = change(tensor.new_empty([0] * tensor.ndim)).dtype
            if wanted != tensor.dtype:
                raise ChunkFlowError(
                    f"ChunkFlow streams {handle.name} as {tensor.dtype}, and cannot convert it to "
                    f"{wanted}. Load the model in that type with --dit-precision."
                )
            return tensor

        return apply(unless_streamed, **options)

    vars(block)["_apply"] = apply_to_the_rest
