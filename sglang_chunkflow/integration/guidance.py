"""Runs the guidance branches of SGLang's common denoising stage in lockstep."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from enum import Enum
from functools import cache, partial
from numbers import Number
from typing import Any

import torch
from greenlet import getcurrent
from sglang.multimodal_gen.runtime.distributed import cfg_parallel_utils, parallel_state
from sglang.multimodal_gen.runtime.distributed.cfg_policy import CFGPolicy
from sglang.multimodal_gen.runtime.managers import forward_context

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.integration.plugin import Original
from sglang_chunkflow.integration.worker import current_worker
from sglang_chunkflow.runtime.lockstep import Lockstep

logger = logging.getLogger(__name__)

_PLAIN = (torch.Tensor, torch.dtype, torch.device, Number, str, Enum, type(None))
_signature = cache(inspect.signature)


def predict_with_cfg(original: Original, stage: Any, *args: Any, **kwargs: Any) -> Any:
    worker = current_worker()
    if worker is None or worker.streamer is None:
        return original(stage, *args, **kwargs)
    streamer = worker.streamer
    call = _signature(original).bind(stage, *args, **kwargs).arguments
    branches = _local_branches(call)
    if len(branches) < 2 or not _may_share(stage, call, streamer.settings.lockstep):
        with streamer.guided(len(branches), None):
            return original(stage, *args, **kwargs)

    lockstep = Lockstep(streamer.device, _SharedState(call, branches).set_aside)
    predict, outputs = stage._predict_noise, {}

    def record(**arguments: Any) -> Any:
        outputs[getcurrent()] = predict(**arguments)
        return outputs[getcurrent()]

    def run_pass(branch: Any) -> Any:
        original(stage, **_for_one_branch(call, branch))
        return outputs.pop(getcurrent())

    with streamer.guided(len(branches), lockstep), _predicting_with(stage, record):
        ready = iter(lockstep.run([partial(run_pass, branch) for branch in branches]))
    # SGLang's own code now asks for these passes in turn, and gates and combines them as ever.
    with _predicting_with(stage, lambda **_: next(ready)):
        return original(stage, *args, **kwargs)


@contextmanager
def _predicting_with(stage: Any, predict: Callable[..., Any]) -> Iterator[None]:
    stage._predict_noise = predict
    try:
        yield
    finally:
        del stage._predict_noise


def _for_one_branch(call: Mapping[str, Any], branch: Any) -> dict[str, Any]:
    """The arguments with which SGLang runs just this pass, here, and leaves it as it is."""
    server_args = call["server_args"]
    if server_args.enable_cfg_parallel:
        server_args = copy(server_args)
        vars(server_args)["enable_cfg_parallel"] = False
    alone = {"cfg_policy": CFGPolicy([branch]), "cfg_gate_state": None, "server_args": server_args}
    return {name: value for name, value in call.items() if name != "self"} | alone


def _local_branches(call: Mapping[str, Any]) -> Sequence[Any]:
    branches = call["cfg_policy"].branches
    if not call["server_args"].enable_cfg_parallel:
        return branches
    ranks = parallel_state.get_classifier_free_guidance_world_size()
    dealt = cfg_parallel_utils.dispatch_branches(len(branches), ranks)
    return [branches[i] for i in dealt[parallel_state.get_classifier_free_guidance_rank()]]


def _may_share(stage: Any, call: Mapping[str, Any], wanted: bool | None) -> bool:
    if wanted is False or _gate_may_skip_a_branch(call):
        return False
    feature = _stateful_feature(stage, call["batch"]) or _hidden_state(call)
    if feature and wanted:
        raise ChunkFlowError(
            f"--chunkflow-lockstep on cannot be used with {feature}, which may carry state from "
            "one guidance branch to the next. Do without it, or use --chunkflow-lockstep auto."
        )
    if feature:
        _say_once(feature)
    return feature is None


def _gate_may_skip_a_branch(call: Mapping[str, Any]) -> bool:
    gate = call["cfg_gate_state"]
    return bool(
        gate
        and gate["active"]
        and call["timestep_index"] >= gate["gate_step"]
        and gate["delta"] is not None
        and gate["model_id"] == id(call["current_model"])
    )


def _stateful_feature(stage: Any, batch: Any) -> str | None:
    if stage._cache_dit_enabled:
        return "cache-dit"
    if batch.enable_teacache:
        return "TeaCache"
    if batch.enable_spectrum:
        return "Spectrum"
    if stage.attn_backend is not None and stage.attn_backend.get_enum().is_sparse:
        return "sparse attention"
    return None


def _hidden_state(call: Mapping[str, Any]) -> str | None:
    """State that `_SharedState` cannot swap, as it lies in a shared argument or in a submodule."""
    arguments: list[Mapping[str, Any]] = [branch.kwargs for branch in call["cfg_policy"].branches]
    for name, value in arguments[0].items():
        if _may_hold_state(value) and any(other.get(name) is value for other in arguments[1:]):
            return f"the model's `{name}`"
    # SGLang's own DiTs keep nothing in their submodules but each block's caches, which the
    # branches still reach in the same order. torch's wrappers say nothing of a model's origin.
    kind = next(k for k in type(call["current_model"]).__mro__ if not _is_from(k, "torch"))
    return None if _is_from(kind, "sglang") else f"{kind.__name__}, a model from outside SGLang"


def _is_from(kind: type, package: str) -> bool:
    return kind.__module__.partition(".")[0] == package


def _may_hold_state(value: object) -> bool:
    if isinstance(value, list):  # Some are long, and each holds one kind of thing.
        return any(map(_may_hold_state, value[:1]))
    if isinstance(value, tuple):
        return any(map(_may_hold_state, value))
    return not isinstance(value, _PLAIN)


@cache
def _say_once(feature: str) -> None:
    logger.warning(
        "ChunkFlow runs guidance branches in turn, fetching each block for each, in requests that "
        "use %s: it may carry state from one branch to the next.",
        feature,
    )


class _SharedState:
    """What a pass keeps outside its stack: the forward context, and marks on batch and model."""

    def __init__(self, call: Mapping[str, Any], branches: Sequence[Any]) -> None:
        self._batch, self._branches = call["batch"], branches
        self._outer_context = forward_context._forward_context
        self._attributes = vars(call["current_model"])
        self._at_start = dict(self._attributes)
        self._changed: set[str] = set()

    @contextmanager
    def set_aside(self, index: int) -> Iterator[None]:
        context, own, at_start = (
            forward_context._forward_context,
            dict(self._attributes),
            self._at_start,
        )
        self._changed.update(
            k for k, value in own.items() if at_start.get(k, at_start) is not value
        )
        forward_context._forward_context = self._outer_context
        try:
            yield
        finally:
            forward_context._forward_context = context
            self._branches[index].configure_batch(self._batch)
            self._attributes.update((name, own[name]) for name in self._changed & own.keys())
