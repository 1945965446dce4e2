"""Starts a worker's exchange, once its models are loaded and its ranks have met."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from sglang.multimodal_gen.runtime.distributed import parallel_state

from sglang_chunkflow.device.nvml import Nvml
from sglang_chunkflow.exchange import topology
from sglang_chunkflow.exchange.transport import Transport
from sglang_chunkflow.exchange_settings import TOPOLOGY, ExchangeSettings, Groups
from sglang_chunkflow.fetch.shard_group import gather_objects
from sglang_chunkflow.integration import plugin, targets, versions, weight_sizes
from sglang_chunkflow.integration.ulysses import families
from sglang_chunkflow.integration.ulysses.limits import refuse
from sglang_chunkflow.integration.ulysses.reservation import reserve_caches
from sglang_chunkflow.integration.ulysses.state import ExchangeState
from sglang_chunkflow.integration.worker import Worker

logger = logging.getLogger(__name__)


def start(worker: Worker, settings: ExchangeSettings, modules: Mapping[str, Any]) -> None:
    ranks = parallel_state.get_sp_group()  # The same as Ulysses', since there is no ring.
    groups = _groups(worker, settings, ranks) if TOPOLOGY in settings.strategies else None
    transport = Transport(ranks.ulysses_group, ranks.ulysses_rank, ranks.world_size, groups)
    worker.exchange = state = make_state(worker, settings, modules, transport)
    if not settings.is_lossy:
        return
    logger.warning("ChunkFlow's v-major is lossy: outputs will differ from the exact exchange's.")
    if worker.streamer:
        cfg_parallel = worker.server_args.enable_cfg_parallel
        for dit in weight_sizes.dits(modules).values():
            reserve_caches(worker.streamer, dit, state.branch_tokens, cfg_parallel=cfg_parallel)


def make_state(
    worker: Worker, settings: ExchangeSettings, modules: Mapping[str, Any], transport: Transport
) -> ExchangeState:
    """Refuses a model that has no adapter. The hooks act only while the worker has the state."""
    from sglang.multimodal_gen.runtime.layers.linear import apply_unquantized_linear

    dits = weight_sizes.dits(modules).values()
    if not dits:
        refuse(f"this pipeline, which has no DiT among {', '.join(modules)}", "Leave it out.")
    layers = {layer: dit for dit in dits for layer in families.attention_layers(dit)}
    state = ExchangeState(worker, settings, transport, layers, apply_unquantized_linear)
    plugin.install({**targets.EXCHANGE, **versions.current().EXCHANGE})
    for dit in dits if state.sends_early else ():
        plugin.install(families.family_of(dit).v_first_hooks)
    return state


def _groups(worker: Worker, settings: ExchangeSettings, ranks: Any) -> Groups | None:
    gather = partial(gather_objects, group=ranks.cpu_group)
    given = settings.groups_for(ranks.world_size)
    groups = given or topology.find_groups(topology.GpuLocation.of(worker.device), Nvml(), gather)
    if reason := topology.why_flat(groups):
        logger.warning(
            "ChunkFlow's topology exchange has nothing to split, as %s, so it uses the flat one. "
            "--chunkflow-topology-groups gives groups by hand.",
            reason,
        )
        return None
    return groups
