"""Half of an all-to-all, moved over the host link in both directions at once."""

import torch
import triton
import triton.language as tl

COPY_ENGINE, KERNEL = "copy engine", "kernel"

_MAX_BYTES = 512 << 20
# Few thread blocks, as NCCL uses, so that the exchange leaves the rest of the GPU alone.
_PROGRAMS_EACH_WAY, _WORDS_PER_LOAD = 16, 8192


@triton.jit
def _move(source, target, words, first, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    for start in range(first, words, STRIDE):
        index = start + tl.arange(0, WIDTH)
        tl.store(target + index, tl.load(source + index, mask=index < words), mask=index < words)


@triton.jit
def _both_ways(sent, outbox, inbox, received, words, EACH_WAY: tl.constexpr, WIDTH: tl.constexpr):
    program = tl.program_id(0)
    first = (program % EACH_WAY) * WIDTH
    if program < EACH_WAY:
        _move(sent, outbox, words, first, EACH_WAY * WIDTH, WIDTH)
    else:
        _move(inbox, received, words, first, EACH_WAY * WIDTH, WIDTH)


class Wire:
    def __init__(self) -> None:
        noise = torch.randn(1 << 20, generator=torch.Generator().manual_seed(0)).bfloat16()
        self._inbox = noise.repeat(_MAX_BYTES // noise.nbytes).view(torch.int32).pin_memory()
        self._outbox = torch.empty_like(self._inbox, pin_memory=True)
        self._sender = torch.cuda.Stream()

    def exchange(self, output: torch.Tensor, tensor: torch.Tensor, transport: str) -> None:
        own, sent = tensor.view(torch.int32).chunk(2)
        kept, received = output.view(torch.int32).chunk(2)
        if sent.nbytes > _MAX_BYTES:
            raise ValueError(f"an exchange of {sent.nbytes} bytes exceeds {_MAX_BYTES}")
        inbox, outbox = self._inbox[: len(sent)], self._outbox[: len(sent)]
        kept.copy_(own)
        if transport == KERNEL:
            _both_ways[(2 * _PROGRAMS_EACH_WAY,)](
                sent,
                outbox,
                inbox,
                received,
                len(sent),
                _PROGRAMS_EACH_WAY,
                _WORDS_PER_LOAD,
                num_warps=16,
            )
            return
        current = torch.cuda.current_stream()
        self._sender.wait_stream(current)
        with torch.cuda.stream(self._sender):
            outbox.copy_(sent, non_blocking=True)
        received.copy_(inbox, non_blocking=True)
        current.wait_stream(self._sender)
