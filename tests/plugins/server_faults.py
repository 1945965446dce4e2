"""An SGLang plugin for test servers: what a user's request cannot cause. TEST_FAULTS picks them."""

import multiprocessing
import os

from sglang.multimodal_gen.runtime.platforms.plugins import HookRegistry, HookType, plugin_hook

RUNTIME = "sglang.multimodal_gen.runtime."


def failing_prompt():
    """`fail first` and `fail second` raise inside a block of that guidance branch."""

    @plugin_hook(RUNTIME + "models.dits.wanvideo.WanTransformerBlock.forward", HookType.BEFORE)
    def fail(*_, **__):
        from sglang.multimodal_gen.runtime.managers.forward_context import get_forward_context

        batch = get_forward_context().forward_batch
        if batch.prompt == ("fail second" if batch.is_cfg_negative else "fail first"):
            raise RuntimeError("injected fault")


def one_gpu():
    """Every rank uses the first GPU. NCCL allows that only between hosts, so each poses as one."""

    @plugin_hook(RUNTIME + "managers.gpu_worker.run_scheduler_process", HookType.AROUND)
    def run(original, **arguments):
        os.environ["NCCL_HOSTID"] = f"host-of-rank-{arguments['rank']}"
        os.environ["NCCL_IB_DISABLE"] = "1"
        return original(**{**arguments, "local_rank": 0})


def trials_on_cpu():
    """`auto` runs its trials on a CPU too, and takes the link for too fast to rule any out."""
    from sglang_chunkflow.device import cpu, readiness

    cpu.CpuDevice.has_timings = True
    readiness.rough_link_bytes_per_s = lambda _: 1e15


def no_plugin_in_workers():
    """ChunkFlow's hooks are lost in workers, as when the plugin raises while it loads there."""
    if multiprocessing.parent_process() is not None:
        HookRegistry.apply_hooks = classmethod(lambda cls: None)


def wrong_bits_when_streamed():
    @plugin_hook(RUNTIME + "models.dits.wanvideo.WanTransformer3DModel.forward", HookType.AFTER)
    def disturb(noise, model, *_, **__):
        if any(type(m).__name__ == "ChunkFlowManager" for m in model.layerwise_offload_managers):
            noise[(0,) * noise.ndim] += 0.1


def resident_out_of_memory():
    @plugin_hook(RUNTIME + "models.dits.wanvideo.WanTransformer3DModel.forward", HookType.BEFORE)
    def run_out(model, *_, **__):
        import torch

        if not model.layerwise_offload_managers:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def register():
    for name in os.environ.get("TEST_FAULTS", "").split():
        globals()[name]()
