"""After a pipeline has failed: gives its memory back, and runs it again if it had too little."""

import gc
import logging
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from sglang.multimodal_gen.runtime.distributed import get_replica_group

from sglang_chunkflow.errors import ChunkFlowError, says_out_of_memory
from sglang_chunkflow.fetch.shard_group import gather_objects
from sglang_chunkflow.integration import causal_vae, gpu_cap
from sglang_chunkflow.integration.plugin import Original
from sglang_chunkflow.integration.worker import Worker, current_worker
from sglang_chunkflow.runtime.streamer import Streamer
from sglang_chunkflow.units import format_size

logger = logging.getLogger(__name__)

# torch takes a cap as a share of the card, which rounds.
_NEARLY = 0.999
_RAN_OUT = "This request ran out of memory on the GPU."


class _Snapshot:
    """Requests as they were before the stages, which fill them in and change their parameters."""

    def __init__(self, requests: Sequence[Any]) -> None:
        holders = (holder for r in requests for holder in (r, r.sampling_params))
        self._saved = [(holder, _copied(vars(holder))) for holder in holders if holder is not None]

    def restore(self) -> None:
        for holder, fields in self._saved:
            vars(holder).clear()
            vars(holder).update(_copied(fields))


def _copied(value: Any) -> Any:
    """Stages fill containers and draw from generators in place. Anything else they replace."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(_copied, value))
    return value.clone_state() if isinstance(value, torch.Generator) else value


def execute(
    original: Original, executor: Any, stages: Sequence[Any], batch: Any, server_args: Any
) -> Any:
    """`batch` is one request, or a list of them."""
    worker, requests = current_worker(), batch if isinstance(batch, list) else [batch]
    # A realtime session's chunks build on each other, through the very caches that would go.
    if worker is None or worker.streamer is None or requests[0].session is not None:
        return original(executor, stages, batch, server_args)
    streamer, snapshot = worker.streamer, _Snapshot(requests)
    pipeline = executor.component_residency_manager.pipeline
    # Ranks may share the decoding out, and must not refuse alone.
    may_refuse = worker.replica_size == 1 and not requests[0].is_warmup
    may_retry = not requests[0].is_warmup  # SGLang's warm-up finds out what fits by failing.
    has_previews = any(getattr(r.sampling_params, "preview_interval", 0) for r in requests)
    while True:
        if may_refuse and not streamer.request.had_company:  # Alone, it will have more room.
            may_refuse = False
            needs = causal_vae.decoding_bytes(pipeline.modules, requests[0], server_args)
            _require_room_to_decode(streamer, *needs)
        output = error = None
        streamer.request.may_spoil = may_retry and not has_previews
        try:
            output = original(executor, stages, batch, server_args)
        except Exception as raised:
            error = raised
        request = streamer.request
        ran_out = request.is_spoilt or any(map(_is_out_of_memory, _with_causes(error)))
        request.ran_out = ran_out
        ranks = _ranks_that_say(worker, ran_out and may_retry and streamer.could_use_less)
        if error is None and not ranks:
            return output
        _remove_files(output)
        del output
        snapshot.restore()
        _drop_intermediates(pipeline, error)
        if error is not None and not ranks:
            if ran_out and may_retry:
                collect_garbage()
                error.args = (f"{_RAN_OUT} {_explain_shortage(streamer)} {error}",)
            raise error
        logger.warning(
            "ChunkFlow runs this request again %s, as rank %s ran out of memory.%s",
            "in slices" if streamer.request.at_minimum else "with the least weights",
            ", ".join(map(str, ranks)),
            " Lower --chunkflow-resident, or leave it out." if streamer.settings.resident else "",
        )
        if worker.dispatcher:
            worker.dispatcher.wait_until_alone()
        gpu_cap.avoid_gaps(worker)
        collect_garbage()  # Or the next attempt would measure its stages from too high a level.
        streamer.retry_request()
        if worker.exchange:
            worker.exchange.begin_request()
        torch.cuda.empty_cache()


def collect_garbage() -> None:
    """SGLang turns the collector off during requests, and a traceback is a cycle."""
    gc.collect()
    torch.cuda.empty_cache()


def _require_room_to_decode(streamer: Streamer, least_bytes: int, usual_bytes: int) -> None:
    """Or it would fail only after all of its steps."""
    if least_bytes and least_bytes > streamer.memory.reach_bytes():
        shortage = _explain_shortage(streamer, usual_bytes)
        raise ChunkFlowError(f"This request's VAE would run out of memory on the GPU. {shortage}")


def _explain_shortage(streamer: Streamer, stage_bytes: int | None = None) -> str:
    (limit, needed), settings = streamer.shortage(stage_bytes), streamer.settings
    is_capped = settings.gpu_memory is not None and limit > _NEARLY * settings.gpu_memory
    has = format_size(settings.gpu_memory or 0 if is_capped else limit)
    if needed is not None and needed > limit:
        cause = f"It needs about {format_size(needed)}, and it has {has}"
    else:
        cause = f"It needs more than {has}"
    fixes = ["Ask for less", "raise --chunkflow-gpu-memory" if is_capped else "free some"]
    if settings.slicing is False:
        fixes.append("leave out --chunkflow-slice off")
    return f"{cause}. {', or '.join(fixes)}."


def _with_causes(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or says_out_of_memory(str(error))


def _ranks_that_say(worker: Worker, yes: bool) -> list[int]:
    """The stall monitor has seen to it that all of them get here, and in step."""
    if worker.monitor is None:  # A replica's only rank, or one that is still starting.
        return [0] if yes and worker.replica_size == 1 else []
    answers = gather_objects(yes, get_replica_group().cpu_group)
    return [rank for rank, answer in enumerate(answers) if answer]


def _remove_files(output: Any) -> None:
    """A decoding stage may have written one, from another rank's spoilt values."""
    for each in output if isinstance(output, list) else [output]:
        for path in getattr(each, "output_file_paths", None) or ():
            Path(path).unlink(missing_ok=True)


def _drop_intermediates(pipeline: Any, error: BaseException | None) -> None:
    """Those in the frames that it left, and in a causal VAE's cache, which only success clears."""
    for cause in _with_causes(error):
        traceback.clear_frames(cause.__traceback__)
    for module in pipeline.modules.values():
        if hasattr(module, "_feat_map") or hasattr(module, "_enc_feat_map"):
            module.clear_cache()
