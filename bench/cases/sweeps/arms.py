"""The arms of a case. Arms that are equal share a process, whichever case they belong to."""

from bench_options import HAS_PEER, NO_PROBE, UNBATCHED
from cases.sweeps.suite import (
    PACK_OFF,
    PAPER_CHUNK,
    STARTUP,
    STOCK_UNBATCHED,
    WITH_DIFFUSERS,
    YIELD_OFF,
    YIELD_ON,
)
from harness.arms import NO_OFFLOAD_ARM, Spec
from harness.models import Sizes, stock_arms
from harness.points import Point
from sglang_chunkflow.tools.ab import stock_settings

NO_OFFLOAD, STOCK, PAPER, DEFAULTS = (
    NO_OFFLOAD_ARM.name,
    "best stock",
    "paper's method",
    "ChunkFlow",
)
DIFFUSERS_RESIDENT, DIFFUSERS = "diffusers, resident", "diffusers, group offload"

_VARIANTS = {PACK_OFF: "pack=off", YIELD_ON: "yield=on", YIELD_OFF: "yield=off"}
_GATE_ALONE = ("pack=off", "lockstep=off", "text-cache=off", "yield=on")


def is_diffusers(spec: Spec) -> bool:
    return spec.name in (DIFFUSERS_RESIDENT, DIFFUSERS)


def is_tuned(spec: Spec) -> bool:
    """`auto` learns by request shape, so such an arm has a server for each transport."""
    return bool(spec.only_for)


def chunk_arm(size: str) -> str:
    return PAPER if size == PAPER_CHUNK else f"{PAPER}, {size}"


def arms_of(point: Point, sizes: Sizes) -> list[Spec]:
    allowance = int(point.memory * sizes.block_bytes)
    # Servers share the GPU, so nothing may depend on how much of it is free.
    memory = f"memory={sizes.fixed_bytes + allowance}" if point.memory else "resident=0"

    def flags(*options: str) -> tuple[str, ...]:
        return ("--chunkflow=on", *(f"--chunkflow-{option}" for option in (memory, *options)))

    def tuned(name: str, *options: str) -> Spec:
        switches = (HAS_PEER, NO_PROBE) if point.emulated else (NO_PROBE,)
        return Spec("chunkflow", name, flags(*options), switches, only_for=point.transport)

    def paper(chunk: str) -> Spec:
        options = (*_GATE_ALONE, f"chunk-size={chunk}")
        return Spec("chunkflow", chunk_arm(chunk), flags(*options), (NO_PROBE,))

    specs = [*stock_arms(stock_settings.candidates(sizes.lists, allowance)), tuned(DEFAULTS)]
    if point.group == STARTUP:
        return specs
    specs += [NO_OFFLOAD_ARM, paper(PAPER_CHUNK)]
    for extra in point.extras:
        if extra == WITH_DIFFUSERS:
            specs += [Spec("resident", DIFFUSERS_RESIDENT), Spec("stock", DIFFUSERS)]
        elif extra == STOCK_UNBATCHED:
            specs.append(Spec("stock", extra, specs[0].flags, (UNBATCHED,)))
        else:
            specs.append(tuned(extra, _VARIANTS[extra]) if extra in _VARIANTS else paper(extra))
    return specs
