"""The manager under SGLang's real mixin, on toy models with one past or likely fault each."""

import copy

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from sglang_chunkflow.device import packing
from sglang_chunkflow.errors import ChunkFlowError


@pytest.fixture
def offload(worker):
    """Takes a model to the point at which a worker would serve it."""

    def offload(lists, component="transformer", resident=0.0, **outside):
        rank = worker(resident=resident)
        model = rank.model(lists, **outside)
        reference = copy.deepcopy(model).to(rank.device)
        rank.offload(model, component)
        return model, reference, torch.randn(1, 3, 8, device=rank.device)

    return offload


def linears(count):
    return nn.ModuleList(nn.Linear(8, 8) for _ in range(count))


def test_lists_share_one_schedule(offload):
    model, reference, x = offload({"joint": linears(2), "single": linears(5)}, resident=0.4)
    for _ in range(3):
        assert torch.equal(model(x), reference(x))
    first, second = model.layerwise_offload_managers
    assert first._hooks is second._hooks
    assert first._streamer.fetcher.on_demand_loads == 0


def test_encoders_keep_the_stock_manager(offload):
    model, _, _ = offload({"blocks": linears(2)}, component="text_encoder")
    assert type(model.layerwise_offload_managers[0]).__name__ == "LayerwiseOffloadManager"


def test_released_parameters_take_no_memory_and_sglang_knows_them(offload):
    from sglang.multimodal_gen.runtime.managers.memory_managers import layerwise_offload as stock

    model, reference, _ = offload({"blocks": linears(2)})
    weight = model.blocks[1].weight
    assert weight.shape == (8, 8) and weight.untyped_storage().nbytes() <= 16
    assert stock.is_offload_placeholder(weight)
    assert not stock.is_offload_placeholder(reference.blocks[1].weight)
    stored = model.layerwise_offload_managers[0].get_cpu_weight("blocks.1.weight")
    assert torch.equal(stored, reference.blocks[1].weight.cpu())


def test_tied_weights_stay_on_the_device(offload):
    blocks, head = linears(4), nn.Linear(8, 8)
    blocks[2].weight, head.weight = blocks[0].weight, blocks[3].weight
    model, reference, x = offload({"blocks": blocks}, head=head)
    assert torch.equal(model.head(model(x)), reference.head(reference(x)))


def test_fp32_norm_cache_does_not_keep_the_ring_from_the_vae(offload):
    from sglang.multimodal_gen.runtime.layers.layernorm import FP32LayerNorm

    blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), FP32LayerNorm(8)) for _ in range(3))
    model, _, x = offload({"blocks": blocks})
    rings = []
    model.blocks[0].register_forward_pre_hook(
        lambda block, _: rings.append(StorageWeakRef(block[0].weight.untyped_storage()))
    )
    model(x)
    assert not rings[0].expired()
    model.layerwise_offload_managers[0].release_after_use()
    assert rings[0].expired()


def wide_blocks(count):
    """Large enough to pack."""
    return nn.ModuleList(
        nn.Sequential(nn.Linear(8, 1024), nn.Linear(1024, 8)) for _ in range(count)
    )


@pytest.mark.parametrize("resident", [0, 0.5, 1])
def test_packed_weights_are_read_and_updated(offload, resident):
    model, reference, x = offload({"a": wide_blocks(2), "b": wide_blocks(3)}, resident=resident)
    manager = model.layerwise_offload_managers[1]
    assert all(block.nbytes < 0.95 * block.raw_bytes for block in manager._blocks)
    before = model(x)
    # Far-flung exponents make the first too large to pack.
    new = {
        "b.1.0.weight": torch.randn(1024, 8) * 2.0 ** -torch.randint(60, (1024, 8)),
        "b.2.1.weight": torch.randn(1024, 8).t(),
    }
    assert manager.update_cpu_weights({**new, "a.0.0.bias": torch.zeros(1)}) == new.keys()
    reference.load_state_dict(new, strict=False)
    assert torch.equal(model(x), reference(x)) and not torch.equal(model(x), before)
    stored = dict(manager.iter_cpu_weights())
    assert len(stored) == 12
    assert all(torch.equal(stored[name], reference.get_parameter(name).cpu()) for name in stored)


def test_sglangs_summary_counts_packed_weights_without_unpacking_them(offload, monkeypatch):
    from sglang.multimodal_gen.runtime.loader import utils

    model, _, _ = offload({"blocks": wide_blocks(3)})
    monkeypatch.delattr(packing, "unpack")
    totals = utils.component_residency_bytes(model)
    held = sum(block.nbytes for block in model.layerwise_offload_managers[0]._blocks)
    assert totals["host_pinned"] + totals["host"] == pytest.approx(held, abs=16)


def test_bad_update_changes_nothing(offload):
    model, reference, x = offload({"blocks": linears(3)})
    for bad in (torch.zeros(9), torch.zeros(8, dtype=torch.bfloat16)):
        with pytest.raises(ValueError, match=r"blocks\.2\.bias is torch\.float32 of shape \(8,\)"):
            update = {"blocks.0.bias": torch.zeros(8), "blocks.2.bias": bad}
            model.layerwise_offload_managers[0].update_cpu_weights(update)
    assert torch.equal(model(x), reference(x))


def test_fp32_norm_cache_fills_once_as_without_offload(offload):
    """Compiled norms trace the cache. Other hits and misses give other graphs, and other bits."""
    from sglang.multimodal_gen.runtime.layers.layernorm import FP32LayerNorm

    blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), FP32LayerNorm(8)) for _ in range(3))
    model, _, x = offload({"blocks": blocks})
    model(x)
    first = [block[1]._weight_fp32_cache for block in model.blocks]
    for _ in range(2):
        model.layerwise_offload_managers[0].release_after_use()
        model(x)
        assert all(b[1]._weight_fp32_cache is e for b, e in zip(model.blocks, first, strict=True))


def copy_of(layer):
    return nn.Parameter(layer.weight.clone(), requires_grad=False)


def new_layer(old):
    layer = nn.Linear(old.in_features, old.out_features)
    layer.weight, layer.bias = copy_of(old), old.bias
    return layer


REPLACEMENTS = {
    "assigned": lambda layers: setattr(layers[0], "weight", copy_of(layers[0])),
    "in torch's table": lambda layers: layers[0]._parameters.update(weight=copy_of(layers[0])),
    "with its layer": lambda layers: layers.add_module("0", new_layer(layers[0])),
}


@pytest.mark.parametrize("replace", REPLACEMENTS.values(), ids=REPLACEMENTS)
def test_a_replaced_parameter_fails_this_request_and_the_next(worker, replace):
    rank = worker(resident=0.4, lockstep=True)
    model, reference = rank.pair()
    block = model.b[1]
    block.up = nn.Sequential(block.up)  # As LoRA wraps it.
    rank.assert_serves(model, reference)
    once = block.down.register_forward_hook(lambda *_: once.remove() or replace(block.up))
    for _ in range(2):
        with pytest.raises(ChunkFlowError, match=r"replaced b\.1\.up\.weight.*without --chunkflow"):
            rank.request(model)
