"""A request that fails in mid-step, with the gate shut and copies under way behind it."""

import gc

import pytest
import torch
from support import toy
from support.workers import each_setting

from sglang_chunkflow.device.cuda import CudaDevice
from sglang_chunkflow.integration import collectives
from sglang_chunkflow.store.binding import is_placeholder


@each_setting
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError, KeyboardInterrupt])
def test_the_gate_opens_copies_drain_and_the_next_request_is_right(
    worker, settings, error, monkeypatch
):
    # The watchdog must not count a pause that a busy GPU slowed, or in which garbage was unpinned.
    monkeypatch.setattr(CudaDevice, "gate_patience_s", 10)
    gc.collect()
    rank = worker(yielding=True, chunk_size=4096, **settings)
    (model, reference), streamer, left = rank.pair(), rank.streamer, []

    def transport():
        if left and not left.pop():
            raise error("injected")

    for block in (*model.a, *model.b):
        block.up.register_forward_pre_hook(lambda *_: collectives.exchange(transport))
    # In the first branch's first block, in the second branch, and in the second step.
    for calls in (0, 7, 13):
        left[:] = [False, *[True] * calls]
        with pytest.raises(error, match="injected"):
            rank.request(model)
        streamer.device.current_stream().synchronize()
        assert not getattr(streamer.copy_stream.stream, "queue", ())
        toy.synchronize(streamer.device)
        stats = rank.stats()
        assert not streamer.gate._words.any() and stats.pauses > calls
        assert stats.idle_bytes <= stats.fixed_bytes + stats.resident_bytes
        if error is torch.OutOfMemoryError:
            assert stats.idle_bytes == stats.fixed_bytes
            assert all(map(is_placeholder, (*model.a.parameters(), *model.b.parameters())))
        rank.assert_serves(model, reference)
