"""Takes V-Major's caches out of `--chunkflow-memory` before the streamer plans with it."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from sglang.multimodal_gen.runtime.managers.forward_context import get_forward_context

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.exchange_settings import TENSORS_KEPT
from sglang_chunkflow.integration.ulysses import families
from sglang_chunkflow.planning.residency import smallest_plan
from sglang_chunkflow.runtime.streamer import Streamer
from sglang_chunkflow.units import format_size


def reserve_caches(
    streamer: Streamer, dit: torch.nn.Module, tokens: dict[bool, int], *, cfg_parallel: bool
) -> None:
    """Their size shows in the first block's arguments, and is the same on every rank.

    `tokens` has a figure for each guidance branch. They only grow, until the next request.
    """
    layers, first = families.attention_layers(dit), families.blocks_of(dit)[0]
    family, signature = families.family_of(dit), inspect.signature(first.forward)
    count_tokens = family.exchanged_tokens
    channels = sum(layer.num_heads * layer.head_size for layer in layers)

    def reserve(_: object, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        call = signature.bind(*args, **kwargs).arguments
        hidden, batch = next(iter(call.values())), get_forward_context().forward_batch
        negative = batch.is_cfg_negative
        tokens[negative] = max(tokens.get(negative, 0), count_tokens(call))
        if batch.do_classifier_free_guidance and not cfg_parallel and len(tokens) == 1:
            # Finding out when the other branch begins would cost a second plan.
            other = batch.prompt_embeds if negative else batch.negative_prompt_embeds
            tokens[not negative] = family.foresee_tokens(call, other)
        nbytes = TENSORS_KEPT * len(hidden) * sum(tokens.values()) * channels * hidden.itemsize
        if streamer.request.run is None or nbytes != streamer.planner.reserved_bytes:
            _check_room(streamer, nbytes)
            streamer.reserve(nbytes)

    first.register_forward_pre_hook(reserve, with_kwargs=True, prepend=True)


def _check_room(streamer: Streamer, nbytes: int) -> None:
    settings = streamer.settings
    blocks = max(smallest_plan(m.sizes, settings.resident).device_bytes for m in streamer.models)
    needed = streamer.planner.fixed_bytes + blocks + nbytes
    if settings.memory is not None and needed > settings.memory:
        raise ChunkFlowError(
            f"v-major's caches take {format_size(nbytes)} for this request, which needs "
            f"--chunkflow-memory {format_size(needed)}, not {format_size(settings.memory)}. Raise "
            "that, ask for a smaller output, or leave v-major out."
        )
