"""Keeps the ranks of one replica in step through failures, and apart from other replicas."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from sglang.multimodal_gen.runtime.distributed import get_replica_group
from sglang.multimodal_gen.runtime.pipelines_core.stages.base import StageParallelismType

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.fetch.shard_group import gather_objects
from sglang_chunkflow.integration import siblings
from sglang_chunkflow.integration.plugin import Original
from sglang_chunkflow.integration.worker import Worker, current_worker

_MAIN = StageParallelismType.MAIN_RANK_ONLY
_MAIN_THEN_SEND = StageParallelismType.MAIN_RANK_ONLY_AND_SEND_TO_OTHERS


def _worker() -> Worker:
    worker = current_worker()
    assert worker is not None, "only workers have these hooks"
    return worker


def barrier(original: Original, *args: Any, **kwargs: Any) -> Any:
    """SGLang's span every replica, though no two replicas take a request at the same time."""
    if args or kwargs:
        return original(*args, **kwargs)
    if causes := _meet(None):
        raise RuntimeError(f"Another rank failed: {causes[0]}")
    return None


def fail_barrier(error: Exception) -> None:
    """Stands in for the barrier that this rank will not reach, where the others then raise."""
    _meet(repr(error))


def _meet(cause: str | None) -> list[str]:
    return [other for other in gather_objects(cause, get_replica_group().cpu_group) if other]


def event_loop(original: Original, scheduler: Any) -> None:
    worker = _worker()
    worker.monitor = siblings.stall_monitor(worker.device)
    try:
        original(scheduler)
    finally:
        if worker.monitor:
            worker.monitor.close()


def receive(original: Original, scheduler: Any) -> Any:
    if monitor := _worker().monitor:
        monitor.begin_round()
    return original(scheduler)


def reply(original: Original, scheduler: Any, item: Any, output_batch: Any) -> None:
    """Every rank comes here after every kind of request, though only one has a client."""
    if output_batch.error and (monitor := _worker().monitor):
        monitor.fail(output_batch.error)
    original(scheduler, item, output_batch)


def run_stages(
    original: Original,
    executor: Any,
    stages: Sequence[Any],
    batch: Any,
    server_args: Any,
    run_stage: Callable[[Any, Any], Any],
) -> Any:
    kinds = {stage.parallelism_type_for(batch) for stage in stages}
    # With CFG parallel, the main rank is a whole branch, whose ranks still meet inside blocks.
    lone_kinds = set() if server_args.enable_cfg_parallel else kinds & {_MAIN, _MAIN_THEN_SEND}
    if server_args.dp_size > 1 and (lone_kinds or _MAIN_THEN_SEND in kinds):
        raise ChunkFlowError(
            "This pipeline has a stage that SGLang runs on the first replica alone, so it cannot "
            "serve with --dp-size. Start one server for each replica."
        )
    monitor, streamer = _worker().monitor, _worker().streamer
    if monitor is None:
        return original(executor, stages, batch, server_args, run_stage)

    def run_itself(stage: Any, batch: Any) -> Any:
        try:
            return run_stage(stage, batch)
        except Exception as error:
            monitor.fail(error)  # Before the stage's clean-up, which may wait for the other ranks.
            raise

    # Around the stage and the moves of its components, which may run out of memory too.
    run_with_moves = executor._run_stage_with_executor_hooks

    def run(stage: Any, index: int, batch: Any, *rest: Any) -> Any:
        kind = stage.parallelism_type_for(batch)
        try:
            with streamer.alone() if streamer and kind in lone_kinds else nullcontext():
                batch = run_with_moves(stage, index, batch, *rest)
            if streamer and lone_kinds:  # No run may reach from a joint stage into a lone one.
                streamer.end_run()
        except Exception as error:
            monitor.fail(error)
            if kind is _MAIN:
                fail_barrier(error)
            raise
        return batch

    executor._run_stage_with_executor_hooks = run
    try:
        return original(executor, stages, batch, server_args, run_itself)
    except Exception as error:
        monitor.fail(error)
        if isinstance(error, torch.OutOfMemoryError):
            # SGLang ends a worker for this type, not knowing whether the ranks are in step.
            raise RuntimeError(f"Rank {dist.get_rank()} is out of memory: {error}") from error
        raise
    finally:
        del executor._run_stage_with_executor_hooks
        monitor.end_run()
