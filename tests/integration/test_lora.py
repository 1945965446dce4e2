"""SGLang's own LoRA pipeline on streamed toy models, against the same calls on resident ones."""

# ruff: noqa: F811, F402

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from support.lora_pipeline import BLOCKS, adapter, files, pipeline  # noqa: F401
from support.releases import only_on
from support.workers import WIDTH, each_setting

from sglang_chunkflow.device import packing
from sglang_chunkflow.store.binding import is_placeholder
from sglang_chunkflow.store.shared_pool import HostPool


@pytest.fixture
def pair(worker, pipeline):
    def make(settings, names=("transformer",), **arguments):
        rank = worker(**settings)
        ours = pipeline({name: rank.dit(i) for i, name in enumerate(names)}, **arguments)
        resident = {name: rank.dit(i).to(rank.device) for i, name in enumerate(names)}
        theirs = pipeline(resident, **arguments)
        for name in names:
            rank.offload(ours.modules[name], name)
        rank.streamer.prepare()

        def both(call=lambda _: None):
            """The streamed models' outputs after `call`, once they have proved right."""
            call(ours), call(theirs)
            outputs = [rank.assert_serves(ours.modules[n], theirs.modules[n]) for n in names]
            return tuple(tuple(output.flatten().tolist()) for output in outputs)

        return SimpleNamespace(rank=rank, ours=ours, theirs=theirs, both=both)

    return make


def setting(name, files, **options):
    return lambda pipeline: pipeline.set_lora(name, files[name], **options)


def from_tensors(tensors):
    from sglang.multimodal_gen.runtime.post_training.weights_updater import WeightsUpdater

    def update(pipeline):
        named = [(name, tensor.to(pipeline.device)) for name, tensor in tensors.items()]
        updater = WeightsUpdater(pipeline)
        done, message = updater.update_weights_from_tensor(named, weight_update_mode="lora_merge")
        assert done, message

    return update


@each_setting
@pytest.mark.parametrize("pooled", [False, True], ids=["private", "pooled"])
def test_set_switch_merge_and_unmerge(pair, files, monkeypatch, settings, pooled):
    from sglang_chunkflow.integration import siblings
    from sglang_chunkflow.integration.block_hooks import hooks_of

    if pooled:
        monkeypatch.setattr(siblings, "host_pool", lambda: HostPool("0", lambda own: [own]))
    made = pair(settings)
    both = made.both
    base = both()
    whole = both(setting("whole", files))
    changed = [
        whole,
        both(setting("part", files, merge_mode="merge")),
        both(lambda p: p.merge_lora_weights(strength=0.5)),
        both(lambda p: p.set_lora(list(files), list(files.values()), merge_mode="merge")),
        both(setting("whole", files, merge_mode="dynamic")),
    ]
    assert len({base, *changed}) == 6
    assert both(lambda p: p.unmerge_lora_weights()) == base
    assert both(lambda p: p.merge_lora_weights()) == whole
    assert both(lambda p: p.deactivate_lora_weights()) == base
    stats = made.rank.stats()
    assert stats.shared_host_bytes == pooled * stats.host_bytes
    assert hooks_of(made.ours.modules["transformer"]).editor._scratch._buffer is None


@each_setting
@pytest.mark.parametrize("mode", ["merge", "dynamic"])
def test_adapter_loaded_at_start(pair, files, settings, mode):
    both = pair(settings, lora_path=files["part"], lora_merge_mode=mode).both
    first = both()
    base = both(lambda p: p.unmerge_lora_weights())
    assert both(lambda p: p.merge_lora_weights()) == first != base
    assert both(setting("whole", files, merge_mode="merge")) not in (first, base)
    assert both(lambda p: p.unmerge_lora_weights()) == base


@each_setting
def test_one_adapter_for_each_of_two_transformers(pair, files, settings):
    names = ["transformer", "transformer_2"]
    both = pair(settings, names).both
    base = both()
    high, low = both(lambda p: p.set_lora(list(files), list(files.values()), target=names))
    assert high != base[0] and low != base[1]
    assert both(lambda p: p.unmerge_lora_weights("transformer")) == (base[0], low)


@each_setting
def test_adapter_sent_as_tensors(pair, settings):
    both = pair(settings).both
    base = both()
    assert len({base, both(from_tensors(adapter(3))), both(from_tensors(adapter(4)))}) == 3


@each_setting
def test_adapter_committed_as_the_base(pair, files, settings):
    """As LTX-2 does with its distilled adapter."""
    both = pair(settings).both
    merged = both(setting("whole", files))
    both(lambda p: [layer.commit_merged_as_base() for layer in p.lora_layers.values()])
    assert both(setting("part", files)) != merged
    assert both(lambda p: p.unmerge_lora_weights()) == merged


