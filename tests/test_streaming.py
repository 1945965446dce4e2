"""Layout, placeholders, running ahead and memory, on toy blocks."""

import gc
import random

import pytest
import torch
import toy
from torch.multiprocessing.reductions import StorageWeakRef

from sglang_chunkflow.device.cpu import CpuDevice
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.stats import RankStats
from sglang_chunkflow.streaming.binding import is_placeholder
from sglang_chunkflow.streaming.host_store import HostBlock
from sglang_chunkflow.streaming.streamer import Streamer
from sglang_chunkflow.units import GIB, KIB, MIB


def add_model(streamer, sizes, fixed_bytes=0):
    """Blocks of four equal weights each."""
    parameters = [
        {name: toy.parameter(torch.zeros(size // 4, dtype=torch.uint8)) for name in "abcd"}
        for size in sizes
    ]
    blocks = [toy.host(block, streamer.device) for block in parameters]
    return streamer.add(blocks, fixed_bytes), parameters


def streamer_with(free_bytes=100 * GIB, **settings):
    device = CpuDevice()
    device.free_bytes = lambda: free_bytes
    return Streamer(device, Settings(**settings), yielding=False)


def run(model, order):
    for block in order:
        model.enter(block)
        model.leave(block)


def report(streamer):
    stats = RankStats(0, "test")
    streamer.report(stats)
    return stats


def test_released_parameters_keep_their_shape_and_read_as_nan(make_device):
    device = make_device()
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn):
        weight = toy.parameter(torch.zeros(5, 7, dtype=dtype))
        toy.host({"w": weight}, device)
        assert (weight.shape, weight.dtype, weight.device) == ((5, 7), dtype, device.torch_device)
        assert is_placeholder(weight)
        assert weight.float().isnan().all()


def test_host_store_keeps_values_strides_and_alignment():
    for seed in range(20):
        parameters = toy.random_parameters(random.Random(seed))
        stored = HostBlock(parameters, CpuDevice()).tensors()
        assert stored.keys() == parameters.keys()
        for name, original in parameters.items():
            assert stored[name].stride() == original.stride()
            assert stored[name].data_ptr() % 256 == 0
            assert torch.equal(toy.raw(stored[name]), toy.raw(original))


@pytest.mark.parametrize("share", [0, 0.3, 0.5, 0.7, 1])
def test_fused_weights_stay_adjacent(share):
    streamer, blocks = streamer_with(resident=share), []
    for _ in range(5):
        weights, biases = torch.randn(3, 9, 7), torch.randn(3, 9)
        blocks.append(
            {
                f"{kind}{i}": toy.parameter(fused[i])
                for i in range(3)
                for kind, fused in (("w", weights), ("b", biases))
            }
        )
    model = streamer.add([toy.host(block, streamer.device) for block in blocks], 0)
    streamer.open(model, 0)
    for index in [*range(5)] * 2:
        model.enter(index)
        for kind in "wb":
            q, k, v = (blocks[index][f"{kind}{i}"] for i in range(3))
            assert k.data_ptr() - q.data_ptr() == v.data_ptr() - k.data_ptr() == q.nbytes
        model.leave(index)


def test_slices_of_a_mapped_checkpoint_are_not_one_bundle():
    checkpoint = torch.zeros(10_000)
    slices = {"a": toy.parameter(checkpoint[1:65]), "b": toy.parameter(checkpoint[-64:])}
    assert [bundle.raw for bundle in HostBlock(slices, CpuDevice()).sizes] == [256, 256]


def test_next_block_is_always_under_way_across_lists_and_steps():
    streamer, sizes = streamer_with(resident=0), [12 * KIB] * 3 + [5 * KIB] * 7
    model, _ = add_model(streamer, sizes)
    streamer.open(model, 0)
    for block in [*range(10)] * 3:
        model.enter(block)
        assert streamer._link.sent_bytes >= model.used_bytes + sizes[(block + 1) % 10]
        model.leave(block)
    assert model.on_demand_loads == 0
    assert report(streamer).buffer_bytes == 24 * KIB


def test_another_block_order_is_learnt():
    streamer = streamer_with(resident=0)
    model, _ = add_model(streamer, [KIB] * 6)
    streamer.open(model, 0)
    run(model, [3, 1, 5, 4, 0] * 2)
    misses = model.on_demand_loads
    run(model, [3, 1, 5, 4, 0] * 3)
    assert model.on_demand_loads == misses > 0


def test_nested_block_call_is_an_error():
    streamer = streamer_with(resident=0)
    model, _ = add_model(streamer, [KIB] * 2)
    streamer.open(model, 0)
    model.enter(0)
    with pytest.raises(RuntimeError, match="nested blocks"):
        model.enter(1)


@pytest.mark.parametrize(("free_bytes", "kept"), [(20 * GIB, False), (60 * GIB, True)])
def test_closing_frees_the_ring_and_keeps_residents_only_with_room(free_bytes, kept):
    streamer = streamer_with(free_bytes, resident=0.5)
    model, parameters = add_model(streamer, [4 * KIB] * 4)
    streamer.open(model, 0)
    run(model, [0, 1, 2])
    model.enter(3)
    residents, ring = (StorageWeakRef(parameters[3][name].untyped_storage()) for name in "ad")
    streamer.close(model)
    assert ring.expired()
    assert residents.expired() != kept
    assert report(streamer).idle_bytes == (8 * KIB if kept else 0)


def test_kept_residents_are_not_sent_again():
    streamer = streamer_with(resident=1)
    model, _ = add_model(streamer, [4 * KIB] * 4)
    for _ in range(2):
        streamer.open(model, 0)
        run(model, range(4))
        streamer.close(model)
    assert streamer._link.sent_bytes == 16 * KIB


def test_auto_leaves_room_for_a_larger_request():
    streamer = streamer_with(2 * GIB + 64 * KIB)
    model, _ = add_model(streamer, [4 * KIB] * 8)
    residents = []
    for hidden_bytes in (0, 1536, GIB):
        streamer.open(model, hidden_bytes)
        streamer.close(model)
        residents.append(report(streamer).resident_bytes)
    assert residents[0] == 32 * KIB > residents[1] > residents[2] == 0
    assert report(streamer).buffer_bytes == 8 * KIB


def test_two_models_share_the_cap():
    streamer = streamer_with(memory=20 * KIB)
    models = [add_model(streamer, [4 * KIB] * 8, fixed_bytes=KIB)[0] for _ in range(2)]
    streamer.prepare()
    for model in models * 2:
        streamer.open(model, 0)
        run(model, range(8))
        assert 16 * KIB <= report(streamer).idle_bytes <= 20 * KIB


def test_share_that_cannot_fit_the_device_is_refused():
    streamer = streamer_with(8 * KIB, resident=1)
    add_model(streamer, [4 * KIB] * 8)
    with pytest.raises(ChunkFlowError, match=r"needs 32KiB .* only 8KiB"):
        streamer.prepare()


@pytest.mark.gpu
@pytest.mark.parametrize("cap", [16 * MIB, 32 * MIB, 75 * MIB, 128 * MIB])
def test_allocator_never_holds_more_than_the_cap(cap):
    from sglang_chunkflow.device.cuda import CudaDevice

    streamer = Streamer(CudaDevice(), Settings(memory=cap), yielding=False)
    model, _ = add_model(streamer, [16 * MIB] * 8)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    streamer.open(model, 0)
    run(model, [*range(8)] * 2)
    model.close(keep_residents=False)
    after = torch.cuda.memory_stats()
    assert after["requested_bytes.all.peak"] - before == report(streamer).weight_bytes <= cap
    assert after["requested_bytes.all.current"] == before
