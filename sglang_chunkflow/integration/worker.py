"""The state of this worker process."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

from sglang.multimodal_gen.runtime.distributed import parallel_state
from sglang.multimodal_gen.runtime.platforms import current_platform

from sglang_chunkflow.device.cpu import CpuDevice
from sglang_chunkflow.device.peaks import Peaks
from sglang_chunkflow.device.protocol import Device
from sglang_chunkflow.fetch.shard_group import gather_objects
from sglang_chunkflow.integration import siblings
from sglang_chunkflow.integration.activation import Activation
from sglang_chunkflow.integration.measure import Meter
from sglang_chunkflow.integration.pinning import PinLimit
from sglang_chunkflow.integration.step_tracker import StepTracker
from sglang_chunkflow.runtime.autotuner import RankProposal
from sglang_chunkflow.runtime.stall_monitor import StallMonitor
from sglang_chunkflow.runtime.streamer import Streamer
from sglang_chunkflow.store.shared_pool import HostPool

logger = logging.getLogger(__name__)


class Worker:
    """The device and what needs it are made on first use, after SGLang has chosen a GPU."""

    def __init__(self, server_args: Any, activation: Activation) -> None:
        self.server_args = server_args
        self.activation = activation
        self.settings = activation.settings
        # Once it serves, and if its replica has other ranks.
        self.monitor: StallMonitor | None = None

    @cached_property
    def device(self) -> Device:
        if current_platform.is_cpu():
            return CpuDevice()
        from sglang_chunkflow.device.cuda import CudaDevice

        return CudaDevice()

    @cached_property
    def peaks(self) -> Peaks:
        return Peaks(self.device)

    @cached_property
    def streamer(self) -> Streamer | None:
        if self.settings is None:
            return None
        yielding = self.settings.yielding
        if yielding is None:
            yielding = self._collectives_cross_host_link()
        return Streamer(
            self.device,
            self.settings,
            yielding=yielding,
            gather=_gather,
            peaks=self.peaks,
            nvtx=self.server_args.enable_layerwise_nvtx_marker,
            peers=siblings.shard_peers(self.device, self.settings.shard, yielding=yielding),
        )

    @cached_property
    def pool(self) -> HostPool | None:
        return siblings.host_pool()

    @cached_property
    def pin_limit(self) -> PinLimit:
        return PinLimit(self.server_args.num_gpus // self.server_args.nnodes)

    @cached_property
    def meter(self) -> Meter | None:
        return Meter(self.device, self.peaks) if self.activation.measured else None

    @cached_property
    def steps(self) -> StepTracker:
        return StepTracker(self.streamer, self.meter)

    @contextmanager
    def collective(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.meter:
                stack.enter_context(self.meter.collective())
            # Making the streamer takes every rank, so it must wait until the DiT is offloaded.
            if streamer := vars(self).get("streamer"):
                stack.enter_context(streamer.pause())
            yield

    def _collectives_cross_host_link(self) -> bool:
        args = self.server_args
        replica_size = args.num_gpus // (args.dp_size or 1)
        if replica_size == 1:
            return False
        if current_platform.is_cpu() or args.nnodes > 1:
            return True
        from sglang.multimodal_gen.runtime.platforms.cuda import device_id_to_physical_device_id

        first = (self.device.torch_device.index or 0) // replica_size * replica_size
        try:
            gpus = [device_id_to_physical_device_id(first + i) for i in range(replica_size)]
            return not current_platform.is_full_nvlink(gpus)
        except Exception as error:
            logger.warning(
                "ChunkFlow cannot tell whether NVLink joins the GPUs (%s), so copies will yield "
                "to collectives. On NVLink, pass --chunkflow-yield off.",
                error,
            )
            return True


def _gather(own: RankProposal) -> list[RankProposal]:
    """From the ranks that meet inside blocks. Others need not be running this model at all."""
    outlooks = [own]
    if not parallel_state.model_parallel_is_initialized():
        return outlooks
    for group in (parallel_state.get_sp_group(), parallel_state.get_tp_group()):
        if group.world_size > 1:
            lists = gather_objects(outlooks, group.cpu_group)
            outlooks = [outlook for some in lists for outlook in some]
    return outlooks


_current: Worker | None = None


def current_worker() -> Worker | None:
    """`None` outside a worker."""
    return _current


def set_current_worker(rank: Worker | None) -> None:
    global _current
    _current = rank
