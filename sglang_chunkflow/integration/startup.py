"""A worker's start-up: before its models load, and after."""

from typing import Any

from sglang.multimodal_gen.runtime.entrypoints.post_training.io_struct import (
    ReleaseMemoryOccupationReqInput,
)
from sglang.multimodal_gen.runtime.platforms import current_platform

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.integration import cpu_host, hints, plugin, stats, targets, versions
from sglang_chunkflow.integration.activation import activation_of
from sglang_chunkflow.integration.plugin import Original
from sglang_chunkflow.integration.ulysses import setup
from sglang_chunkflow.integration.worker import Worker, set_current_worker
from sglang_chunkflow.runtime.streamer import Streamer


def start_scheduler(
    original: Original, scheduler: Any, server_args: Any, *args: Any, **kwargs: Any
) -> None:
    activation = activation_of(server_args)
    if activation is None:
        return original(scheduler, server_args, *args, **kwargs)
    rank = Worker(server_args, activation)
    set_current_worker(rank)
    if current_platform.is_cpu():
        cpu_host.prepare(server_args)
    if activation.measured:
        plugin.install(targets.MEASURE)
    if activation.settings is not None:
        plugin.install({**targets.STREAMING, **versions.current().STREAMING})

    original(scheduler, server_args, *args, **kwargs)

    stats.answer_requests(rank, scheduler)
    if server_args.num_gpus > 1 and (activation.settings or activation.exchange):
        # Only now, since the replicas do load together.
        plugin.install({**targets.RANKS, **versions.current().RANKS})
    if activation.exchange is not None:
        setup.start(rank, activation.exchange, scheduler.worker.pipeline.modules)
    if activation.settings is None:
        return
    if rank.streamer is None:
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
        streamer.free_device()
        return sleep(requests)

    handlers[ReleaseMemoryOccupationReqInput] = free_and_sleep
