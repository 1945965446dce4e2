"""Every name that ChunkFlow hooks, and the function that wraps it.

A hook takes the original first, then the original's arguments. Both sides are named by strings,
so that reading this table imports nothing.
"""

SUPPORTED_SGLANG = ("0.5.23",)
INSTALL_SGLANG = f"pip install 'sglang[diffusion]=={SUPPORTED_SGLANG[-1]}'"

_RUNTIME = "sglang.multimodal_gen.runtime."
_ARGS = _RUNTIME + "server_args.server_args.ServerArgs."
_MEMORY = _RUNTIME + "managers.memory_managers."
_OFFLOAD = _MEMORY + "layerwise_offload."
_USP = _RUNTIME + "layers.usp."
_GROUP = _RUNTIME + "distributed.group_coordinator.GroupCoordinator."
_NORMS = _RUNTIME + "layers.layernorm."
_PROFILER = _RUNTIME + "utils.perf_logger.StageProfiler."
_CORE = _RUNTIME + "pipelines_core."
_SLEEP = _MEMORY + "memory_occupation_controller.MemoryOccupationController."
_LORA_PIPELINE = _CORE + "lora.pipeline.LoRAPipeline."
_LORA_LAYER = _RUNTIME + "layers.lora.linear.BaseLayerWithLoRA."
WAN_MODULE = _RUNTIME + "models.dits.wanvideo"
_FLUX = _RUNTIME + "models.dits.flux."
_HUNYUAN = _RUNTIME + "models.dits.hunyuanvideo."
_ATTENTION = _RUNTIME + "layers.attention.layer.USPAttention."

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
    _USP + "_usp_all_to_all_single": "collectives:all_to_all",
    _USP + "_usp_all_to_all_single_varlen": "collectives:uneven_all_to_all",
    _USP + "_usp_all_gather": "collectives:exchange",
    _USP + "_ipc_varlen_fast": "collectives:ipc_exchange",
    _USP + "_ipc_input_a2a_qkv": "collectives:ipc_input_exchange",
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
    _PROFILER + "__enter__": "timeline:enter_profiler",
    _PROFILER + "__exit__": "timeline:exit_profiler",
    _RUNTIME + "managers.gpu_worker.GPUWorker._execute_forward_common": "timeline:run_request",
    _RUNTIME + "utils.perf_logger.capture_memory_snapshot": "timeline:memory_snapshot",
    **COLLECTIVES,
}

LORA = {
    _LORA_PIPELINE + "set_lora": "lora:change_adapters",
    _LORA_PIPELINE + "merge_lora_weights": "lora:change_adapters",
    _LORA_PIPELINE + "unmerge_lora_weights": "lora:change_adapters",
    _LORA_PIPELINE + "deactivate_lora_weights": "lora:change_adapters",
    _LORA_PIPELINE + "_temporarily_disable_offload": "lora:keep_offload",
    _LORA_PIPELINE + "load_lora_adapter": "lora:load_adapter",
    _LORA_PIPELINE + "convert_module_lora_layers": "lora:wrap_layers",
    _LORA_LAYER + "__init__": "lora:wrap_layer",
    _LORA_LAYER + "_materialized_weight_src": "lora:read_weight",
    _LORA_LAYER + "_ensure_base_snapshot_owned": "lora:keep_base",
    _LORA_LAYER + "unmerge_lora_weights": "lora:unmerge",
    _LORA_LAYER + "commit_merged_as_base": "lora:commit_as_base",
    _OFFLOAD + "write_dense_weight": "lora:write_weight",
}

# In workers that stream.
STREAMING = {
    _CORE + "stages.denoising.DenoisingStage._predict_noise_with_cfg": "guidance:predict_with_cfg",
    _RUNTIME + "loader.utils.component_residency_bytes": "manager:residency_bytes",
    _RUNTIME + "loader.component_loaders.component_loader.WeightOverrideComponentLoader"
    ".load_state_dict_model": "quantised:load_model",
    _RUNTIME + "loader.fsdp_load.process_model_weights_after_loading": "quantised:finish_weights",
    **LORA,
}

# In workers that stream a compiled model.
COMPILED = {_CORE + "stages.denoising.toggle_quality_fusions": "compiling:mount_fusions"}

# In workers that stream a Wan model.
WAN = {WAN_MODULE + ".WanTransformer3DModel._text_kvs": "text_cache:text_kvs"}

_STAGES = {_CORE + "stages.base.PipelineStage.__call__": "timeline:run_stage"}

# In workers with --chunkflow-exchange.
EXCHANGE = {
    **_STAGES,
    _ATTENTION + "forward": "ulysses.hooks:attend",
    _ATTENTION + "_pipelined_ulysses": "ulysses.hooks:pipeline",
    _USP + "_usp_input_all_to_all_qkv": "ulysses.hooks:exchange_inputs",
    _USP + "_usp_input_all_to_all_varlen": "ulysses.hooks:exchange_stacked_inputs",
}

# In those with `v-first`, each for its own model.
V_FIRST_WAN = {WAN_MODULE + ".WanTransformerBlock._project_qkv": "ulysses.wan:project"}
V_FIRST_FLUX = {
    _FLUX + "FluxAttention.forward": "ulysses.flux:attend",
    _FLUX + "_get_qkv_projections": "ulysses.flux:project",
}
V_FIRST_HUNYUAN = {
    _HUNYUAN + "MMDoubleStreamBlock.forward": "ulysses.hunyuan:double_block",
    _HUNYUAN + "MMSingleStreamBlock.forward": "ulysses.hunyuan:single_block",
}

# In workers that are being measured.
MEASURE = {
    **_STAGES,
    _OFFLOAD + "LayerwiseOffloadManager.prefetch_layer": "timeline:stock_prefetch",
}

# In workers on a host without a GPU.
CPU = {
    _NORMS + "_NormScaleShift.forward_cpu": "cpu_host:native_forward",
    _NORMS + "_ScaleResidualNormScaleShift.forward_cpu": "cpu_host:native_forward",
    "sglang.kernels.ops.diffusion.modulate.scale_shift_triton.fuse_scale_shift_kernel": (
        "cpu_host:native_scale_shift"
    ),
    _SLEEP + "_move_modules": "cpu_host:move_modules",
    "torch.get_device_module": "cpu_host:device_module",
}
