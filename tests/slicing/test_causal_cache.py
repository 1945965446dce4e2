"""What a causal VAE puts in its cache comes back the same, wherever it has been."""

from contextlib import closing

import pytest
import torch

from sglang_chunkflow.device import host_memory
from sglang_chunkflow.planning.budget import VAE_WORKING_FRAMES, VAE_WORKING_MARGIN
from sglang_chunkflow.slicing.causal_cache import (
    CausalCache,
    CopyStreams,
)

CHANNELS = (2, 8, 8, 4)


def entry(chunk, index, side, device):
    shape = 1, CHANNELS[index], 2 if chunk else 1, side, side
    values = torch.randn(shape, device=device).bfloat16()
    return values.contiguous(memory_format=torch.channels_last_3d) if index % 2 else values


@pytest.mark.parametrize(("channels_kept", "on_host"), [(0, 4), (6, 2), (21, 1), (22, 0)])
def test_entries_beyond_the_room_wait_on_the_host(make_device, channels_kept, on_host):
    device = make_device()
    side = 4 if device.name == "CPU" else 1024  # So that a missing wait would show.
    room = (
        (VAE_WORKING_MARGIN * VAE_WORKING_FRAMES * max(CHANNELS) + 2 * channels_kept)
        * side
        * side
        * 2
    )
    streams, expected = CopyStreams(device.new_stream(), device.new_stream()), {}
    with closing(CausalCache(len(CHANNELS) + 1, device, streams, room)) as cache:
        cache[len(CHANNELS)] = "a marker"
        for chunk in range(4):
            moved = 0
            for index in range(len(CHANNELS)):
                if (found := cache[index]) is not None:
                    copy, original = expected[index]
                    assert torch.equal(found, copy) and found.stride() == copy.stride()
                    moved += id(found) != original
                cache[index] = new = entry(chunk, index, side, device.torch_device)
                # Only on a GPU may its memory be reused. A CPU's test needs the id to stay its own.
                expected[index] = new.clone(), id(new)
                expected[chunk, index] = new if device.name == "CPU" else None
            assert cache[len(CHANNELS)] == "a marker"
        assert cache.uses_host == bool(on_host)
        assert moved == on_host or device.name != "CPU"
    assert list(cache) == 5 * [None]


def test_one_wide_entry_does_not_set_the_room_for_all(make_device):
    """Wan 5B's decoder has one, and was measured to work in 23 of its frames."""
    device, wide = make_device(), torch.empty(1, 8, 2, 4, 4)
    entries = [wide[:, :4].clone(), wide, wide[:, :4].clone()]
    streams, spilled = CopyStreams(device.new_stream(), device.new_stream()), []
    for frames in (24, 32):
        room = sum(each.nbytes for each in entries) + frames * wide.nbytes // 2
        with closing(CausalCache(len(entries), device, streams, room)) as cache:
            for index, each in enumerate(entries):
                cache[index] = each.to(device.torch_device)
            spilled.append(cache.uses_host)
    assert spilled == [True, False]


def test_entries_stay_where_the_host_has_no_room(make_device, monkeypatch):
    device = make_device()
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 1 << 29)
    cache = CausalCache(1, device, CopyStreams(device.new_stream(), device.new_stream()), room=0)
    cache[0] = new = entry(0, 0, 4, device.torch_device)
    assert cache[0] is new and not cache.uses_host