def test_adapter_changed_between_two_passes_of_a_request(pair, files):
    made = pair({"resident": 0.4})
    model, reference = made.ours.modules["transformer"], made.theirs.modules["transformer"]
    before = made.rank.plain(model)
    assert made.rank.streamer.request.run
    for pipeline in (made.ours, made.theirs):
        pipeline.set_lora("whole", files["whole"])
    after = made.rank.plain(model)
    assert torch.equal(after, made.rank.plain(reference)) and not torch.equal(after, before)


def updating(values):
    from sglang.multimodal_gen.runtime.post_training.weights_updater import WeightsUpdater

    def update(pipeline):
        done, message = WeightsUpdater(pipeline).update_weights_from_tensor(list(values.items()))
        assert done, message

    return update


@pytest.mark.parametrize("pooled", [False, True], ids=["private", "pooled"])
@pytest.mark.parametrize("state", ["merged", "dynamic", "unmerged", "merged at start"])
def test_no_update_is_lost_to_an_adapter(pair, pipeline, files, monkeypatch, state, pooled):
    """It ends as if the model had been loaded with the new weights."""
    from sglang_chunkflow.integration import siblings

    if pooled:
        monkeypatch.setattr(siblings, "host_pool", lambda: HostPool("0", lambda own: [own]))
    at_start = {"lora_path": files["whole"], "lora_merge_mode": "merge"}
    made = pair({"resident": 0.4}, **(at_start if state == "merged at start" else {}))
    rank, ours = made.rank, made.ours
    loaded, other = rank.dit().to(rank.device), rank.dit(seed=7)
    new = {n: other.get_parameter(n) for n in ("a.0.k.weight", "b.1.up.weight", "head.weight")}
    for name, value in new.items():
        loaded.get_parameter(name).copy_(value)
    theirs = pipeline({"transformer": loaded})
    for each in (theirs,) if state == "merged at start" else (ours, theirs):
        setting("whole", files, merge_mode="dynamic" if state == "dynamic" else "merge")(each)
        if state == "unmerged":
            each.unmerge_lora_weights()
    updating(new)(ours)
    seen = [rank.assert_serves(ours.modules["transformer"], loaded)]
    for call in (setting("part", files, merge_mode="merge"), lambda p: p.unmerge_lora_weights()):
        call(ours), call(theirs)
        seen.append(rank.assert_serves(ours.modules["transformer"], loaded))
    assert not torch.equal(*seen[1:]) and torch.equal(seen[0], seen[2]) == (state == "unmerged")


@only_on("1.0.1")
@pytest.mark.parametrize("resident", [0.0, 0.4])
def test_adapters_for_one_request(pair, files, resident):
    from sglang.multimodal_gen.configs.sample.lora import LoRAAdapterRequest

    made = pair({"resident": resident})
    (streamed,) = made.rank.streamer.models

    def using(*names):
        adapters = tuple(LoRAAdapterRequest(name, files[name]) for name in names) or None
        return lambda pipeline: pipeline.apply_request_lora(adapters)

    seen = {
        names: (made.both(using(*names)), streamed.variant)
        for names in [(), ("whole",), ("part",), ("whole", "part")]
    }
    assert len({output for output, _ in seen.values()}) == 4
    assert [variant for _, variant in seen.values()] == [0, 21, 7, 21]
    using()(made.ours)
    assert (streamed.variant, made.rank.streamer.fetcher.residents.nbytes > 0) == (0, resident > 0)
    assert made.both(using()) == seen[()][0]


def test_weights_read_back_and_update_under_their_wrapped_names(pair, files):
    from sglang.multimodal_gen.runtime.managers.memory_managers import layerwise_offload as stock
    from sglang.multimodal_gen.runtime.post_training.weights_updater import WeightsUpdater

    made = pair({"resident": 1.0})
    merged = made.both(setting("part", files))
    new = [("a.0.up.base_layer.weight", torch.randn(4 * WIDTH, WIDTH).bfloat16() / 8)]
    assert made.both(lambda p: WeightsUpdater(p).update_weights_from_tensor(new)) != merged
    ours, theirs = (
        dict(stock.iter_materialized_weights(p.modules["transformer"]))
        for p in (made.ours, made.theirs)
    )
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name].cpu(), theirs[name].cpu()) for name in ours)


@pytest.mark.parametrize("sent_as", ["file", "tensors"])
def test_the_device_never_holds_more_than_a_block_of_merged_weights(
    pair, files, monkeypatch, sent_as
):
    from sglang.multimodal_gen.runtime.layers.lora.linear import BaseLayerWithLoRA
    from torch.multiprocessing.reductions import StorageWeakRef

    from sglang_chunkflow.runtime.weight_editor import WeightEditor

    made = pair({"resident": 0.4})
    made.both()
    (streamed,), written, held = made.rank.streamer.models, [], []
    weights = [weight.parameter for block in streamed.blocks for weight in block.weights]
    write, merge = WeightEditor.write, BaseLayerWithLoRA._merge_lora_into_data

    def watched_write(editor, block, name, value):
        written.append((StorageWeakRef(value.untyped_storage()), value.nbytes))
        write(editor, block, name, value)

    def watched_merge(*args):
        bound = sum(weight.nbytes for weight in weights if not is_placeholder(weight))
        held.append(bound + sum(nbytes for alive, nbytes in written if not alive.expired()))
        merge(*args)

    monkeypatch.setattr(WeightEditor, "write", watched_write)
    monkeypatch.setattr(BaseLayerWithLoRA, "_merge_lora_into_data", watched_merge)
    (setting("whole", files) if sent_as == "file" else from_tensors(adapter(1)))(made.ours)
    assert len(written) == 20 and 0 < max(held) <= streamed.blocks[0].raw_bytes
    assert all(alive.expired() for alive, _ in written)


