"""Host bytes on their way to the device for an update."""

import pytest
import torch
from support import toy

from sglang_chunkflow.device.host_memory import host_buffer
from sglang_chunkflow.units import MIB


@pytest.mark.parametrize("memory", ["pinned", "pageable", "nothing can be pinned"])
def test_an_upload_is_a_whole_copy_at_any_size(make_device, memory):
    device, source = make_device(), host_buffer(41 * MIB)
    if memory == "pinned":
        assert device.pin(source)
    elif memory != "pageable":
        device.pin = lambda _: False
    for seed, nbytes in enumerate([0, 1, 8 * MIB, 8 * MIB + 1, 16 * MIB, 40 * MIB + 3]):
        part = source[5 : 5 + nbytes].random_(generator=torch.Generator().manual_seed(seed))
        expected = part.clone()
        toy.dawdle(device, device.current_stream(), 25)  # The copies queue up behind it.
        with torch.inference_mode(seed % 2 == 1):
            uploaded = device.upload(part)
        part.zero_()
        assert uploaded.device == device.torch_device and torch.equal(uploaded.cpu(), expected)


@pytest.mark.gpu
def test_an_upload_does_not_overwrite_the_last_piece_of_the_one_before(monkeypatch):
    from sglang_chunkflow.device.cuda import CudaDevice

    def then_dawdle(stream):
        synchronize(stream)
        torch.cuda._sleep(50_000_000)

    device, synchronize = CudaDevice(), torch.cuda.Stream.synchronize
    monkeypatch.setattr(torch.cuda.Stream, "synchronize", then_dawdle)
    uploads = [device.upload(host_buffer(24 * MIB).fill_(value)) for value in (1, 2)]
    assert [upload.unique().tolist() for upload in uploads] == [[1], [2]]
