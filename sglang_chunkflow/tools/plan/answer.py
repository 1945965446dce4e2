"""The answer as plain data: what `--json` prints, and what the text is made from."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from sglang_chunkflow.simulator.advice import Advice
from sglang_chunkflow.simulator.options import Option
from sglang_chunkflow.simulator.prediction import Point
from sglang_chunkflow.simulator.remedies import remedies
from sglang_chunkflow.simulator.request import Run
from sglang_chunkflow.simulator.scenario import default_split
from sglang_chunkflow.simulator.step import Step, without_offload
from sglang_chunkflow.tools.plan import commands
from sglang_chunkflow.tools.plan.cautions import cautions
from sglang_chunkflow.tools.plan.model import Model

FORMAT, VERSION = "chunkflow-plan", 1

Answer = dict[str, Any]


def _step(step: Step) -> Answer:
    parts = ("compute", "collective", "unpack", "wait", "host")
    return {
        "step_ms": round(1e3 * step.seconds, 3),
        **{f"{part}_ms": round(1e3 * getattr(step, f"{part}_s"), 3) for part in parts},
        "wire_bytes": step.wire_bytes,
        "gathered_bytes": step.gathered_bytes,
        "limit": step.limit,
    }


def _point(option: Option, point: Point) -> Answer:
    return {
        "weight_bytes": point.weight_bytes,
        "resident_share": round(point.resident_share, 4),
        "packed": option.predictor.packs,
        "packed_residents": point.plan.packed_residents,
        "text_cache": point.plan.cache_bytes > 0,
        "lockstep": point.policy.lockstep,
        "yielding": point.policy.yielding,
        "sharded": point.policy.sharded,
        "exchange": option.scenario.exchange.names,
        "fits": option.predictor.fits(point.plan),
        **_step(point.step),
    }


def _split(option: Option) -> Answer:
    dit, split = option.scenario.dit, option.scenario.split
    return {
        "name": str(split),
        "is_sglang_default": split == default_split(dit, split.gpus),
        "flags": commands.chunkflow_flags(option),
        "no_offload_ms": round(1e3 * without_offload(option.scenario).seconds, 3),
        "chosen": _point(option, option.chosen),
    }


def _run(run: Run, flags: Sequence[str]) -> Answer:
    stage, limit = run.limit
    times = ("encode_s", "denoise_s", "decode_s", "file_s", "seconds")
    return {
        "way": run.way,
        "runs": not run.shortages,
        "shortages": [shortage._asdict() for shortage in run.shortages],
        "split": str(run.scenario.split),
        **{name: round(getattr(run, name), 3) for name in times},
        "longest_stage": stage,
        "limit": limit,
        "gpu_bytes": run.gpu_bytes,
        "host_bytes": run.host_bytes,
        "cache_bytes": run.cache_bytes,
        "resident_share": round(run.resident_share, 4),
        "sliced": run.is_sliced,
        "flags": flags,
        "command": commands.command(flags),
    }


def _verdict(model: Model, advice: Advice, given: Sequence[str]) -> Answer:
    verdict, option = advice.verdict, advice.best
    best, can_compare = verdict.best, not (verdict.stock.shortages or verdict.chunkflow.shortages)
    changes = [] if best else remedies(option.scenario, option.settings)
    return {
        "runs": best is not None,
        "way": best and best.way,
        "gpu_memory_bytes": option.predictor.memory_bytes,
        "gain_over_stock": (
            round(verdict.stock.seconds / verdict.chunkflow.seconds, 3) if can_compare else None
        ),
        "ways": [
            _run(run, [*model.flags, *commands.way_flags(run, option, given)])
            for run in verdict.runs
        ],
        "changes": [change._asdict() for change in changes],
    }


def answer(
    model: Model, advice: Advice, chunkflow_flags: Sequence[str], service: Answer | None = None
) -> Answer:
    best, dit = advice.best, model.dit
    scenario, split, host = best.scenario, _split(best), best.predictor.host
    flags = [*model.flags, *commands.chunkflow_flags(best, chunkflow_flags)]
    unit = "frames" if dit.is_video else "batch"
    resident_bytes = dit.fixed_bytes + dit.block_bytes * dit.transformers
    room = best.predictor.memory_bytes - model.parts.gpu_bytes - best.predictor.activations
    room = min(room, best.settings.memory or room) - scenario.exchange_cache_bytes
    return {
        "format": FORMAT,
        "version": VERSION,
        "method": "simulated",
        "verdict": _verdict(model, advice, chunkflow_flags),
        "service": service,
        "model": {
            "name": model.name,
            "family": dit.family,
            "quantization": dit.quantization,
            "blocks": sum(dit.depths),
            "weight_bytes": resident_bytes,
            "other_weight_bytes": model.parts.weight_bytes,
            "file_bytes": model.file_bytes,
        },
        "request": {**asdict(scenario.job), "tokens": scenario.tokens},
        "hardware": {
            **asdict(scenario.hardware),
            "gpus": scenario.split.gpus,
            "peer_bytes_per_s": scenario.hardware.exchange_bytes_per_s,
        },
        "activation_bytes": best.predictor.activations,
        "exchange_cache_bytes": scenario.exchange_cache_bytes,
        "skip_share": scenario.exchange.skip_share,
        "host_bytes": host.dit_bytes,
        "host_copies": host.copies,
        "stock_host_bytes": dit.block_bytes * dit.transformers * scenario.host_ranks,
        "splits": [_split(option) for option in advice.options],
        "split": split["name"],
        "chosen": split["chosen"],
        "variants": [_point(option, option.chosen) for option in advice.variants],
        "curve": [_point(best, point) for point in advice.curve],
        "no_offload": {
            "fits": resident_bytes <= room,
            **_step(advice.no_offload),
        },
        "stock": _step(advice.stock),
        "free_from": {
            "unit": unit,
            "simulated": advice.free_from and getattr(advice.free_from, unit),
            "closed_form": round(advice.closed_form, 1),
        },
        "flags": flags,
        "command": commands.command(flags),
        "warnings": [*model.warnings, *cautions(advice), *(service["warnings"] if service else ())],
    }