@pytest.mark.parametrize("pack", [True, False])
def test_host_memory_is_at_most_the_raw_weights_and_the_merged_layers_again(pair, files, pack):
    """Which is what stock offload takes."""
    made = pair({"resident": 0.0, "pack": pack})
    made.both(setting("part", files))
    (streamed,) = made.rank.streamer.models
    layers = [layer for name, layer in made.ours.lora_layers.items() if name != "head"]
    bases = [layer.cpu_weight.source.buffer for layer in layers if layer.cpu_weight is not None]
    ours = sum(b.nbytes for b in streamed.blocks) + sum(b.untyped_storage().nbytes() for b in bases)
    stock = sum(block.raw_bytes for block in streamed.blocks)
    stock += sum(layer.weight.nbytes for layer in layers if layer.merged)
    assert ours < 0.75 * stock if pack else ours == stock


def test_a_switch_packs_each_bundle_once_and_pins_nothing_new(pair, files, monkeypatch):
    made = pair({"resident": 0.0})
    made.both(setting("whole", files))
    (streamed,), pack, packed = made.rank.streamer.models, packing.pack, []
    buffers = [block.buffer for block in streamed.blocks]
    monkeypatch.setattr(packing, "pack", lambda *args: packed.append(1) or pack(*args))
    made.both(setting("whole", files, strength=0.9))
    assert len(packed) == 3 * len(BLOCKS)
    assert all(block.buffer is old for block, old in zip(streamed.blocks, buffers, strict=True))


def test_auto_has_a_dynamic_adapter_measured_afresh(pair, files):
    """Its terms take memory, which residents would otherwise fill."""
    made = pair({})

    def after(*call):
        """What the request kept resident in its first step."""
        kept, residents = [], made.rank.streamer.fetcher.residents
        block = made.ours.modules["transformer"].b[2]
        handle = block.register_forward_hook(lambda *_: kept.append(residents.nbytes))
        made.both(*call)
        handle.remove()
        return kept[0]

    assert after() == 0 < after(setting("whole", files, merge_mode="merge"))
    assert after(setting("whole", files, merge_mode="dynamic")) == 0 < after()


def test_a_merge_that_runs_out_of_memory_is_finished_before_the_next_request(
    pair, files, monkeypatch
):
    def run_out(*_):
        raise torch.OutOfMemoryError

    made = pair({"resident": 0.4})
    base = made.both()
    last = {name: tensor for name, tensor in adapter(5).items() if name.startswith("b.2.up")}
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(packing, "pack", run_out)
        from_tensors(last)(made.ours)
    from_tensors(last)(made.theirs)
    assert made.both() != base


@pytest.mark.gpu
def test_layers_that_sglang_compiles(pair, files):
    both = pair({"resident": 0.4}).both
    with torch.compiler.set_stance("default"):
        assert both(setting("part", files, merge_mode="dynamic")) != both(setting("whole", files))


@pytest.mark.gpu
def test_merging_into_parked_weights(pair, files):
    made = pair({"resident": 0.0})
    model = made.ours.modules["transformer"]
    model.park_non_layer_weights(force=True)
    made.ours.set_lora("whole", files["whole"])
    model.park_non_layer_weights(force=True)
    model.restore_non_layer_weights()
    made.theirs.set_lora("whole", files["whole"])
    assert made.both() != made.both(lambda p: p.unmerge_lora_weights())


@only_on("1.0.1")
def test_a_parked_adapter_does_not_come_back_for_another_request(pair, files, tmp_path):
    from sglang.multimodal_gen.configs.sample.lora import LoRAAdapterRequest

    made = pair({"resident": 0.0})
    model, reference = made.ours.modules["transformer"], made.theirs.modules["transformer"]
    save_file(adapter(9), other := tmp_path / "other.safetensors")
    for name, path in (("whole", files["whole"]), ("other", str(other))):
        for pipeline in (made.ours, made.theirs):
            pipeline.apply_request_lora((LoRAAdapterRequest(name, path),))
        model.restore_non_layer_weights()
        made.rank.assert_serves(model, reference)
        # As SGLang parks them, which it does only on a GPU.
        for key, parameter in model.named_parameters():
            if key.startswith("head"):
                model._parked_non_layer_weights[key] = parameter.detach().to("cpu", copy=True)
                parameter.data = model._park_placeholder(parameter)
