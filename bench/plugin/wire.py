"""Half of an all-to-all, moved over the host link in both directions at once."""

import torch
import triton
import triton.language as tl

from bench_options import KERNEL

# Few thread blocks, as NCCL uses, so that the exchange leaves the rest of the GPU alone.
_PROGRAMS_EACH_WAY, _WORDS_PER_LOAD = 16, 8192
_NOISE_VALUES = 1 << 20


@triton.jit
def _move(source, target, words, first, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    for start in range(first, words, STRIDE):
        index = start + tl.arange(0, WIDTH)
        tl.store(target + index, tl.load(source + index, mask=index < words), mask=index < words)


@triton.jit
def _both_ways(
    sent, outbox, words_out, inbox, received, words_in, EACH_WAY: tl.constexpr, WIDTH: tl.constexpr
):
    program = tl.program_id(0)
    first = (program % EACH_WAY) * WIDTH
    if program < EACH_WAY:
        _move(sent, outbox, words_out, first, EACH_WAY * WIDTH, WIDTH)
    else:
        _move(inbox, received, words_in, first, EACH_WAY * WIDTH, WIDTH)


class Wire:
    """The pinned buffers that stand in for the peer, and the copies to and from them."""

    def __init__(self) -> None:
        self._inbox = self._outbox = torch.empty(0, dtype=torch.int32)
        self._sender = torch.cuda.Stream() if torch.cuda.is_available() else None

    def reserve(self, nbytes: int, device: torch.device) -> None:
        """Call it outside a collective: it may wait for the device, which a pause would block."""
        if nbytes <= self._inbox.nbytes:
            return
        pinned = device.type == "cuda"
        if pinned:
            torch.cuda.current_stream().synchronize()  # Queued kernels use the old buffers.
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(_NOISE_VALUES, generator=generator, dtype=torch.float32)
        words = noise.bfloat16().view(torch.int32)
        # torch pins in powers of two.
        size = max(1 << (nbytes - 1).bit_length(), words.nbytes) // words.itemsize
        with torch.inference_mode(False):
            self._inbox = torch.empty(size, dtype=torch.int32, pin_memory=pinned)
            self._outbox = torch.empty(size, dtype=torch.int32, pin_memory=pinned)
        self._inbox.view(-1, len(words)).copy_(words)

    def exchange(self, sent: torch.Tensor, received: torch.Tensor, transport: str) -> None:
        sent, received = sent.view(torch.int32), received.view(torch.int32)
        if max(sent.nbytes, received.nbytes) > self._inbox.nbytes:
            raise ValueError(f"an exchange exceeds the {self._inbox.nbytes} bytes reserved")
        inbox, outbox = self._inbox[: len(received)], self._outbox[: len(sent)]
        if self._sender is None:  # A CPU has no link, and one way to copy.
            outbox.copy_(sent)
            received.copy_(inbox)
        elif transport == KERNEL:
            _both_ways[(2 * _PROGRAMS_EACH_WAY,)](
                *(sent, outbox, len(sent)),
                *(inbox, received, len(received)),
                _PROGRAMS_EACH_WAY,
                _WORDS_PER_LOAD,
                num_warps=16,
            )
        else:
            current = torch.cuda.current_stream()
            self._sender.wait_stream(current)
            with torch.cuda.stream(self._sender):
                outbox.copy_(sent, non_blocking=True)
            received.copy_(inbox, non_blocking=True)
            current.wait_stream(self._sender)
