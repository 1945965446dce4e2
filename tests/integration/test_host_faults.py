"""Hosts that cannot pin the weights, or cannot hold them."""

import pytest
import torch
from support.host_faults import from_checkpoint, leave_host_memory, refuse_pinning
from support.updates import scattered, update
from support.workers import each_setting

from sglang_chunkflow.device import bounce
from sglang_chunkflow.device.host_memory import host_buffer
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.units import GIB, KIB


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that a toy weight takes several."""
    monkeypatch.setattr(bounce, "PIECE_BYTES", 5 * KIB)


def warnings(caplog):
    return [r.message for r in caplog.records if "sends weights through" in r.message]


def test_pinned_weights_take_no_bounce_buffer(worker, monkeypatch, caplog):
    monkeypatch.delattr(bounce.BounceBuffer, "copy")
    rank = worker(resident=0.0)
    rank.assert_serves(*rank.pair())
    assert not warnings(caplog)


@each_setting
@pytest.mark.parametrize(
    ("limit", "way"), [(10 * KIB, "a small pinned buffer"), (0, "the driver's own buffer")]
)
def test_pinning_fails(worker, caplog, settings, limit, way):
    rank = worker(**settings)
    refuse_pinning(rank, limit)
    model, reference = rank.pair()
    rank.assert_serves(model, reference)
    update({"a.1.up.weight": scattered(reference.a[1].up.weight)}, model, reference)
    rank.assert_serves(model, reference)
    (warning,) = warnings(caplog)
    assert way in warning and "are not pinned" in warning and rank.stats().pinned_bytes == 0


@each_setting
def test_a_memory_limit_leaves_room_to_pin_only_some_blocks(worker, monkeypatch, caplog, settings):
    rank = worker(**settings)
    leave_host_memory(monkeypatch, 3 * GIB, 3 * GIB, 2 * GIB)
    rank.assert_serves(*rank.pair())
    assert sorted(block.pinned for block in rank.streamer.models[0].blocks) == [0, 0, 0, 1, 1]
    assert len(warnings(caplog)) == 1


def test_pinning_fails_for_an_updated_block(worker, caplog):
    rank = worker(resident=0.0, pack=True)
    model, reference = rank.pair()
    refuse_pinning(rank, 10 * KIB)
    update({"a.1.up.weight": scattered(reference.a[1].up.weight)}, model, reference)
    rank.assert_serves(model, reference)
    assert len(warnings(caplog)) == 1 and rank.stats().pinned_bytes < rank.stats().host_bytes


@pytest.mark.gpu
def test_a_refused_pin_leaves_no_cuda_error():
    from sglang_chunkflow.device.cuda import CudaDevice

    device, buffer = CudaDevice(), host_buffer(64 * KIB)
    assert device.pin(buffer) and not device.pin(buffer[:])  # No page is pinned twice.
    assert torch.ones(4, device=device.torch_device).sum().item() == 4


@each_setting
def test_blocks_beyond_host_memory_stream_from_the_checkpoint(
    worker, monkeypatch, tmp_path, caplog, settings
):
    rank, path = worker(**settings), tmp_path / "dit.safetensors"
    leave_host_memory(monkeypatch, 20 * GIB, 20 * GIB, 3 * GIB)
    model, reference = rank.pair(from_checkpoint(rank.dit(), path))
    first, on_disk = rank.assert_serves(model, reference), path.read_bytes()
    blocks = rank.streamer.models[0].blocks
    assert sorted(block.mapped_bytes > 3 * block.nbytes for block in blocks) == [0, 0, 1, 1, 1]
    (warning,) = warnings(caplog)
    assert "read from the checkpoint's files" in warning

    old = {name: w.clone() for name, w in reference.named_parameters() if "up.weight" in name}
    update({name: -weight for name, weight in old.items()}, model, reference)
    assert not torch.equal(rank.assert_serves(model, reference), first)
    assert path.read_bytes() == on_disk and sum(block.mapped_bytes > 0 for block in blocks) == 3


def test_weights_that_lie_in_no_file_and_do_not_fit_are_refused(worker, monkeypatch):
    rank = worker()
    leave_host_memory(monkeypatch, GIB)
    with pytest.raises(ChunkFlowError, match=r"Host memory ran short.*Free some"):
        rank.pair()
