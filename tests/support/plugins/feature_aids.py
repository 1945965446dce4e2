"""An SGLang plugin for test servers: stand-ins for what a CPU lacks. TEST_AIDS picks them."""

import os
import zlib

from sglang.multimodal_gen.runtime.platforms.plugins import HookType, plugin_hook

RUNTIME = "sglang.multimodal_gen.runtime."


def _in_workers(prepare):
    plugin_hook(RUNTIME + "managers.gpu_worker.GPUWorker.__init__", HookType.BEFORE)(
        lambda *_, **__: prepare()
    )


def logged_graphs():
    """Traces as ever, and logs each graph in place of the minutes that Inductor would take."""

    def backend(graph, _):
        nodes = [node for node in graph.graph.nodes if node.op.startswith("call")]
        calls = [getattr(node.target, "__name__", node.target) for node in nodes]
        # On a GPU stock's hooks are traced too, to a graph that only orders streams.
        if calls and "wait_stream" not in calls:
            print(f"GRAPH {len(calls)} {zlib.crc32(str(calls).encode())}", flush=True)
        return graph

    def prepare():
        import torch

        torch.compiler.set_stance("default", force_backend=backend)

    _in_workers(prepare)


def eager_vae():
    """The VAE is not offloaded by ChunkFlow, and takes longer to compile than the DiT."""

    @plugin_hook(
        RUNTIME + "utils.torch_compile.ActiveTargetCompiledCallable.get_or_compile",
        HookType.REPLACE,
    )
    def uncompiled(_, target, decode, **__):
        return decode


def fp8_linear(input, weight, weight_scale, bias=None, **_):
    """For SGLang's FP8 GEMM, which needs CUDA and, like this, a column-major weight."""
    assert weight.stride(0) == 1 and weight.itemsize == 1
    product = (input.float() @ weight.float() * weight_scale.reshape(1, -1)).to(input.dtype)
    return product if bias is None else product + bias


def portable_fp8():
    def prepare():
        import torch
        from sglang.multimodal_gen.runtime.layers.quantization import fp8

        if not torch.cuda.is_available():
            fp8.apply_fp8_linear = fp8_linear

    _in_workers(prepare)


def portable_ring():
    """SGLang's ring merges its hops by a log-sum-exp, which it takes only from FlashAttention."""
    from sglang.multimodal_gen.runtime.server_args import server_args

    server_args.RING_CAPABLE_ATTENTION_BACKENDS += ("torch_sdpa",)

    def prepare():
        from sglang.multimodal_gen.runtime.layers.attention.backends import sdpa

        attend = sdpa.SDPAImpl.forward

        def forward(impl, q, k, v, attn_metadata, *, return_softmax_lse=False):
            output = attend(impl, q, k, v, attn_metadata)
            if not return_softmax_lse:
                return output
            scores = q.transpose(1, 2).float() @ k.permute(0, 2, 3, 1).float()
            return output, (impl.softmax_scale * scores).logsumexp(-1)

        sdpa.SDPAImpl.forward = forward
        sdpa.SDPABackend.supports_ring_rotation = classmethod(lambda _: True)

    _in_workers(prepare)


def out_of_memory():
    """The prompt `run out` raises inside a block of the second step."""

    @plugin_hook(RUNTIME + "models.dits.wanvideo.WanTransformerBlock.forward", HookType.AFTER)
    def run_out(*_, **__):
        import torch
        from sglang.multimodal_gen.runtime.managers.forward_context import get_forward_context

        context = get_forward_context()
        if context.forward_batch.prompt == "run out" and context.current_timestep == 1:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def register():
    for name in os.environ.get("TEST_AIDS", "").split():
        globals()[name]()
