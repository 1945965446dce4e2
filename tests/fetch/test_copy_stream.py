"""Pinned weights go straight to the device, and others through the bounce buffer."""

import random
from itertools import pairwise

import pytest
import torch
from support import toy

from sglang_chunkflow.device import bounce
from sglang_chunkflow.device.cpu import CpuDevice
from sglang_chunkflow.fetch.copies import Copy
from sglang_chunkflow.fetch.copy_stream import CopyStream
from sglang_chunkflow.store.backing import PrivateBacking
from sglang_chunkflow.store.host_block import HostBlock
from sglang_chunkflow.units import KIB


@pytest.mark.parametrize("seed", range(8))
def test_a_half_of_the_bounce_buffer_is_never_refilled_while_it_is_sent(
    make_device, monkeypatch, seed
):
    monkeypatch.setattr(bounce, "PIECE_BYTES", 5 * KIB)
    device, rng = make_device(seed), random.Random(seed)
    copies = CopyStream(device, gate=None, chunk_bytes=rng.choice([None, 7 * KIB]))
    source = PrivateBacking(torch.randint(256, (64 * KIB,), dtype=torch.uint8))
    expected = source.buffer.clone()
    target = torch.zeros_like(expected, device=device.torch_device)
    toy.synchronize(device)
    cuts = [0, *sorted(rng.sample(range(1, len(expected)), 6)), len(expected)]
    for start, end in pairwise(cuts):
        toy.dawdle(device, copies.stream, 1)
        copies.send(0, Copy(source, start, end - start, None, 0), target, start)
    source.buffer.zero_()  # Only the bounce buffer may be read late.
    copies.stream.synchronize()
    assert torch.equal(target.cpu(), expected)


def test_only_unpinned_blocks_take_the_bounce_buffer_and_one_warning_says_so(monkeypatch, caplog):
    device, bounced = CpuDevice(), []
    monkeypatch.setattr(bounce.BounceBuffer, "copy", lambda *call: bounced.append(call[-1]))
    pinned = toy.host({"w": toy.parameter(torch.ones(KIB, dtype=torch.uint8))}, device)
    unpinned = HostBlock({"w": toy.parameter(torch.ones(2 * KIB, dtype=torch.uint8))}, device)
    copies = CopyStream(device, gate=None, chunk_bytes=None)
    copies.prepare([pinned])
    assert not caplog.records
    for block in (unpinned, pinned, unpinned):
        copies.prepare([block])
        copy = Copy(block.stored[0].source, 0, block.nbytes, None, 0)
        copies.send(0, copy, copies.allocate(block.nbytes), 0)
    assert bounced == [2 * KIB, 2 * KIB] and len(caplog.records) == 1
