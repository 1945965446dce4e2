"""The Triton kernels that restore what `packing.pack` packed."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from sglang_chunkflow.device import fp8_codes, packing
from sglang_chunkflow.device.packing import Unpacking

_ROW_WORDS = tl.constexpr(packing.ROW_WORDS)
_POSITION_BITS = tl.constexpr(packing.POSITION_BITS)
_POSITION_MASK = tl.constexpr(packing.TILE - 1)
_BYTES = tl.constexpr(packing.FP8.ones)
_LONG_CODES = tl.constexpr(fp8_codes.LONG_CODES)
_SHORT_OFFSET = tl.constexpr(fp8_codes.SHORT_OFFSET)


class Launch(NamedTuple):
    """The shape of one program. `bench/run.py packing --sweep` compares them."""

    tiles: int  # With two a warp, each thread moves 16 bytes of every row.
    warps: int
    escapes: int  # How many it applies at a time.


LAUNCH = Launch(tiles=4, warps=2, escapes=128)
# The most tensors in a launch. They come as arguments, since a table would need a copy of its own.
TENSORS = 16
_ALIGNMENT = 16
_NO_PROGRAM = (1 << 31) - 1
# Triton's own look-up takes longer than the launch, and small requests wait for the host.
_compiled: dict[Hashable, Any] = {}


def unpack(tensors: Iterable[Unpacking], launch: Launch = LAUNCH) -> None:
    """As `packing.unpack`, on the current stream, in one launch for all tensors of a kind.

    The first call for a dtype compiles and loads the kernel. So does the first that widens.
    """
    kinds: dict[Hashable, list[Unpacking]] = {}
    for tensor in tensors:
        if tensor.layout is None:
            tensor.out.copy_(tensor.packed)
        else:
            kinds.setdefault((tensor.layout.dtype, tensor.layout.widens), []).append(tensor)
    for alike in kinds.values():
        for at in range(0, len(alike), TENSORS):
            _launch(alike[at : at + TENSORS], launch)


def _launch(tensors: Sequence[Unpacking], launch: Launch) -> None:
    sources, targets = [0] * TENSORS, [0] * TENSORS
    rows, firsts, programs = [0] * TENSORS, [_NO_PROGRAM] * TENSORS, 0
    for i, (buffer, at, layout, out) in enumerate(tensors):
        assert layout is not None, "raw bytes are copied"
        packing.check_buffers(buffer.numel() - at, layout, out.numel())
        sources[i], targets[i] = buffer.data_ptr() + at, out.data_ptr()
        if (sources[i] | targets[i]) % _ALIGNMENT:
            raise ValueError(f"Unpacking needs buffers that are aligned to {_ALIGNMENT} bytes.")
        rows[i], firsts[i] = layout.raw_bytes // packing.ROW_BYTES, programs
        programs += -(-layout.tiles // launch.tiles)
    assert layout is not None
    form, function = layout.form, unpack_tiles
    shape: tuple[int, ...] = form.width, form.mantissa, layout.widens, launch.tiles, launch.escapes
    if form is packing.FP8:
        function, shape = unpack_fp8_tiles, (launch.tiles,)
    variant = out.get_device(), layout.dtype, layout.widens, launch
    if variant not in _compiled:
        # Triton specialises on a tuple's ones and multiples of 16, so it gets to see neither.
        pointers, numbers = (out,) * TENSORS, (_NO_PROGRAM,) * TENSORS
        examples = pointers, pointers, numbers, numbers, *shape
        _compiled[variant] = function.warmup(*examples, grid=(1,), num_warps=launch.warps)
    _compiled[variant][programs, 1, 1](*map(tuple, (sources, targets, rows, firsts)), *shape)


@triton.jit
def unpack_tiles(
    sources,
    targets,
    raw_rows,
    firsts,
    WIDTH: tl.constexpr,
    MANTISSA: tl.constexpr,
    WIDENS: tl.constexpr,
    TILES: tl.constexpr,
    ESCAPES: tl.constexpr,
):
    # These mirror `packing.Format` and `packing.Layout`. Sizes come in rows, which lets the
    # compiler prove 16-byte alignment without specialising on them.
    LOW: tl.constexpr = MANTISSA + 3
    DROPPED: tl.constexpr = WIDTH - 1 - LOW
    KEPT: tl.constexpr = WIDTH - DROPPED
    ONES: tl.constexpr = 0x10001 if WIDTH == 16 else 1
    CODE: tl.constexpr = (0b111 << MANTISSA) * ONES
    GAP: tl.constexpr = (((1 << DROPPED) - 1) << LOW) * ONES
    RAW_ROWS: tl.constexpr = 2 * WIDTH if WIDENS else WIDTH
    packed, words, all_rows, program = _own_tensor(sources, targets, raw_rows, firsts)
    tiles, tail_rows = all_rows // RAW_ROWS, all_rows % RAW_ROWS
    dense, tail, headers, escapes = _split_packed(packed, tiles, tail_rows, KEPT)

    first = program * TILES
    tile = first + tl.arange(0, TILES)[:, None]
    column = tl.arange(0, _ROW_WORDS)[None, :]
    exists = tile < tiles

    # Every load comes before the first store, so that they are all in flight together.
    starts = ()  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(TILES + 1):
        starts += (tl.load(headers + 2 * tl.minimum(first + i, tiles)),)
    top = tl.load(headers + 2 * tile + 1, exists) * (ONES << MANTISSA)
    source = dense + tile * (KEPT * _ROW_WORDS) + column
    rows = ()  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(KEPT):
        rows += (tl.load(source + i * _ROW_WORDS, exists),)
    at, end = starts[0], starts[TILES]
    slot = tl.arange(0, ESCAPES)
    entry = tl.load(escapes + at + slot, at + slot < end)

    target = words + tile * (RAW_ROWS * _ROW_WORDS) + column
    for i in tl.static_range(KEPT):
        _store_row(target, _fill_gap(rows[i], top, CODE, GAP), exists, i, WIDENS)
    for j in tl.static_range(DROPPED):
        row = _last_row(rows, j, WIDTH, LOW, ONES)
        _store_row(target, _fill_gap(row, top, CODE, GAP), exists, KEPT + j, WIDENS)

    # An escape corrects a word that another thread stored, and two may share a word.
    tl.debug_barrier()
    while at < end:
        owner = first + tl.zeros_like(slot)
        for i in tl.static_range(1, TILES):
            owner += (at + slot >= starts[i]).to(tl.int32)
        bit_at = (entry.to(tl.int32) & _POSITION_MASK) * WIDTH
        if WIDENS:  # Each half of a word has become the upper half of one in a row of its own.
            word_at = bit_at >> 5
            raw_row = 2 * (word_at // _ROW_WORDS) + ((bit_at >> 4) & 1)
            bit_at = (raw_row * _ROW_WORDS + word_at % _ROW_WORDS) * 32 + 16
        error = (entry.to(tl.int32) >> _POSITION_BITS) << (LOW + (bit_at & 31))
        word = words + owner * (RAW_ROWS * _ROW_WORDS) + (bit_at >> 5)
        tl.atomic_xor(word, error, at + slot < end, sem="relaxed")
        at += ESCAPES
        entry = tl.load(escapes + at + slot, at + slot < end)

    if first == 0:
        _copy_tail(tail, words + tiles * (RAW_ROWS * _ROW_WORDS), tail_rows, TILES)


@triton.jit
def unpack_fp8_tiles(sources, targets, raw_rows, firsts, TILES: tl.constexpr):
    # These mirror `packing.FP8`. Each 32-bit word's four elements are decoded together.
    WIDTH: tl.constexpr = 8
    KEPT: tl.constexpr = 6
    packed, words, all_rows, program = _own_tensor(sources, targets, raw_rows, firsts)
    tiles, tail_rows = all_rows // WIDTH, all_rows % WIDTH
    dense, tail, headers, escapes = _split_packed(packed, tiles, tail_rows, KEPT)

    first = program * TILES
    # With two axes, some Tritons order the nibbles' loads the other way, through shared memory.
    index = tl.arange(0, TILES * _ROW_WORDS)
    tile, column = first + index // _ROW_WORDS, index % _ROW_WORDS
    exists = tile < tiles

    start = tl.load(headers + 2 * tile, exists, other=0)
    nibbles = escapes.to(tl.pointer_type(tl.uint32)) + (start >> 1)
    lowest = ((tl.load(headers + 2 * tile + 1, exists) + 1) & 0x7F) * _BYTES
    source = dense + tile * (KEPT * _ROW_WORDS) + column
    rows = ()  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(KEPT):
        rows += (tl.load(source + i * _ROW_WORDS, exists),)
    rows += (_last_row(rows, 0, WIDTH, 5, _BYTES), _last_row(rows, 1, WIDTH, 5, _BYTES))

    # A column's nibbles follow those of the columns before it.
    HALF: tl.constexpr = WIDTH // 2
    upper, lower = _count_longs(rows, 0, HALF), _count_longs(rows, HALF, WIDTH)
    counts = tl.reshape(upper + lower, TILES, _ROW_WORDS)
    at = tl.reshape(tl.cumsum(counts, 1) - counts, TILES * _ROW_WORDS) + 4 * (start & 1)
    streams = (
        _load_nibbles(nibbles, at, upper, exists),
        _load_nibbles(nibbles, at + upper, lower, exists),
    )

    target = words + tile * (WIDTH * _ROW_WORDS) + column
    for half in tl.static_range(2):
        stream = streams[half]
        for i in tl.static_range(half * HALF, (half + 1) * HALF):
            longs, next_four = _longs(rows[i]), stream.to(tl.int32)
            taken = longs * (4 * _BYTES)  # In each byte, the bits that it and earlier ones take.
            stream >>= (taken >> 24).to(tl.uint64)
            own = next_four & 0xF
            for byte in tl.static_range(8, 32, 8):
                own |= ((next_four >> ((taken >> (byte - 8)) & 0x1F)) << byte) & (0xF << byte)
            is_long = longs * 0x7F
            long_places = (((rows[i] & (7 * _BYTES)) << 4) | own) & is_long
            short_places = ((rows[i] & (0x1F * _BYTES)) + _SHORT_OFFSET * _BYTES) & ~is_long
            magnitudes = ((long_places | short_places) + lowest) & (0x7F * _BYTES)
            tl.store(target + i * _ROW_WORDS, magnitudes | (rows[i] & ~(0x7F * _BYTES)), exists)

    if first == 0:
        _copy_tail(tail, words + tiles * (WIDTH * _ROW_WORDS), tail_rows, TILES)


@triton.jit
def _own_tensor(sources, targets, raw_rows, firsts):
    """Its addresses and raw rows, and which of its programs this is."""
    program = tl.program_id(0)
    source, target, rows, first = sources[0], targets[0], raw_rows[0], firsts[0]
    for i in tl.static_range(1, len(sources)):
        if program >= firsts[i]:
            source, target, rows, first = sources[i], targets[i], raw_rows[i], firsts[i]
    return source, target.to(tl.pointer_type(tl.int32)), rows, program - first


@triton.jit
def _split_packed(packed, tiles, tail_rows, KEPT: tl.constexpr):
    """As `packing._split_packed`, in pointers."""
    dense = packed.to(tl.pointer_type(tl.int32))
    tail = dense + tiles * (KEPT * _ROW_WORDS)
    headers = tail + tail_rows * _ROW_WORDS
    escapes = (headers + 2 * (tiles + 1)).to(tl.pointer_type(tl.uint16))
    return dense, tail, headers, escapes


@triton.jit
def _longs(row):
    """1 in each byte whose code takes a nibble."""
    return ~(((row & (0x1F * _BYTES)) + (32 - _LONG_CODES) * _BYTES) >> 5) & _BYTES


@triton.jit
def _count_longs(rows, START: tl.constexpr, STOP: tl.constexpr):
    longs = _longs(rows[START])
    for i in tl.static_range(START + 1, STOP):
        longs += _longs(rows[i])
    return (longs * _BYTES) >> 24


@triton.jit
def _load_nibbles(words, at, count, exists):
    """Up to 16, as 64 bits. The masks keep every load within the packed tensor."""
    word, skipped = words + (at >> 3), at & 7
    low = tl.load(word, exists & (count > 0)).to(tl.uint64)
    middle = tl.load(word + 1, exists & (skipped + count > 8)).to(tl.uint64)
    high = tl.load(word + 2, exists & (skipped + count > 16)).to(tl.uint64)
    shift = (4 * skipped).to(tl.uint64)
    return ((low | (middle << 32)) >> shift) | (((middle | (high << 32)) >> shift) << 32)


@triton.jit
def _last_row(rows, AT: tl.constexpr, WIDTH: tl.constexpr, LOW: tl.constexpr, ONES: tl.constexpr):
    """The kept bits of one of the rows that lie in the gaps of the dense ones."""
    DROPPED: tl.constexpr = WIDTH - 1 - LOW
    GROUPED: tl.constexpr = LOW // DROPPED * DROPPED
    GAP: tl.constexpr = (((1 << DROPPED) - 1) << LOW) * ONES
    row = ((rows[LOW] >> (LOW + AT)) & ONES) << (WIDTH - 1)
    for bit in tl.static_range(0, GROUPED, DROPPED):
        row |= (rows[bit + AT] & GAP) >> (LOW - bit)
    for bit in tl.static_range(GROUPED, LOW):
        row |= ((rows[bit] >> (LOW + AT)) & ONES) << bit
    return row


@triton.jit
def _copy_tail(source, target, rows, TILES: tl.constexpr):
    # In the dense pass's shape, which needs no more registers.
    for row_at in range(0, rows, TILES):
        row = row_at + tl.arange(0, TILES)[:, None]
        offset = row * _ROW_WORDS + tl.arange(0, _ROW_WORDS)[None, :]
        tl.store(target + offset, tl.load(source + offset, row < rows), row < rows)


@triton.jit
def _store_row(target, row, exists, AT: tl.constexpr, WIDENS: tl.constexpr):
    if WIDENS:
        tl.store(target + 2 * AT * _ROW_WORDS, row << 16, exists)
        tl.store(target + (2 * AT + 1) * _ROW_WORDS, row >> 16 << 16, exists)
    else:
        tl.store(target + AT * _ROW_WORDS, row, exists)


@triton.jit
def _fill_gap(row, top, CODE: tl.constexpr, GAP: tl.constexpr):
    return row ^ ((row ^ (top - (row & CODE))) & GAP)
