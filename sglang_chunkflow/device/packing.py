"""Lossless packing of floating-point weights, in plain torch. `docs/packing.md` has the format.

Nearly all exponents of a tile lie among eight consecutive values, so their low three bits tell
the high ones. The high bits are dropped, and an escape corrects each wrong guess.
FP32 that holds only BF16 values first loses its lower halves, which are zeros. FP8 has codes
of its own, in the same rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_chunkflow.device import fp8_codes

POSITION_BITS = 11
TILE = 1 << POSITION_BITS  # Elements.
ROW_WORDS = 64
ROW_BYTES = 4 * ROW_WORDS
_CODE_BITS = 3
# Element numbers then fit the 32 bits that headers and the kernel count in.
MAX_RAW_BYTES = 4 << 30

_WINDOW = 1 << _CODE_BITS
_MAX_PERCENT = 95
# Odd, so that the sample cannot fall in step with a matrix's columns.
_SAMPLE_STRIDE = 5
# A GPU needs large pieces to hide its launches; a CPU wants them to stay in its cache.
_GPU_PIECE_BYTES = 48 << 20
_CPU_PIECE_BYTES = 1 << 20
# FP8 takes this many times the scratch memory.
_FP8_SCRATCH = 12
_ESCAPES_AT_ONCE = 1 << 19
_UPPER_HALF = -1 << 16


@dataclass(frozen=True)
class Format:
    """The bit fields of a dtype. Masks cover every element of a 32-bit word."""

    width: int  # Bits in an element, and so rows in a raw tile.
    mantissa: int

    @cached_property
    def low(self) -> int:
        """The bits below the dropped ones: the mantissa and the code."""
        return self.mantissa + _CODE_BITS

    @cached_property
    def dropped(self) -> int:
        """Bits that an element loses, and so rows that a tile loses."""
        return self.width - 1 - self.low

    @cached_property
    def kept(self) -> int:
        return self.width - self.dropped

    @property
    def groups(self) -> int:
        """How often an element's low bits fill the gap that the dropped bits leave."""
        return self.low // self.dropped

    @property
    def loose_bits(self) -> tuple[int, ...]:
        """The kept bits that are in no group. The last is the sign."""
        return (*range(self.groups * self.dropped, self.low), self.width - 1)

    @property
    def ones(self) -> int:
        return (1 << 32) // ((1 << self.width) - 1)

    @property
    def code_mask(self) -> int:
        return ((_WINDOW - 1) << self.mantissa) * self.ones

    @property
    def gap_mask(self) -> int:
        return (((1 << self.dropped) - 1) << self.low) * self.ones

    @property
    def integer(self) -> torch.dtype:
        return {8: torch.int8, 16: torch.int16, 32: torch.int32}[self.width]


# A sign and a code of five bits, however the type divides its magnitude.
FP8 = Format(width=8, mantissa=2)
FORMATS = {
    torch.bfloat16: Format(width=16, mantissa=7),
    torch.float16: Format(width=16, mantissa=10),
    torch.float32: Format(width=32, mantissa=23),
    torch.float8_e4m3fn: FP8,
    torch.float8_e5m2: FP8,
}


