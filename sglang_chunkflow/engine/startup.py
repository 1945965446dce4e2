"""A worker's start-up: before its models load, and after."""

import os
import tempfile
from pathlib import Path
from typing import Any

from sglang.multimodal_gen.runtime.entrypoints.post_training.io_struct import (
    ReleaseMemoryOccupationReqInput,
)
from sglang.multimodal_gen.runtime.platforms import current_platform

from sglang_chunkflow.engine import cpu_host, hints, plugin, stats_route, targets, versions
from sglang_chunkflow.engine.activation import activation_of
from sglang_chunkflow.engine.plugin import Original
from sglang_chunkflow.engine.rank import Rank, current_rank, set_current_rank
from sglang_chunkflow.engine.ulysses import setup
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.streaming.streamer import Streamer


def start_scheduler(
    original: Original, scheduler: Any, server_args: Any, *args: Any, **kwargs: Any
) -> None:
    activation = activation_of(server_args)
    if activation is None:
        return original(scheduler, server_args, *args, **kwargs)
    rank = Rank(server_args, activation)
    set_current_rank(rank)
    if current_platform.is_cpu():
        cpu_host.prepare(server_args)
    if activation.measured:
        plugin.install(targets.MEASURE)
    if activation.settings is not None:
        plugin.install({**targets.STREAMING, **versions.current().STREAMING})

    original(scheduler, server_args, *args, **kwargs)

    stats_route.answer_requests(rank, scheduler)
    if activation.exchange is not None:
        setup.start(rank, activation.exchange, scheduler.worker.pipeline.modules)
    if rank.streamer is None:
        return
    if not rank.streamer.models:
        raise ChunkFlowError(
            "--chunkflow found no DiT to stream. It needs a model that SGLang runs natively and "
            "can offload layer by layer, and no --component-residency that places it elsewhere."
        )
    rank.streamer.prepare()
    hints.log_hints(rank, scheduler)
    _free_on_sleep(rank.streamer, scheduler.request_handlers)


def _free_on_sleep(streamer: Streamer, handlers: dict[type, Original]) -> None:
    """SGLang's sleep passes over offloaded modules, which would leave residents behind."""
    sleep = handlers[ReleaseMemoryOccupationReqInput]

    def free_and_sleep(requests: list[Any]) -> Any:
        for model in streamer.models:
            model.close(keep_residents=False)
        return sleep(requests)

    handlers[ReleaseMemoryOccupationReqInput] = free_and_sleep


def rendezvous(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Ranks of a trial server meet in a file, as torch's TCP store listens on every interface."""
    rank = current_rank()
    if rank is None or rank.server_args.nnodes != 1:
        return original(*args, **kwargs)
    if rank.activation.measured or current_platform.is_cpu():
        path = Path(tempfile.gettempdir(), f"chunkflow-{rank.activation.token}-{os.getppid()}")
        kwargs["distributed_init_method"] = f"file://{path}"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return original(*args, **kwargs)
