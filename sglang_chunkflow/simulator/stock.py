"""A whole request without ChunkFlow: everything on the GPU, or under SGLang's own offload."""

from dataclasses import replace
from typing import NamedTuple

from sglang_chunkflow.planning.residency import Plan, plan_share
from sglang_chunkflow.simulator import activations, vae
from sglang_chunkflow.simulator.architecture import block_sizes
from sglang_chunkflow.simulator.host import FREE_BYTES, SERVER_BYTES
from sglang_chunkflow.simulator.request import (
    Run,
    Shortage,
    encoding,
    gpu_shortage,
    host_shortage,
)
from sglang_chunkflow.simulator.scenario import Exchange, Scenario
from sglang_chunkflow.simulator.step import Policy, Step, simulate, without_offload

_SHARES = [twentieths / 20 for twentieths in range(20, -1, -1)]


class Caps(NamedTuple):
    """What the user allows the DiT on each GPU, and all weights on each host."""

    dit: int | None = None
    host: int | None = None


_UNCAPPED = Caps()


def _plan(scenario: Scenario, share: float) -> Plan:
    """Whole blocks stay, spread evenly over each list. Each list fetches one block ahead."""
    blocks = block_sizes(scenario.dit, packed=False)
    stays: list[bool] = []
    windows = []
    for depth in scenario.dit.depths:
        kept = max(round(share * depth), share > 0)
        windows.append(sum(bundle.raw for bundle in blocks[len(stays)]) * (kept < depth))
        stays += [(n + 1) * kept // depth > n * kept // depth for n in range(depth)]
    resident = [block if stay else () for block, stay in zip(blocks, stays, strict=True)]
    return replace(
        plan_share(blocks, 0),
        resident=tuple(frozenset(range(len(block))) for block in resident),
        resident_bytes=sum(bundle.raw for block in resident for bundle in block),
        # The simulator reads only the ring's size, so the other lists' windows widen its lanes.
        lane_bytes=(sum(windows) + max(windows)) // 2,
    )


def joins_branches(scenario: Scenario) -> bool:
    """SGLang 1.0.1 runs Qwen-Image's as one batch, with a mask, where one GPU streams it."""
    is_one_pair = scenario.job.branches > 1 and scenario.job.batch == 1
    return is_one_pair and scenario.dit.family == "qwen-image" and scenario.split.gpus == 1


def _batch(scenario: Scenario, *, streams: bool) -> int:
    """The branches in one pass."""
    is_joined = streams and joins_branches(scenario)
    return scenario.rank_branches if is_joined or scenario.dit.batches_guidance else 1


def _policy(scenario: Scenario) -> Policy:
    return Policy(lockstep=_batch(scenario, streams=True) > 1)


def stock_step(scenario: Scenario) -> Step:
    """At its defaults: whole raw blocks, one ahead, for every pass."""
    blocks, scenario = (
        block_sizes(scenario.dit, packed=False),
        replace(scenario, exchange=Exchange()),
    )
    return simulate(scenario, blocks, plan_share(blocks, 0), _policy(scenario))


def _dit_bytes(scenario: Scenario, plan: Plan) -> int:
    dit = scenario.dit
    return dit.fixed_bytes + dit.transformers * plan.resident_bytes + plan.buffer_bytes


def _gpu_needs(scenario: Scenario, plan: Plan, parts_bytes: int, gaps: float) -> dict[str, int]:
    held = parts_bytes + _dit_bytes(scenario, plan)
    idle, streams = held - plan.buffer_bytes, plan.lane_bytes > 0
    denoising = activations.denoising_bytes(
        scenario, _batch(scenario, streams=streams), batched=True
    )
    denoising += scenario.cache_bytes * (not streams)
    # SGLang makes FP8 with all of a DiT on the GPU.
    loading = scenario.dit.block_bytes * (scenario.dit.quantization == "fp8")
    return {
        "quantising": scenario.dit.fixed_bytes + loading,
        "encoding": idle + activations.encoding_bytes(scenario),
        "encoding the image": idle + int(gaps * vae.input_encoding(scenario).gpu_bytes),
        "denoising": held + int(gaps * denoising),
        "decoding": idle + int(gaps * vae.decoding(scenario).gpu_bytes),
    }


def _shortage(
    scenario: Scenario, plan: Plan, parts_bytes: int, memory_bytes: int, dit_cap: int | None
) -> list[Shortage]:
    if dit_cap is not None and (dit_bytes := _dit_bytes(scenario, plan)) > dit_cap:
        return [Shortage("gpu", "the DiT", dit_bytes, dit_cap, is_cap=True)]
    needs = _gpu_needs(scenario, plan, parts_bytes, activations.STOCK_GAPS)
    return gpu_shortage(needs, memory_bytes)


def _on_host(
    scenario: Scenario, plan: Plan, parts_bytes: int, cap: int | None
) -> tuple[int, list[Shortage]]:
    """A host's peak, and what it is short of."""
    dit, ranks = scenario.dit, scenario.host_ranks
    encoders = scenario.parts.weight_bytes - parts_bytes
    weights = ranks * (encoders + dit.transformers * (dit.block_bytes - plan.resident_bytes))
    frames = scenario.hardware.replicas * vae.decoding(scenario).host_bytes
    needs = {"the server": weights + frames}
    if plan.lane_bytes and dit.has_fp32_files:  # Residents leave only once all has been converted.
        needs["loading"] = weights = ranks * (encoders + dit.transformers * dit.block_bytes)
    stage = max(needs, key=needs.__getitem__)
    peak = ranks * SERVER_BYTES + needs[stage]
    if cap is not None and weights > cap:
        return peak, [Shortage("host", "holding the weights", weights, cap, is_cap=True)]
    return peak, host_shortage(scenario, peak + FREE_BYTES, stage)


def _run(scenario: Scenario, share: float, memory_bytes: int, caps: Caps, *, offloads: bool) -> Run:
    scenario = replace(scenario, exchange=Exchange())
    dit, parts, plan = scenario.dit, scenario.parts, _plan(scenario, share)
    if plan.lane_bytes:
        step = simulate(scenario, block_sizes(dit, packed=False), plan, _policy(scenario))
    else:
        step = without_offload(scenario)
    parts_bytes = parts.gpu_bytes if offloads else parts.weight_bytes
    host_bytes, short_on_host = _on_host(scenario, plan, parts_bytes, caps.host)
    link_bytes = offloads * sum(e.block_bytes for e in parts.encoders)
    encode_s, limit = encoding(scenario, vae.input_encoding(scenario), link_bytes)
    return Run(
        "stock" if offloads else "no offload",
        scenario,
        step,
        encode_s,
        scenario.job.steps * step.seconds,
        vae.decoding(scenario).seconds,
        gpu_bytes=max(_gpu_needs(scenario, plan, parts_bytes, 1).values()),
        host_bytes=host_bytes,
        shortages=_shortage(scenario, plan, parts_bytes, memory_bytes, caps.dit) + short_on_host,
        resident_share=share,
        encode_limit=limit,
    )


def resident_run(scenario: Scenario, memory_bytes: int, caps: Caps = _UNCAPPED) -> Run:
    """With every component on the GPU."""
    return _run(scenario, 1, memory_bytes, caps, offloads=False)


def stock_run(
    scenario: Scenario, memory_bytes: int, caps: Caps = _UNCAPPED, share: float | None = None
) -> Run:
    """The encoders stream. `share` of the DiT's blocks stay, or else as many as fit."""

    def fits(share: float) -> bool:
        plan = _plan(scenario, share)
        return not _shortage(scenario, plan, scenario.parts.gpu_bytes, memory_bytes, caps.dit)

    share = next(filter(fits, _SHARES), 0) if share is None else share
    return _run(scenario, share, memory_bytes, caps, offloads=True)


def rerun(run: Run, scenario: Scenario, memory_bytes: int) -> Run:
    """Another scenario under the flags of `run`."""
    return _run(scenario, run.resident_share, memory_bytes, _UNCAPPED, offloads=run.way == "stock")


def least_dit_bytes(scenario: Scenario) -> int:
    return _dit_bytes(scenario, _plan(scenario, 0))