@dataclass(frozen=True)
class Layout:
    """Where a packed tensor's parts lie: dense rows, raw tail, headers, escapes, padding."""

    dtype: torch.dtype
    raw_bytes: int
    escapes: int  # In 16-bit words, each of which holds four of FP8's nibbles.
    widens: bool  # The tiles are FP32, and are held as BF16.

    @cached_property
    def form(self) -> Format:
        """The format that the tiles are held in."""
        return FORMATS[torch.bfloat16 if self.widens else self.dtype]

    @cached_property
    def tiles(self) -> int:
        return self.raw_bytes // (TILE * self.dtype.itemsize)

    @cached_property
    def tail_bytes(self) -> int:
        return self.raw_bytes % (TILE * self.dtype.itemsize)

    @property
    def tail_at(self) -> int:
        return self.tiles * self.form.kept * ROW_BYTES

    @property
    def headers_at(self) -> int:
        return self.tail_at + self.tail_bytes

    @property
    def escapes_at(self) -> int:
        return self.headers_at + 8 * (self.tiles + 1)

    @cached_property
    def nbytes(self) -> int:
        return -(-(self.escapes_at + 2 * self.escapes) // ROW_BYTES) * ROW_BYTES


class Unpacking(NamedTuple):
    """Packed bytes within a buffer, and where they are restored to. Without a layout, raw ones."""

    buffer: Tensor
    at: int
    layout: Layout | None
    out: Tensor

    @property
    def packed(self) -> Tensor:
        return self.buffer.narrow(0, self.at, (self.layout or self.out).nbytes)


def pack(raw: Tensor, dtype: torch.dtype) -> tuple[Tensor, Layout] | None:
    """Pack the flat bytes of a `dtype` tensor, on their device.

    None for a dtype not in `FORMATS`, past `MAX_RAW_BYTES`, or if less than 5% would be saved.
    """
    if raw.dtype != torch.uint8 or raw.dim() != 1 or len(raw) % ROW_BYTES:
        raise ValueError(f"Only flat bytes in a multiple of {ROW_BYTES} can be packed.")
    if dtype not in FORMATS or len(raw) > MAX_RAW_BYTES:
        return None
    layout = Layout(dtype, len(raw), escapes=0, widens=False)
    if not _is_worthwhile(layout):
        return None
    return (_pack_fp8 if layout.form is FP8 else _pack_wide)(raw, layout)


def unpack(packed: Tensor, layout: Layout, out: Tensor) -> None:
    """Restore the raw bytes into the first `layout.raw_bytes` of `out`."""
    check_buffers(packed.numel(), layout, out.numel())
    dense, packed_tail, headers, escapes = _split_packed(packed, layout)
    tiles, tail = _split_raw(out, layout)
    tail.copy_(packed_tail)
    if layout.form is FP8:
        _unpack_fp8(dense, headers, escapes, tiles)
    else:
        _unpack_wide(dense, headers, escapes, tiles, layout)


def _pack_wide(raw: Tensor, layout: Layout) -> tuple[Tensor, Layout] | None:
    tiles, tail = _split_raw(raw, layout)
    layout = replace(layout, widens=layout.dtype == torch.float32 and _holds_bf16(tiles))
    form = layout.form

    # Escapes come first, since their number decides the size and whether to pack at all.
    headers = raw.new_zeros((layout.tiles + 1, 2), dtype=torch.int32)
    starts, tops = headers.unbind(1)
    entries = []
    for piece in _pieces(tiles):
        rows = _narrow(tiles[piece]) if layout.widens else tiles[piece]
        tops[piece] = _choose_tops(rows, form, form.mantissa, _WINDOW)
        errors = _guess_errors(rows, tops[piece], form).view(form.integer).flatten()
        wrong = errors.nonzero().flatten()  # The piece's one wait for the device.
        edges = torch.arange(0, len(errors), TILE, device=raw.device)
        starts[piece] = torch.searchsorted(wrong, edges) + layout.escapes
        layout = replace(layout, escapes=layout.escapes + len(wrong))
        if not _is_worthwhile(layout):
            return None
        entries += [_escape_entries(errors, at, form) for at in wrong.split(_ESCAPES_AT_ONCE)]
        del rows, errors, wrong  # Or two pieces' worth would be held at once.
    starts[-1:].fill_(layout.escapes)

    packed, dense, escapes = _new_packed(layout, tail, headers)
    for piece in _pieces(tiles):
        _fold(_narrow(tiles[piece]) if layout.widens else tiles[piece], form, dense[piece])
    torch.cat(entries, out=escapes)
    return packed, layout


def _unpack_wide(
    dense: Tensor, headers: Tensor, escapes: Tensor, tiles: Tensor, layout: Layout
) -> None:
    form = layout.form
    starts, tops = headers.unbind(1)
    for piece in _pieces(tiles):
        rows = torch.empty_like(tiles[piece, : form.width]) if layout.widens else tiles[piece]
        _unfold(dense[piece], form, rows)
        rows ^= _guess_errors(rows, tops[piece], form)
        if layout.widens:
            _widen(rows, tiles[piece])

    tile = torch.repeat_interleave(starts.diff().long(), output_size=layout.escapes)
    wrong = tile * TILE + (escapes & (TILE - 1))
    errors = (escapes >> POSITION_BITS) & ((1 << form.dropped) - 1)
    if layout.widens:  # To the upper half of the FP32 element that `_narrow` took it from.
        row, column, half = wrong // (2 * ROW_WORDS), wrong // 2 % ROW_WORDS, wrong % 2
        wrong = 2 * ((2 * row + half) * ROW_WORDS + column) + 1
    tiles.view(form.integer).view(-1)[wrong] ^= errors.to(form.integer) << form.low


def _pack_fp8(raw: Tensor, layout: Layout) -> tuple[Tensor, Layout] | None:
    tiles, tail = _split_raw(raw, layout)
    headers = raw.new_zeros((layout.tiles + 1, 2), dtype=torch.int32)
    starts, tops = headers.unbind(1)
    for piece in _pieces(tiles):
        tops[piece] = _choose_tops(tiles[piece], FP8, 0, fp8_codes.WINDOW)
        starts[1:][piece] = fp8_codes.count_words(tiles[piece], tops[piece])
    layout = replace(layout, escapes=int(starts.cumsum_(0)[-1]))
    if not _is_worthwhile(layout):
        return None

    packed, dense, escapes = _new_packed(layout, tail, headers)
    rest = escapes.view(torch.uint8)
    for piece in _pieces(tiles):
        codes, nibbles = fp8_codes.encode(tiles[piece], tops[piece])
        _fold(codes, FP8, dense[piece])
        rest[: len(nibbles)] = nibbles
        rest = rest[len(nibbles) :]
    return packed, layout


def _unpack_fp8(dense: Tensor, headers: Tensor, escapes: Tensor, tiles: Tensor) -> None:
    starts, tops = headers.unbind(1)
    for piece in _pieces(tiles):
        _unfold(dense[piece], FP8, tiles[piece])
        nibbles = escapes[starts[piece.start] : starts[piece.stop]].view(torch.uint8)
        fp8_codes.decode(tiles[piece], tops[piece], nibbles)


def check_buffers(packed_bytes: int, layout: Layout, out_bytes: int) -> None:
    if packed_bytes < layout.nbytes or out_bytes < layout.raw_bytes:
        raise ValueError(
            f"Unpacking takes {layout.nbytes} bytes to {layout.raw_bytes}, "
            f"but the buffers hold {packed_bytes} and {out_bytes}."
        )


def _is_worthwhile(layout: Layout) -> bool:
    return 100 * layout.nbytes <= _MAX_PERCENT * layout.raw_bytes


def _split_raw(raw: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    tail_at = layout.raw_bytes - layout.tail_bytes
    tiles = raw[:tail_at].view(torch.int32).view(layout.tiles, -1, ROW_WORDS)
    return tiles, raw[tail_at : layout.raw_bytes]


def _split_packed(packed: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (
        packed[: layout.tail_at].view(torch.int32).view(layout.tiles, -1, ROW_WORDS),
        packed[layout.tail_at : layout.headers_at],
        packed[layout.headers_at : layout.escapes_at].view(torch.int32).view(-1, 2),
        packed[layout.escapes_at : layout.nbytes].view(torch.int16)[: layout.escapes],
    )


def _new_packed(layout: Layout, tail: Tensor, headers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The buffer, and the dense rows and escapes that it still lacks."""
    packed = tail.new_empty(layout.nbytes)
    packed[-ROW_BYTES:].zero_()  # The padding.
    dense, packed_tail, packed_headers, escapes = _split_packed(packed, layout)
    packed_tail.copy_(tail)
    packed_headers.copy_(headers)
    return packed, dense, escapes


def _pieces(tiles: Tensor) -> Iterator[slice]:
    on_gpu = _GPU_PIECE_BYTES // (_FP8_SCRATCH if tiles.shape[1] == FP8.width else 1)
    piece_bytes = _CPU_PIECE_BYTES if tiles.is_cpu else on_gpu
    step = piece_bytes // (tiles.shape[1] * ROW_BYTES)
    return (slice(at, min(at + step, len(tiles))) for at in range(0, len(tiles), step))


def _holds_bf16(tiles: Tensor) -> bool:
    lower_halves = tiles.view(torch.int16)[..., ::2]
    return not any(lower_halves[piece].any() for piece in _pieces(tiles))


def _narrow(tiles: Tensor) -> Tensor:
    """FP32 tiles as BF16 ones. Two rows share one column by column, so widening is elementwise."""
    return (tiles[:, ::2] >> 16).bitwise_and_(~_UPPER_HALF).bitwise_or_(tiles[:, 1::2])


def _widen(narrow: Tensor, tiles: Tensor) -> None:
    torch.bitwise_left_shift(narrow, 16, out=tiles[:, ::2])
    torch.bitwise_and(narrow, _UPPER_HALF, out=tiles[:, 1::2])


def _choose_tops(tiles: Tensor, form: Format, shift: int, window: int) -> Tensor:
    """The top of the window that holds most of a sample, by the bits from `shift` up."""
    values = 1 << (form.width - 1 - shift)
    sample = tiles.view(form.integer).flatten(1)[:, ::_SAMPLE_STRIDE]
    exponents = (sample >> shift).bitwise_and_(values - 1).long()
    counts = tiles.new_zeros((len(tiles), 1 + values))
    counts[:, 1:].scatter_add_(1, exponents, counts.new_ones(()).expand_as(exponents))
    below = counts.cumsum(1, dtype=torch.int32)
    return (below[:, window:] - below[:, :-window]).argmax(1) + (window - 1)


def _guess_errors(tiles: Tensor, tops: Tensor, form: Format) -> Tensor:
    """What is in each element's gap, XOR the high exponent bits that its code implies."""
    # The window's one exponent that ends in `code` shares its high bits with `top - code`.
    guess = tiles & form.code_mask
    torch.sub((tops * (form.ones << form.mantissa))[:, None, None], guess, out=guess)
    return guess.bitwise_xor_(tiles).bitwise_and_(form.gap_mask)


def _escape_entries(errors: Tensor, wrong: Tensor, form: Format) -> Tensor:
    high = (errors[wrong] >> form.low) << POSITION_BITS
    return ((wrong & (TILE - 1)) | high).to(torch.int16)


def _fold(tiles: Tensor, form: Format, dense: Tensor) -> None:
    """Copy each tile's first rows, with the kept bits of its last rows in their gaps."""
    first, last = tiles[:, : form.kept], tiles[:, form.kept :]
    for at in range(0, form.groups * form.dropped, form.dropped):
        torch.bitwise_left_shift(last, form.low - at, out=dense[:, at : at + form.dropped])
    places = _gap_places(form, tiles.device)
    for row, bit in enumerate(form.loose_bits, form.groups * form.dropped):
        bits = (last >> bit).bitwise_and_(form.ones).bitwise_left_shift_(places)
        torch.sum(bits, 1, dtype=torch.int32, out=dense[:, row])
    dense.bitwise_and_(form.gap_mask).bitwise_or_(first & ~form.gap_mask)


def _unfold(dense: Tensor, form: Format, tiles: Tensor) -> None:
    """Put every kept bit back in its place. The gaps are left holding anything."""
    tiles[:, : form.kept] = dense
    last = (dense[:, : form.dropped] & form.gap_mask).bitwise_right_shift_(form.low)
    for at in range(form.dropped, form.groups * form.dropped, form.dropped):
        group = dense[:, at : at + form.dropped] & form.gap_mask
        last |= group.bitwise_right_shift_(form.low - at)
    places = _gap_places(form, dense.device)
    for row, bit in enumerate(form.loose_bits, form.groups * form.dropped):
        last |= (dense[:, row, None] >> places).bitwise_and_(form.ones).bitwise_left_shift_(bit)
    tiles[:, form.kept :] = last


def _gap_places(form: Format, device: torch.device) -> Tensor:
    return torch.arange(form.low, form.width - 1, dtype=torch.int32, device=device)[:, None]
