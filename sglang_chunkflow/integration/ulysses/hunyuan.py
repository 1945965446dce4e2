"""HunyuanVideo projects Q, K and V in one GEMM, in single-stream blocks with the MLP's input.

Each block is one function, so for the length of a call its fused layers are shadowed by ours.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

import torch
from sglang.multimodal_gen.runtime.distributed import parallel_state
from sglang.multimodal_gen.runtime.layers import linear

from sglang_chunkflow.integration.plugin import Original
from sglang_chunkflow.integration.ulysses.state import ExchangeState, say_unsplit, v_first_state

Send = Callable[[torch.Tensor], None]

_signature = cache(inspect.signature)


def exchanged_tokens(call: Mapping[str, Any]) -> int:
    return max(call.get("seq_lens") or [call["img"].shape[1]])


def foresee_tokens(call: Mapping[str, Any], prompt_embeds: Sequence[torch.Tensor]) -> int:
    """The ranks share the text, unless there is too little to go round."""
    text, ranks = prompt_embeds[0].shape[1], parallel_state.get_sp_world_size()
    return call["img"].shape[1] + (math.ceil(text / ranks) if text >= ranks else 0)


@dataclass(frozen=True)
class _Parts:
    """Stands in for a fused output, since joining the parts would copy them all.

    It answers the few operations with which a block takes that output apart, and no others.
    """

    qkv: Sequence[torch.Tensor]
    rest: Sequence[torch.Tensor]

    @property
    def shape(self) -> torch.Size:
        return self.qkv[0].shape[:2]

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any, kwargs: Any = None) -> Any:
        return (args[0], *args[0].rest) if function is torch.split else NotImplemented

    def view(self, batch: int, tokens: int, _: int, heads: int, width: int) -> Self:
        return replace(self, qkv=[part.view(batch, tokens, heads, width) for part in self.qkv])

    def __getitem__(self, index: tuple[slice, slice, int]) -> torch.Tensor:
        return self.qkv[index[2]]


def _project(state: ExchangeState, layer: Any, width: int, send: Send, x: torch.Tensor) -> Any:
    is_plain = type(layer) is linear.MergedColumnParallelLinear
    if not (is_plain and type(layer.quant_method) is linear.UnquantizedLinearMethod):
        say_unsplit("HunyuanVideo's fused projections under LoRA or quantisation")
        output, bias = layer(x)
        send(output[..., 2 * width : 3 * width])
        return output, bias
    widths = [n for n in (2 * width, width, len(layer.bias) - 3 * width) if n]
    pair, value, *rest = state.splitter.project(x, layer.weight, layer.bias, widths, send)
    return _Parts([*pair.chunk(2, dim=-1), value], rest), None


@contextmanager
def _sending(state: ExchangeState, block: Any, sends: Mapping[str, Send]) -> Iterator[None]:
    """The layers with these names hand their V on as soon as they have it."""
    width = block.attn.num_heads * block.attn.head_size
    for name, send in sends.items():
        vars(block)[name] = partial(_project, state, getattr(block, name), width, send)
    try:
        yield
    finally:
        for name in sends:
            del vars(block)[name]


def double_block(original: Original, block: Any, *args: Any, **kwargs: Any) -> Any:
    state = v_first_state()
    if state is None:
        return original(block, *args, **kwargs)
    call = _signature(original).bind(block, *args, **kwargs).arguments
    sends: dict[str, Send] = {"img_attn_qkv": partial(state.send_early, block.attn)}
    if call.get("txt_is_sharded"):
        lengths = [joint - call["img"].shape[1] for joint in call["seq_lens"]]
        sends["txt_attn_qkv"] = partial(state.send_early, block.attn, lengths=lengths)
    with _sending(state, block, sends):
        return original(block, *args, **kwargs)


def single_block(original: Original, block: Any, *args: Any, **kwargs: Any) -> Any:
    state = v_first_state()
    if state is None:
        return original(block, *args, **kwargs)
    call = _signature(original).bind(block, *args, **kwargs).arguments

    def send(value: torch.Tensor) -> None:
        if call.get("txt_is_sharded"):
            state.send_early(block.attn, value, call["seq_lens"])
        else:
            state.send_early(block.attn, value[:, : -call["txt_len"]])

    with _sending(state, block, {"linear1": send}):
        return original(block, *args, **kwargs)
