"""`torch.compile`, applied before the offload as SGLang does, against compiled stock offload."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from support.ranks import on_ranks
from support.releases import RELEASE
from support.workers import WIDTH, Block, each_setting, lone_group  # noqa: F401
from torch import nn

from sglang_chunkflow.tools.ab.comparison import REPEATABLE

each_scope = pytest.mark.parametrize("regional", [False, True], ids=["whole", "regional"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


class Recorder:
    """A backend that notes each graph. Its results differ from eager ones, as fused kernels' do."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, _):
        calls = [str(node.target) for node in graph.graph.nodes if node.op.startswith("call")]
        # Stock's hooks are traced too, to graphs that compute nothing or only order streams.
        if calls and "wait_stream" not in calls:
            self.graphs.append(calls)
        return lambda *inputs: tuple(output * 1.01 for output in graph(*inputs))


def compiled(model, regional, backend):
    for module in (*model.a, *model.b) if regional else (model,):
        module.compile(backend=backend, fullgraph=False, dynamic=None)
    return model


@each_setting
@each_scope
def test_same_graphs_and_bytes_as_stock_and_no_recompiling(worker, settings, regional):
    rank, theirs, ours = worker(compiled=True, **settings), Recorder(), Recorder()
    expected = rank.plain(rank.stock_offload(compiled(rank.dit(), regional, theirs)))
    torch.compiler.reset()
    model, eager = rank.pair(compiled(rank.dit(), regional, ours))
    assert torch.equal(rank.request(model), expected)
    with torch.compiler.set_stance("fail_on_recompile"):
        model.layerwise_offload_managers[0].release_all()
        assert torch.equal(rank.request(model), expected)
    assert ours.graphs == theirs.graphs and len(ours.graphs) == 1
    # Branches that took turns inside compiled calls have left the compiler off.
    assert not torch.equal(rank.plain(eager), expected) and len(ours.graphs) == 1


@pytest.mark.parametrize("resident", [0.0, 1.0])
def test_sglang_mounts_only_the_fused_kernels_that_stock_gets(worker, resident):
    from sglang.kernels.ops.diffusion.sites.fused_linear_gelu_site import FUSED_LINEAR_GELU
    from sglang.multimodal_gen.runtime.pipelines_core.stages import denoising

    def fuses(model):
        for block in (*model.a, *model.b):
            FUSED_LINEAR_GELU.mark(block, "up")
        denoising.toggle_quality_fusions([model, None], "lossless")
        return FUSED_LINEAR_GELU.is_enabled(model.a[0])

    rank = worker(compiled=True, resident=resident)
    model, reference = rank.pair()
    for _ in range(2):
        rank.assert_serves(model, reference)
        assert fuses(reference)
        assert fuses(model) == fuses(rank.stock_offload(rank.dit())) == (RELEASE != "0.5.23")
    rank.assert_serves(model, reference)


class Exchanging(Block):
    def forward(self, x):
        from sglang.multimodal_gen.runtime.layers import usp

        x = usp._usp_all_gather(usp._usp_all_to_all_single(self.q(x))).tanh()
        torch.distributed.all_reduce(x)
        return super().forward(x)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_the_gate_is_shut_for_a_graphs_collectives(worker, lone_group, monkeypatch, backend):  # noqa: F811
    from sglang.multimodal_gen.runtime.distributed import parallel_state
    from torch._dynamo.utils import counters

    groups = SimpleNamespace(
        ulysses_group=lone_group, ulysses_shm_handle=None, ulysses_world_size=1, ring_group=None
    )
    monkeypatch.setattr(parallel_state, "_SP", groups)
    rank = worker(compiled=True, resident=0.0, lockstep=True, yielding=True)

    def build():
        torch.manual_seed(0)
        lists = {name: nn.ModuleList([Exchanging(), Exchanging()]) for name in "ab"}
        model = rank.model(lists, head=nn.Linear(WIDTH, WIDTH)).bfloat16()
        return compiled(model, False, backend)

    model = rank.offload(build())
    rank.streamer.prepare()
    counters.clear()
    ours = rank.request(model)
    # No pause has split the block. With a cold cache, Inductor trips a guard on torch's own
    # configuration once, as it does under stock offload.
    assert 1 <= counters["stats"]["unique_graphs"] <= (2 if backend == "inductor" else 1)
    # Two steps, two branches, four blocks, three collectives.
    assert (rank.stats().pauses, rank.stats().gate_escapes) == (2 * 2 * 4 * 3, 0)
    groups.ring_group = lone_group
    rank.request(model)
    assert rank.stats().pauses == 2 * 2 * 4 * 3

    torch.compiler.reset()
    assert torch.equal(ours, rank.plain(rank.stock_offload(build())))


def collectives_back_to_back(rank, size):
    from sglang_chunkflow.integration import compiling

    compiling.gate_graphs("cpu")
    operators, group = torch.ops._c10d_functional, torch.distributed.group.WORLD.group_name
    with torch.inference_mode():
        # Each drops its input while gloo's thread may still hold it, as a graph does.
        for _ in range(2000):
            x = operators.all_gather_into_tensor(torch.tensor([1, 2]) * 10**rank, size, group)
            x = operators.all_to_all_single(x, [2, 2], [2, 2], group)
            x = operators.all_reduce_(operators.all_reduce(x, "sum", group), "sum", group)
            x = operators.broadcast_(operators.broadcast(x + rank, 1, group) + rank, 0, group)
    return x.tolist()


def test_gated_collectives_do_not_deadlock_with_the_backends_threads():
    assert on_ranks(2, collectives_back_to_back) == [[23, 45, 23, 45]] * 2


SECOND_GRAPH = """
import torch
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.runtime.triton_heuristics import filter_reduction_configs_for_determinism
from triton import Config

torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
meta = TritonKernel.inductor_meta_common()
ways = [Config({"XBLOCK": 1, "R0_BLOCK": size}) for size in (1024, 2048)]
print(len(filter_reduction_configs_for_determinism(meta, ways)), meta["dynamic_scale_rblock"])
print(torch._inductor.config.shape_padding)
"""


def test_compared_servers_pick_no_kernel_by_timing_after_their_first_graph():
    # Inductor asks Triton's driver for a hash, and there is none without a GPU.
    script = "import torch.utils._triton as t; t.triton_hash_with_backend = str" + SECOND_GRAPH
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | REPEATABLE, capture_output=True, text=True
    )
    assert result.stdout.split() == ["1", "False", "False"], result.stderr


def test_eager_models_get_no_wrapper_around_their_hooks(worker):
    """It would cost the host's time in every block."""
    model, _ = worker().pair()
    (hook,) = model.a[0]._forward_pre_hooks.values()
    assert hook.func == model.layerwise_offload_managers[0]._hooks._enter
