"""Tells a starting server's log when other flags would be clearly faster."""

import logging
from dataclasses import replace
from typing import Any

import torch.distributed
from sglang.multimodal_gen.registry import get_model_info

from sglang_chunkflow.device import probes
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.integration import weight_sizes
from sglang_chunkflow.integration.worker import Worker
from sglang_chunkflow.simulator.configs import read_config
from sglang_chunkflow.simulator.hardware import find_card
from sglang_chunkflow.simulator.hints import hints, set_switches
from sglang_chunkflow.simulator.scenario import Exchange, Job, Scenario, Split

logger = logging.getLogger(__name__)


def log_hints(worker: Worker, scheduler: Any) -> None:
    """Call it once the models are loaded. It never raises, and involves no other rank."""
    try:
        if worker.settings is None or (_is_distributed() and torch.distributed.get_rank()):
            return
        split = _split(worker.server_args)
        if split.gpus == 1 and not set_switches(worker.settings):
            return
        for hint in hints(_scenario(worker, scheduler, split), worker.settings):
            logger.info("ChunkFlow hint: %s `chunkflow plan` compares other requests.", hint)
    except ChunkFlowError as error:
        logger.info("ChunkFlow cannot tell whether other flags would be faster: %s", error)
    except Exception as error:
        logger.warning("ChunkFlow failed to compare other flags, and serves as asked: %r", error)


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _split(args: Any) -> Split:
    if args.tp_size > 1:
        raise ChunkFlowError("it has no cost model of tensor parallelism")
    if args.nnodes > 1:
        raise ChunkFlowError("it does not know the network's speed; use `chunkflow plan --network`")
    cfg = args.cfg_parallel_degree if args.enable_cfg_parallel else 1
    return Split(cfg, args.sp_degree, gather=args.kv_gather_degree > 1, ring=args.ring_degree)


def _default_job(args: Any) -> Job:
    # Spelled as the pipeline's own call, so that its cache answers and the Hub is not asked.
    info = get_model_info(args.model_path, backend=args.backend, model_id=args.model_id)
    if info is None:
        raise ChunkFlowError("SGLang has no default request for this model")
    request = info.sampling_param_cls()
    guided = request.negative_prompt is not None and request.guidance_scale > 1
    width = request.width or request._default_width
    height = request.height or request._default_height
    if not (width and height):
        raise ChunkFlowError("this model's default request has no size")
    return Job(width, height, request.num_frames, branches=2 if guided else 1)


def _scenario(worker: Worker, scheduler: Any, split: Split) -> Scenario:
    try:
        card = find_card(worker.device.name)
    except ChunkFlowError:
        raise ChunkFlowError(f"it has no preset for {worker.device.name}") from None
    models = list(weight_sizes.dits(scheduler.worker.pipeline.modules).values())
    dit = read_config(type(models[0]).__name__, getattr(models[0], "hf_config", {}))
    dit = replace(dit, transformers=len(models))
    on_pcie = worker._collectives_cross_host_link()
    if split.gpus > 1 and not on_pcie and not card.nvlink_bytes_per_s:
        raise ChunkFlowError(f"it has no NVLink speed for {worker.device.name}")
    hardware = replace(
        card,
        memory_bytes=worker.device.free_bytes() + dit.fixed_bytes,
        link_bytes_per_s=probes.rough_link_bytes_per_s(worker.device),
        nvlink_bytes_per_s=None if on_pcie else card.nvlink_bytes_per_s,
    )
    exchange = Exchange.of(worker.activation.exchange)
    return Scenario(dit, _default_job(worker.server_args), hardware, split, exchange)
