"""Every name that ChunkFlow hooks, and the function that wraps it.

A hook takes the original first, then the original's arguments. Both sides are named by strings,
so that reading this table imports nothing.
"""

SUPPORTED_SGLANG = ("0.5.23",)
INSTALL_SGLANG = f"pip install 'sglang[diffusion]=={SUPPORTED_SGLANG[-1]}'"

_RUNTIME = "sglang.multimodal_gen.runtime."
_ARGS = _RUNTIME + "server_args.server_args.ServerArgs."
_OFFLOAD = _RUNTIME + "managers.memory_managers.layerwise_offload."
_USP = _RUNTIME + "layers.usp."
_GROUP = _RUNTIME + "distributed.group_coordinator.GroupCoordinator."
_NORMS = _RUNTIME + "layers.layernorm."
_PROFILER = _RUNTIME + "utils.perf_logger.StageProfiler."
_CORE = _RUNTIME + "pipelines_core."
WAN_MODULE = _RUNTIME + "models.dits.wanvideo"

# In every SGLang process. Without one of our options they change nothing.
ENTRY = {
    _ARGS + "add_cli_args": "arguments:add_cli_args",
    _ARGS + "get_provided_args": "arguments:get_provided_args",
    _ARGS + "load_config_file": "arguments:load_config_file",
    _ARGS + "from_dict": "arguments:from_dict",
    _ARGS + "from_kwargs": "arguments:from_kwargs",
    _RUNTIME + "managers.worker_bootstrap.ServerArgsPayload.capture": "arguments:capture",
}

COLLECTIVES = {
    _USP + "_usp_all_to_all_single": "collectives:exchange",
    _USP + "_usp_all_to_all_single_varlen": "collectives:exchange",
    _USP + "_usp_all_gather": "collectives:exchange",
    _USP + "_ipc_varlen_fast": "collectives:ipc_exchange",
    _USP + "_ipc_input_a2a_qkv": "collectives:ipc_exchange",
    _USP + "_ipc_input_a2a_qkv_segmented": "collectives:ipc_exchange",
    _GROUP + "all_to_all_4D": "collectives:group_collective",
    _GROUP + "all_gather": "collectives:group_collective",
    _GROUP + "all_reduce": "collectives:group_collective",
    _GROUP + "_all_reduce_out_of_place": "collectives:group_collective",
    _GROUP + "broadcast": "collectives:group_collective",
    # It ends by making the calling stream wait for its side stream, so the pause covers both.
    _RUNTIME + "layers.attention.turbo_layer.async_a2a_communicate": "collectives:exchange",
    # Attention calls this directly to gather replicated text.
    "torch.distributed.all_gather": "collectives:exchange",
}

# In every process of a server that uses ChunkFlow or is being measured.
SERVER = {
    _RUNTIME + "managers.scheduler.Scheduler.__init__": "startup:start_scheduler",
    _RUNTIME + "distributed.parallel_state.init_distributed_environment": "startup:rendezvous",
    _RUNTIME + "entrypoints.http_server.create_app": "stats_route:create_app",
    _OFFLOAD + "LayerwiseOffloadableModuleMixin.configure_layerwise_offload": "manager:configure",
    _OFFLOAD + "is_offload_placeholder": "manager:is_offload_placeholder",
    _CORE + "lora.pipeline.LoRAPipeline.convert_to_lora_layers": "refusals:convert_to_lora",
    _PROFILER + "__exit__": "timeline:exit_profiler",
    **COLLECTIVES,
}

# In workers that stream.
STREAMING = {
    _CORE + "stages.denoising.DenoisingStage._predict_noise_with_cfg": "guidance:predict_with_cfg",
}

# In workers that stream a Wan model.
WAN = {WAN_MODULE + ".WanTransformer3DModel._text_kvs": "text_cache:text_kvs"}

# In workers that are being measured.
MEASURE = {
    _RUNTIME + "managers.gpu_worker.GPUWorker._execute_forward_common": "timeline:run_request",
    _CORE + "stages.base.PipelineStage.__call__": "timeline:run_stage",
    _PROFILER + "__enter__": "timeline:enter_profiler",
    _OFFLOAD + "LayerwiseOffloadManager.prefetch_layer": "timeline:stock_prefetch",
}

# In workers on a host without a GPU.
CPU = {
    _NORMS + "_NormScaleShift.forward_cpu": "cpu_host:native_forward",
    _NORMS + "_ScaleResidualNormScaleShift.forward_cpu": "cpu_host:native_forward",
    "sglang.kernels.ops.diffusion.modulate.scale_shift_triton.fuse_scale_shift_kernel": (
        "cpu_host:native_scale_shift"
    ),
    "torch.get_device_module": "cpu_host:device_module",
}
