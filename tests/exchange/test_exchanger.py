"""V-First and V-Major in plain torch, against what the tokens ought to be."""

import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from support.ranks import on_forks

from sglang_chunkflow.device.cpu import CpuDevice, CpuStream
from sglang_chunkflow.exchange.exchanger import Exchanger, Thinning
from sglang_chunkflow.exchange.projection import Splitter
from sglang_chunkflow.exchange.transport import Transport
from sglang_chunkflow.exchange_settings import ExchangeSettings
from sglang_chunkflow.fetch.gate import Gate

HEADS, WIDTH = 4, 8


class Scene:
    """Every rank's Q, K and V, the same in each process, and one rank's exchange of them."""

    def __init__(self, rank, lengths, groups=None, batch=2):
        self.rank, self.lengths = rank, lengths
        transport = Transport(None, rank, len(lengths), groups)
        self.exchanger = Exchanger(CpuDevice(rank), transport, nullcontext, nullcontext)
        self.shape = 3, batch, sum(lengths), HEADS, WIDTH

    def draw(self, seed):
        return torch.randn(self.shape, generator=torch.Generator().manual_seed(seed)).bfloat16()

    def exchange(self, qkv, thinning=None, early=()):
        """`early` are the lengths of the runs in which V is sent early."""
        q, k, v = qkv.split(self.lengths, 2)[self.rank]
        values = v.split([run[self.rank] for run in early], 1) if early else ()
        for value, lengths in zip(values, early, strict=True):
            self.exchanger.send_early(value, lengths, thinning)
        return torch.stack(self.exchanger.exchange(q, k, v, self.lengths, thinning))

    def own_heads(self, qkv):
        return qkv.chunk(len(self.lengths), 3)[self.rank]


@pytest.mark.parametrize(("size", "groups"), [(2, None), (4, ((0, 2), (1, 3)))])
def test_exact_however_v_is_sent(size, groups):
    def work(rank):
        rng = random.Random(0)
        for seed in range(12):
            runs = [[rng.randint(1, 6) for _ in range(size)] for _ in range(1 + seed % 2)]
            scene = Scene(rank, list(map(sum, zip(*runs, strict=True))), groups, 1 + seed % 3)
            for step, (early, thin) in enumerate([((), 0), (runs, 0), (runs, 1), (runs, 1)]):
                qkv, thinning = scene.draw(seed + step), Thinning("a", step, 0) if thin else None
                assert torch.equal(scene.exchange(qkv, thinning, early), scene.own_heads(qkv))
            traffic = scene.exchanger.traffic
            assert traffic.sent_bytes == traffic.full_bytes > 0
            assert traffic.early_sends == 3 * len(runs)

    on_forks(size, work)


@pytest.mark.parametrize("early", [False, True])
def test_v_major_sends_the_tokens_furthest_from_what_was_last_sent(early):
    lengths, counts = [9, 6], [5, 3]

    def work(rank):
        scene = Scene(rank, lengths)
        known = {}
        for step in range(4):
            for branch in (0, 1):
                qkv = scene.draw(10 * step + branch)
                kept = known.setdefault(branch, qkv.clone())
                distance = (qkv[2] - kept[2]).float().abs().sum((2, 3))
                for batch, row in enumerate(distance):
                    for part, first, count in zip(row.split(lengths), (0, 9), counts, strict=True):
                        rows = part.argsort(descending=True)[:count] + first
                        kept[:, batch, rows] = qkv[:, batch, rows]
                ours = scene.exchange(qkv, Thinning(branch, step, 0.5), [lengths] * early)
                assert torch.equal(ours, scene.own_heads(kept))
                assert torch.equal(kept, qkv) == (step == 0)
        scene.exchanger.reset()
        return scene.exchanger.traffic

    token = 2 * HEADS * WIDTH * 2
    for traffic, length, count in zip(on_forks(2, work), lengths, counts, strict=True):
        assert traffic.full_bytes == 8 * length * 3 * token // 2
        assert traffic.sent_bytes == (2 * length + 6 * count) * 3 * token // 2 + 6 * count * 2 * 4
        assert traffic.cache_bytes == 2 * (length + 3 * sum(lengths) / 2) * token


