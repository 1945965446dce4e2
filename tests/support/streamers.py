"""Toy models on a streamer, without SGLang."""

import torch
from support import toy

from sglang_chunkflow.stats import RankStats


def add_model(streamer, sizes, fixed_bytes=0):
    """Blocks of four equal weights each."""
    parameters = [
        {name: toy.parameter(torch.zeros(size // 4, dtype=torch.uint8)) for name in "abcd"}
        for size in sizes
    ]
    blocks = [toy.host(block, streamer.device) for block in parameters]
    return streamer.add(blocks, fixed_bytes), parameters


def hidden(nbytes):
    """A block's inputs, of which only the size counts."""
    return [torch.empty(1, nbytes, 1, dtype=torch.uint8, device="meta")]


def run(streamer, model, order, hidden_bytes=1):
    inputs = hidden(hidden_bytes)
    for block in order:
        streamer.enter(model, block, inputs)
        streamer.leave(model, block)


def report(streamer):
    stats = RankStats(0, "test")
    streamer.report(stats)
    return stats


def add_packed_model(streamer, block_bytes, blocks=8):
    """Blocks of four equal BF16 weights each."""
    generator, device = torch.Generator().manual_seed(0), streamer.device
    weights = (
        {
            n: toy.parameter(torch.randn(block_bytes // 8, generator=generator).bfloat16())
            for n in "abcd"
        }
        for _ in range(blocks)
    )
    return streamer.add([toy.host(block, device, pack=True) for block in weights], 0)
