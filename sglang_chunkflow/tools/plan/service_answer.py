"""The part of an answer that `--concurrency` adds."""

from collections.abc import Sequence

from sglang_chunkflow.simulator.service import Layout, Replica, Service
from sglang_chunkflow.tools.plan import commands
from sglang_chunkflow.tools.plan.answer import Answer
from sglang_chunkflow.tools.plan.model import Model


def _way(model: Model, layout: Layout, way: Replica, given: Sequence[str]) -> Answer:
    flags = [*model.flags, *commands.way_flags(way.run, way.option, given)]
    rate = layout.requests_per_s(way)
    return {
        "way": way.run.way,
        "split": str(way.run.scenario.split),
        "together": way.together,
        "requests_per_s": float(f"{rate:.5g}"),
        "latency_s": round(layout.clients / rate, 3),
        "alone_s": round(way.runs[0].seconds, 3),
        "limit": way.run.limit[1],
        "gpu_bytes": max(run.gpu_bytes for run in way.runs),
        "host_bytes": way.run.host_bytes,
        "cache_bytes": way.run.cache_bytes,
        "flags": flags,
        "command": commands.command(flags),
    }


def _layout(model: Model, layout: Layout, given: Sequence[str]) -> Answer:
    return {
        "replicas": layout.replicas,
        "gpus_each": layout.question.gpus,
        "servers": layout.replicas // layout.question.hardware.replicas,
        "way": layout.best and layout.best.run.way,
        "ways": [_way(model, layout, way, given) for way in layout.ways],
        "refusal": layout.refusal,
    }


def service_answer(model: Model, service: Service, given: Sequence[str]) -> Answer:
    best = service.best
    shares = best.best is not None and best.best.together > 1
    return {
        "concurrency": best.clients,
        "replicas": best.replicas if best.ways else None,
        "layouts": [_layout(model, layout, given) for layout in service.layouts],
        "warnings": ["Requests that share their fetches have been timed on FLUX and an H100 only."]
        * shares,
    }