def test_v_major_never_uses_the_cache_of_other_work():
    def work(rank):
        scene = Scene(rank, [4, 4])

        def is_exact(step):
            qkv = scene.draw(random.Random(step + len(seen)).randrange(1000))
            seen.append(step)
            return torch.equal(scene.exchange(qkv, Thinning("a", step, 0.9)), scene.own_heads(qkv))

        seen = []
        assert [is_exact(step) for step in (3, 4, 1, 5)] == [True, False, True, False]
        scene.exchanger.reset()
        assert is_exact(6)
        scene.lengths = [4, 6]  # Only one rank's own shape changes.
        scene.shape = 3, 2, 10, HEADS, WIDTH
        assert is_exact(7)

    on_forks(2, work)


def test_schedule():
    def shares(steps=50, **schedule):
        settings = ExchangeSettings(("v-major",), **schedule)
        return [settings.skip_share(step, steps) for step in range(steps)]

    paper = shares()
    assert [step for step, share in enumerate(paper) if not share] == [*range(6), 10, 20, 30, 40]
    assert paper[27] == 0.5 and paper[49] == 1
    assert shares(5, skip=(0.3, 0.3), warmup=0, refresh=3) == [0, 0.3, 0.3, 0, 0.3]
    assert shares(5, skip=(0.5, 1), warmup=2, refresh=0) == [0, 0, 0.5, 0.75, 1]
    assert shares(1) == [0] and not any(shares(skip=(0, 0)))


class Mirror(Transport):
    """One rank, whose exchange is a copy on the current stream that runs late."""

    def __init__(self, device):
        super().__init__(None, 0, 1)
        self.device, self.streams = device, []

    def all_to_all(self, received, sent, sizes):
        stream = self.device.current_stream()
        self.streams.append(stream.key)
        if isinstance(stream, CpuStream):
            received.zero_()
            stream.submit(lambda: received.copy_(sent))
        else:
            torch.cuda._sleep(20_000_000 if len(self.streams) == 1 else 0)
            received.copy_(sent)


def early_exchange(device, side_pause=nullcontext):
    transport = Mirror(device)
    exchanger = Exchanger(device, transport, nullcontext, side_pause)
    qkv = torch.randn(3, 1, 5, HEADS, WIDTH).to(device.torch_device)
    exchanger.send_early(qkv[2], [5])
    return torch.equal(torch.stack(exchanger.exchange(*qkv, [5])), qkv), transport.streams


def test_attention_waits_for_an_early_v(make_device, monkeypatch):
    assert all(early_exchange(make_device(seed))[0] for seed in range(30))
    monkeypatch.setattr(Exchanger, "_wait_for_side", lambda _: None)
    assert not all(early_exchange(make_device(seed))[0] for seed in range(30))


def test_early_v_shuts_a_gate_of_its_own_stream(make_device):
    device = make_device()
    gate = Gate(device)
    is_right, (side, main) = early_exchange(device, gate.pause)
    assert is_right and main == device.current_stream().key != side
    assert list(gate._flags) == [side] and (gate.pauses, gate.escapes) == (1, 0)


def test_v_of_a_failed_block_is_not_taken_for_the_next():
    device = CpuDevice()
    exchanger = Exchanger(device, Mirror(device), nullcontext, nullcontext)
    stale, *qkv = torch.randn(4, 1, 5, HEADS, WIDTH)
    exchanger.send_early(stale[:, :3], [3])
    with pytest.raises(RuntimeError, match="not this attention's"):
        exchanger.exchange(*qkv, [5])
    exchanger.reset()
    assert torch.equal(exchanger.exchange(*qkv, [5])[2], qkv[2])


@pytest.mark.parametrize("changes_bits", [False, True])
def test_projection_is_split_only_where_no_bit_changes(changes_bits, caplog):
    calls = []

    def linear(x, weight, bias):
        calls.append(len(bias))
        output = F.linear(x, weight, bias)
        output[0, 0] += 0.5 * (changes_bits and len(bias) == 4)
        return output

    x, weight, bias = (torch.randint(-3, 4, size).float() for size in ((5, 4), (12, 4), (12,)))
    splitter = Splitter(linear)
    for _ in range(2):
        calls.clear()
        parts = splitter.project(x, weight, bias, (8, 4), lambda v: calls.append(v.tolist()))
        assert torch.equal(torch.cat(parts, -1), F.linear(x, weight, bias))
    value, (trial,) = parts[1].tolist(), splitter.trials
    assert calls == ([12, value] if changes_bits else [4, value, 8])
    assert (trial.changed_share, trial.largest_change) == (changes_bits / 60, changes_bits / 2)
    assert caplog.text.count("changes 1.7% of its values, by up to 0.5") == changes_bits
