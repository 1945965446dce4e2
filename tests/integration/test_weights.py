"""Weights of every layout that a DiT may have, through SGLang's mixin and our manager."""

import pytest
import torch
from support import toy
from support.workers import WIDTH, Block, each_setting, lone_group  # noqa: F401
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.testing._internal.two_tensor import TwoTensor

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.store.binding import is_placeholder


class Odd(Block):
    """Also holds `extras`. Every value of each reaches the output, and their layouts are noted."""

    def __init__(self, **extras):
        super().__init__()
        self.bfloat16()
        self.extras = nn.ParameterDict({k: toy.parameter(v) for k, v in extras.items()})
        self.layouts = {}

    def forward(self, x):
        for name, weight in self.extras.items():
            self.layouts[name] = weight.dtype, weight.shape, weight.stride()
            if isinstance(weight, DTensor):
                weight = weight.full_tensor()
            places = torch.arange(weight.numel(), device=x.device).cos()
            x = x + (weight.float().flatten() * places).sum().sin().to(x.dtype)
        return super().forward(x)


def fp8(rows, columns):
    """As SGLang leaves it: a transposed view, with a scale for each row and one for the input."""
    weight = torch.randn(rows, columns).to(torch.float8_e4m3fn).t()
    return Odd(weight=weight, weight_scale=torch.rand(1, rows), input_scale=torch.rand(()))


def mixed_types():
    types = (torch.float16, torch.float32, torch.float64, torch.int8, torch.int32, torch.bool)
    return Odd(**{f"w{i}": (9 * torch.randn(70, 90)).to(t) for i, t in enumerate(types)})


def odd_sizes():
    allocation = torch.randn(9000).bfloat16()
    return Odd(
        byte=torch.tensor([3], dtype=torch.uint8),
        prime=torch.randn(7, 1031).bfloat16(),
        unaligned=allocation[3:8004],
        gaps=torch.randn(40, 100).bfloat16()[:, 1::3],
        permuted=torch.randn(3, 5, 7).permute(2, 0, 1),
        expanded=torch.randn(5, 1).expand(5, 4),
    )


def fused_columns():
    left, right = torch.randn(80, 128).bfloat16().chunk(2, dim=1)
    return Odd(left=left, right=right)


def tied():
    blocks = [Odd(a=torch.randn(99)) for _ in range(4)]
    blocks[0].extras["b"] = blocks[0].extras["a"]
    blocks[3].up.weight = blocks[1].up.weight
    return blocks


CASES = {
    "FP8": lambda: [fp8(192, 64), fp8(33, 130), fp8(192, 64)],
    "mixed types": lambda: [mixed_types() for _ in range(3)],
    "unequal blocks": lambda: [Odd(w=torch.randn(n).bfloat16()) for n in (2, 300_000, 9, 40_000)],
    "tied": tied,
    "odd sizes": lambda: [odd_sizes(), fused_columns(), odd_sizes()],
    "empty": lambda: [Odd(none=torch.ones(0)), nn.Identity(), Odd(no_rows=torch.ones(0, 8))],
}


def pair(rank, make_blocks):
    def build():
        torch.manual_seed(0)
        head = nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16, device=rank.device)
        return rank.model({"blocks": nn.ModuleList(make_blocks())}, head=head)

    model, reference = rank.offload(build()), build()
    rank.streamer.prepare()
    if rank.device.type != "cpu" and not isinstance(next(reference.parameters()), DTensor):
        reference.to(rank.device)
    return model, reference


def layouts(model):
    return [block.layouts for block in model.blocks if isinstance(block, Odd)]


@each_setting
@pytest.mark.parametrize("case", CASES)
def test_bytes_and_layouts_are_those_of_no_offload(worker, settings, case):
    rank = worker(**settings)
    model, reference = pair(rank, CASES[case])
    for _ in range(2):
        rank.assert_serves(model, reference)
    stats = rank.stats()
    assert stats.packed == settings["pack"] and stats.streamed_bytes_per_step > 0
    if rank.device.type == "cpu":  # Moving the reference to a GPU closes its gaps.
        assert layouts(model) == layouts(reference)
    for name, weight in model.layerwise_offload_managers[0].iter_cpu_weights():
        assert torch.equal(toy.raw(weight), toy.raw(reference.get_parameter(name).cpu()))


@pytest.mark.parametrize("resident", [0.0, 0.4])
@pytest.mark.parametrize("pack", [False, True])
def test_weights_start_where_gpu_kernels_expect(worker, resident, pack):
    rank, starts = worker(resident=resident, pack=pack), set()
    model, reference = pair(rank, lambda: [odd_sizes(), mixed_types(), fp8(33, 130)])
    for block in model.blocks:
        block.register_forward_pre_hook(
            lambda b, _: starts.update(w.storage_offset() * w.itemsize for w in b.parameters())
        )
    rank.assert_serves(model, reference)
    assert len(starts) > 10 and {start % 256 for start in starts} == {0}


@pytest.mark.parametrize("pack", [False, True])
def test_updating_a_weight_leaves_the_one_in_its_gaps_alone(worker, pack):
    rank = worker(resident=0.0, pack=pack)
    model, reference = pair(rank, lambda: [fused_columns(), fused_columns()])
    name, value = "blocks.1.extras.left", torch.randn(80, 128).bfloat16()[:, :64]
    model.layerwise_offload_managers[0].update_cpu_weights({name: value})
    reference.get_parameter(name).copy_(value)
    rank.assert_serves(model, reference)


@each_setting
def test_dtensors_stream_their_local_parts(worker, settings, lone_group):  # noqa: F811
    rank = worker(**settings)
    mesh = init_device_mesh(rank.device.type, (1,))

    def spread(placement):
        return distribute_tensor(torch.randn(90, 70).bfloat16(), mesh, [placement])

    def blocks():
        made = [Odd(rows=spread(Shard(0)), whole=spread(Replicate())) for _ in range(3)]
        return [block.to(rank.device) for block in made]

    model, reference = pair(rank, blocks)
    before = rank.assert_serves(model, reference)
    held = [weight.to_local() for block in model.blocks for weight in block.extras.values()]
    assert settings["resident"] or all(map(is_placeholder, held))
    assert rank.stats().fixed_bytes == sum(weight.nbytes for weight in model.head.parameters())

    (manager,), name = model.layerwise_offload_managers, "blocks.1.extras.rows"
    value = spread(Shard(0))
    assert manager.update_cpu_weights({name: value}) == {name}
    reference.get_parameter(name).copy_(value)
    assert not torch.equal(rank.assert_serves(model, reference), before)
    assert torch.equal(dict(manager.iter_cpu_weights())[name], value.to_local().cpu())


def test_fsdp_is_refused_by_its_flag(worker, lone_group):  # noqa: F811
    rank = worker()
    mesh = init_device_mesh(rank.device.type, (1,))
    with pytest.raises(ChunkFlowError, match="--use-fsdp-inference"):
        pair(rank, lambda: [fully_shard(Block(), mesh=mesh)])


def test_a_weight_whose_bytes_lie_in_other_tensors_is_refused_by_name(worker):
    with pytest.raises(ChunkFlowError, match=r"TwoTensor, such as blocks\.0\.extras\.w"):
        pair(worker(), lambda: [Odd(w=TwoTensor(torch.ones(4), torch.ones(4)))])
