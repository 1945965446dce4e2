"""Every case of the benchmark. The cases of a group share a model, and most of their servers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from bench_options import KERNEL, ONE_GPU
from harness.points import TRANSPORTS, Point
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.tools.client import Shape
from sglang_chunkflow.tools.models.catalog import MODELS

TITLES = {
    "flux": "FLUX.1-dev",
    "wan-14b": "Wan 14B",
    "wan-5b": "Wan2.2-TI2V-5B",
    "hunyuan": "HunyuanVideo",
    "qwen-image": "Qwen-Image",
}
STARTUP = "startup"
# Arms that only some cases have.
PACK_OFF, YIELD_ON, YIELD_OFF = "pack off", "yield on", "yield off"
WITH_DIFFUSERS, STOCK_UNBATCHED = "diffusers", "stock (unbatched guidance)"
PAPER_CHUNK, OTHER_CHUNKS = "16MiB", ("4MiB", "64MiB", "256MiB")


def _workloads(group: str, model: str, blocks: int, *shapes: Shape) -> list[Point]:
    """The first two are quick, and their steps vary most, so they get more steps."""
    return [
        Point(group, model, blocks, str(shape), shape, (8, 6, 3, 3, 3)[place], in_paper=place > 0)
        for place, shape in enumerate(shapes)
    ]


def _sweep(workloads: Sequence[Point], chunks_at: int | None = None) -> Iterator[Point]:
    for place, point in enumerate(workloads):
        # The largest sizes take most of the time, and their copies hide under either transport.
        for transport in TRANSPORTS if place <= 2 else (ONE_GPU, KERNEL):
            extras: tuple[str, ...] = ()
            if transport == ONE_GPU and place == 1:
                extras += (WITH_DIFFUSERS,)
            if transport == ONE_GPU and place == 2:
                extras += (PACK_OFF,)
            if transport == KERNEL and place <= 1:
                extras += (YIELD_ON, YIELD_OFF)
            if transport != ONE_GPU and place == chunks_at:
                extras += OTHER_CHUNKS
            yield replace(point, transport=transport, extras=extras)


def _suite() -> Iterator[Point]:
    image = Shape(1024, 1024)
    flux = [
        replace(point, workload=f"batch {batch}", batch=batch)
        for batch, point in zip(
            (1, 4, 8, 12, 16), _workloads("flux", "flux-dev", 6, *[image] * 5), strict=True
        )
    ]
    clips = [Shape(832, 480, frames) for frames in (5, 17, 33)]
    wan_14b = [replace(p, in_paper=False) for p in _workloads("wan-14b", "wan-14b", 6, *clips)]
    clips = [Shape(832, 480, 17), *(Shape(1280, 704, n) for n in (41, 81, 121, 161))]
    wan_5b = _workloads("wan-5b", "wan-5b", 6, *clips)
    clips = [Shape(832, 480, 5), *(Shape(1280, 720, n) for n in (9, 21, 33, 45))]
    hunyuan = _workloads("hunyuan", "hunyuan-video", 6, *clips)

    yield from _sweep(flux)
    yield from _sweep(wan_14b)
    yield from _sweep(wan_5b, chunks_at=1)
    yield from _sweep(hunyuan)
    # The emulated peer cannot take its replicated text, and stock batches guidance only on one GPU.
    images = image, Shape(1664, 928), Shape(2048, 2048)
    for point in _workloads("qwen-image", "qwen-image-20b", 6, *images):
        # Where the copies hide anyway, a batch only costs stock its unmasked attention.
        extras = (STOCK_UNBATCHED,) * (point.shape == images[-1])
        yield replace(point, in_paper=False, extras=extras)
    # Deeper, so that the buffers are a smaller part of the memory.
    for share in (0, 0.5, 0.75):
        yield replace(flux[0], group="flux-memory", blocks=15, memory=share)
    yield Point(STARTUP, "wan-5b", MODELS["wan-5b"].blocks, "wan-5b", wan_5b[0].shape, steps=6)


SUITE = tuple(_suite())


def without_largest(points: Sequence[Point]) -> list[Point]:
    """The two largest sizes of each of the paper's sweeps take most of its time."""

    def larger(point: Point) -> set[int]:
        return {p.tokens for p in SUITE if p.group == point.group and p.tokens > point.tokens}

    largest = {point.name for point in SUITE if point.in_paper and len(larger(point)) < 2}
    return [point for point in points if point.name not in largest]


def select(points: Sequence[Point], patterns: Sequence[str]) -> list[Point]:
    """A pattern is a case's name or its first parts, with shell wildcards."""

    def matches(point: Point, pattern: str) -> bool:
        pattern = pattern.strip().rstrip("/").lower()
        return fnmatchcase(point.name, pattern) or fnmatchcase(point.name, f"{pattern}/*")

    for pattern in patterns:
        if not any(matches(point, pattern) for point in points):
            groups = ", ".join(dict.fromkeys(point.group for point in points))
            raise ChunkFlowError(
                f"--only {pattern!r} matches no case. The groups are {groups}; --list names "
                "every case."
            )
    return [p for p in points if not patterns or any(matches(p, text) for text in patterns)]
