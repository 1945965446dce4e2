"""Weights that change in a running worker, and offload turned off and on."""

import logging
from types import SimpleNamespace

import pytest
import torch
from support.updates import scattered, update
from support.workers import WIDTH, each_setting

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.planning.residency import smallest_plan
from sglang_chunkflow.store.binding import is_placeholder
from sglang_chunkflow.store.stored_bundle import StoredBundle


@each_setting
def test_updates_that_pack_worse_and_then_better(worker, settings):
    rank = worker(**settings)
    model, reference = rank.pair()
    first = rank.assert_serves(model, reference)
    names = ("a.0.k.weight", "a.0.up.bias", "b.1.down.weight", "head.weight")
    old = {name: reference.get_parameter(name).clone() for name in names}
    update({name: scattered(weight) for name, weight in old.items()}, model, reference)
    assert not torch.equal(rank.assert_serves(model, reference), first)
    update(old, model, reference)
    assert torch.equal(rank.assert_serves(model, reference), first)


def fused_model(rank):
    """Each block has one of SGLang's fused layers, which a checkpoint holds in two parts."""
    from sglang.multimodal_gen.runtime.layers.linear import MergedColumnParallelLinear

    alone = SimpleNamespace(world_size=1, rank_in_group=0)
    torch.manual_seed(0)
    blocks = [MergedColumnParallelLinear(WIDTH, [WIDTH] * 2, tp_group=alone) for _ in range(3)]
    for parameter in (p for block in blocks for p in block.parameters()):
        parameter.data = torch.randn(parameter.shape).bfloat16()
    model = rank.model({"a": torch.nn.ModuleList(blocks)})
    model.param_names_mapping = {
        rf"^a\.(\d)\.{part}\.(.*)$": (r"a.\1.\2", index, 2) for index, part in enumerate("qk")
    }
    return model


def weights_of(model):
    from sglang.multimodal_gen.runtime.managers.memory_managers import layerwise_offload as stock

    return {name: w.cpu().clone() for name, w in stock.iter_materialized_weights(model)}


@pytest.mark.parametrize("manager", ["offload", "stock_offload"])
def test_fp32_values_and_parts_of_fused_weights(worker, manager):
    rank = worker()
    model, reference = getattr(rank, manager)(fused_model(rank)), fused_model(rank)
    old = weights_of(reference)
    new = {f"a.{name}.weight": torch.randn(WIDTH, WIDTH) for name in ("2.k", "0.q", "2.q")}
    update(new | {"a.1.k.bias": torch.randn(WIDTH)}, model, reference)
    ours, expected = weights_of(model), weights_of(reference)
    assert all(torch.equal(ours[name], expected[name]) for name in expected)
    changed = [name for name in old if not torch.equal(ours[name], old[name])]
    assert changed == ["a.0.weight", "a.1.bias", "a.2.weight"]


@pytest.mark.parametrize("manager", ["offload", "stock_offload"])
def test_one_bad_value_changes_nothing(worker, manager):
    rank = worker()
    model = rank.dit()
    model.b[2].q.weight.data = model.b[2].q.weight.to(torch.float8_e4m3fn)
    old = weights_of(getattr(rank, manager)(model))
    good = {name: torch.ones_like(old[name]) for name in ("a.0.up.weight", "head.weight")}
    for name, message in (("b.1.up.weight", "does not fit b.1.up"), ("b.2.q.weight", "quantised")):
        with pytest.raises(ChunkFlowError, match=message):
            update(good | {name: torch.ones(WIDTH, WIDTH)}, model)
    assert all(torch.equal(w.float(), old[name].float()) for name, w in weights_of(model).items())


@pytest.mark.gpu
def test_parked_weights(worker):
    rank = worker(resident=0.0)
    model, reference = rank.pair()
    model.park_non_layer_weights(force=True)
    update({"head.weight": -reference.head.weight}, model, reference)
    model.park_non_layer_weights(force=True)
    model.restore_non_layer_weights()
    rank.assert_serves(model, reference)


@each_setting
def test_offload_turned_off_and_on(worker, settings):
    rank = worker(**settings)
    model, reference = rank.pair()
    first = rank.assert_serves(model, reference)
    model.disable_offload()
    assert not any(map(is_placeholder, model.parameters()))
    q, k = model.b[1].q.weight, model.b[1].k.weight
    assert k.data_ptr() == q.data_ptr() + q.nbytes
    sent = rank.streamer.copy_stream.sent_bytes
    rank.assert_serves(model, reference)
    assert rank.streamer.copy_stream.sent_bytes == sent
    update({"b.1.k.weight": -k}, model, reference)
    second = rank.assert_serves(model, reference)
    for _ in range(2):
        model.enable_offload()
        assert is_placeholder(k)
        assert torch.equal(rank.assert_serves(model, reference), second)
    assert not torch.equal(first, second)


def test_a_model_that_does_not_fit_the_device_goes_on_streaming(worker, monkeypatch):
    rank = worker(resident=0.4)
    model, reference = rank.pair()
    raw_on, room = StoredBundle.raw_on, iter(range(9))

    def run_out(*args):
        if next(room, None) is None:
            raise torch.OutOfMemoryError
        return raw_on(*args)

    monkeypatch.setattr(StoredBundle, "raw_on", run_out)
    with pytest.raises(torch.OutOfMemoryError):
        model.disable_offload()
    assert all(map(is_placeholder, model.a.parameters()))
    rank.assert_serves(model, reference)


@pytest.mark.parametrize("pack", [None, True])
@pytest.mark.parametrize("resident", [0.0, 1.0])
def test_weights_that_pack_worse_stay_under_the_cap(worker, caplog, resident, pack):
    probe = worker(pack=True)
    probe.pair()
    fixed = probe.stats().fixed_bytes
    cap = fixed + smallest_plan(probe.streamer.models[0].sizes, resident).device_bytes
    rank = worker(resident=resident, pack=pack, memory=cap)
    model, reference = rank.pair()
    rank.assert_serves(model, reference)
    was_packed = rank.stats().packed
    caplog.clear()
    large = {n: scattered(w) for n, w in reference.named_parameters() if n.endswith("up.weight")}
    update(large, model, reference)
    with caplog.at_level(logging.WARNING):
        rank.assert_serves(model, reference)
    assert rank.stats().weight_bytes <= cap
    assert ("updated weights" in caplog.text) == was_packed


def test_auto_times_a_model_afresh_only_if_its_size_has_really_changed(worker):
    rank = worker(pack=True)
    model, reference = rank.pair()

    def search():
        rank.assert_serves(model, reference)
        return rank.streamer.request.runs[0].search

    first, weights = search(), dict(reference.named_parameters())
    update({"a.0.up.weight": 1.1 * weights["a.0.up.weight"]}, model, reference)
    assert search() is first
    update({name: scattered(weight) for name, weight in weights.items()}, model, reference)
    assert search() is not first
