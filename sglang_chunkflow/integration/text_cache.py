"""Wan's keys and values of the prompt, which SGLang caches only without offload.

It projects them for every block before the first one runs, when streamed weights are not there.
Here each block projects its own, in its first call.
"""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from sglang_chunkflow.fetch.text_kv_cache import LazyKV
from sglang_chunkflow.integration import lora, targets
from sglang_chunkflow.integration.plugin import Original


def _is_plain_wan(model: Any) -> bool:
    """Variants and adapters of these classes may read the weights in ways of their own."""
    wan = sys.modules.get(targets.WAN_MODULE)
    if wan is None or not isinstance(model, wan.WanTransformer3DModel):
        return False
    return (
        model._plain_blocks()
        and all(type(block.attn2) is wan.WanT2VCrossAttention for block in model.blocks)
        and all(type(lora.base_of(p)) is wan.ColumnParallelLinear for p in _projections(model))
    )


def _projections(model: Any) -> Iterator[Any]:
    for block in model.blocks:
        yield from (block.attn2.to_k, block.attn2.to_v)


def cacheable_weights(model: Any) -> set[str]:
    weights = {id(layer.weight) for layer in _projections(model)} if _is_plain_wan(model) else ()
    return {name for name, parameter in model.named_parameters() if id(parameter) in weights}


def text_kvs(original: Original, model: Any, source: object, context: torch.Tensor) -> Any:
    managers = model.layerwise_offload_managers
    cache = getattr(managers[0], "text_cache", None) if managers else None
    if cache is None:
        return original(model, source, context)
    is_plain = isinstance(source, torch.Tensor) and _is_plain_wan(model)
    # A request may scale a dynamic adapter differently in each step.
    if not is_plain or any(map(lora.is_dynamic, _projections(model))):
        cache.wanted_bytes = 0
        return None
    attentions = [block.attn2 for block in model.blocks]
    width = attentions[0].local_num_heads * attentions[0].head_dim
    cache.wanted_bytes = 2 * len(attentions) * context.nbytes // context.shape[-1] * width
    return [
        LazyKV(cache, source, index, partial(attention.project_context_kv, context))
        for index, attention in enumerate(attentions)
    ]
