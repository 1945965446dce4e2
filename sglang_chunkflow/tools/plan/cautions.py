"""What to know before trusting an answer."""

from collections.abc import Iterator
from dataclasses import replace

from sglang_chunkflow.simulator import stock
from sglang_chunkflow.simulator.advice import Advice
from sglang_chunkflow.simulator.architecture import Dit
from sglang_chunkflow.simulator.host import FREE_BYTES
from sglang_chunkflow.simulator.options import Option, is_as_fast_on_half, loses_with_exchanges
from sglang_chunkflow.simulator.prediction import Predictor
from sglang_chunkflow.simulator.remedies import remedies
from sglang_chunkflow.simulator.request import Run, shortages_of
from sglang_chunkflow.simulator.scenario import Job
from sglang_chunkflow.tools.plan.commands import host_cap
from sglang_chunkflow.tools.plan.components import EXACT_WAN_VAE, WAN_VAE
from sglang_chunkflow.units import GIB, format_size

_UNTIMED = ("flux2", "ltx-2")
# How much longer than the presets' the launches of a slow host have taken.
_SLOW_CPU = 1.4


def _of_memory(best: Option) -> Iterator[str]:
    if best.predictor.is_sliced and best.settings.slicing is None:
        yield (
            "It fits only in slices. If those round differently on your card, the server refuses "
            "the request, and names --chunkflow-slice on."
        )
    if best.predictor.host.advised_cap is not None:
        yield (
            f"ChunkFlow fills all but {FREE_BYTES / GIB:g} GiB of RAM. To leave more, plan with "
            "less --host-memory."
        )
    if not best.chosen.plan.overlaps:
        yield "The buffers hold one block, so copies cannot overlap compute."
    if best.settings.pack is None and not best.predictor.packs:
        yield "There is no room to unpack in, so weights stay raw."


def _exact_vae_needs(run: Run, best: Option) -> Iterator[str]:
    """What the printed command would lack with Wan2.1's larger VAE."""
    exact = replace(run.scenario, parts=replace(run.scenario.parts, vae=EXACT_WAN_VAE))
    if run.way != "chunkflow":
        if not stock.rerun(run, exact, best.predictor.memory_bytes).shortages:
            return
        yield "--chunkflow"
    ours = Predictor(exact, best.settings)
    printed_cap = host_cap(best.predictor.host) if run.way == "chunkflow" else {}
    if shortages_of(ours):
        changes = (
            f"{change.meaning} ({change.flags})" for change in remedies(exact, best.settings)
        )
        yield next(changes, "a larger machine")
    elif (cap := host_cap(ours.host)) != printed_cap:
        yield from map(" ".join, cap.items())


def _of_the_way(run: Run | None, best: Option) -> Iterator[str]:
    if run is None:
        return
    if run.scenario.parts.vae == WAN_VAE and (needs := " and ".join(_exact_vae_needs(run, best))):
        yield (
            "On SGLang 0.5.23, or with `quality` set to `exact`, Wan's VAE takes more memory than "
            f"this command leaves it. There it needs {needs}."
        )
    if run.way == "stock" and run.resident_share < 1 and stock.joins_branches(run.scenario):
        yield (
            "Stock's batch of both branches needs an attention mask, which is not simulated. With "
            "torch_sdpa it doubled a step at 2048x2048, so compare them with `chunkflow ab`."
        )


def _of_the_model(dit: Dit) -> Iterator[str]:
    if dit.family in _UNTIMED:
        vae = " and its VAE's memory" * (dit.family == "ltx-2")
        yield f"Nothing of this model has been timed. Its activations{vae} are assumed."
    if dit.quantization:
        yield "FP8's multiplies are simulated at BF16's rate. Cards that have FP8 may be faster."
    if dit.input_tokens:
        yield "This counts one input image of a megapixel. Each further one adds as many tokens."


def _of_the_request(best: Option, asked: Job) -> Iterator[str]:
    dit, job = best.scenario.dit, best.scenario.job
    if job.width % dit.side or job.height % dit.side:
        width, height = (side - side % dit.side for side in (job.width, job.height))
        yield f"Sides were rounded down to a multiple of {dit.side}: {width}x{height}."
    if job.frame_pixels < asked.frame_pixels:
        yield f"SGLang scales this model's frames down to {job.width}x{job.height}."
    if dit.family == "wan" and dit.side == 32 and job.width * job.height < 1280 * 704:
        yield "Given an input image, SGLang makes frames as large as 1280x704. Plan for those then."
    if _SLOW_CPU * (step := best.chosen.step).host_s > step.device_s:
        yield "The CPU's launches may set this step. CPUs differ twofold, so its time is a guess."
    if job.frames != asked.frames:
        is_padded = dit.family == "hunyuan" and job.frames > asked.frames
        why = ", so that each GPU has as many latent frames" * is_padded
        yield f"SGLang makes {job.frames} frames in place of {asked.frames}{why}."


def _of_many_gpus(best: Option) -> Iterator[str]:
    scenario = best.scenario
    split, exchange = scenario.split, scenario.exchange
    if is_as_fast_on_half(scenario):
        yield f"Without offload, {split.gpus // 2} GPU(s) run this request at least as fast."
    if split.ring > 1:
        yield "Ring attention needs SGLang's fa or sage_attn backend, and rounds unlike Ulysses."
    if best.settings.shard and split.sequence == 1:
        yield f"--chunkflow-shard on has no effect with {split}, as no GPUs share the tokens."
    if best.predictor.shards:
        yield "Sharded fetches gather beside the model's collectives, which NCCL says may deadlock."
    if exchange.v_first and not loses_with_exchanges(scenario.dit):
        yield (
            "v-first is simulated with V taken out of the fused projection. Where that would "
            "change bits on your GPU, the server keeps it whole and gains less."
        )
    if (exchange.v_first or exchange.skip_share is not None) and loses_with_exchanges(scenario.dit):
        yield (
            "On a small emulated FLUX request, the overhead of v-first and of v-major outweighed "
            "the gain. The simulator misses that, so time them on your GPUs first."
        )
    if exchange.topology and not scenario.fabric.has_two_phases(split.ulysses):
        yield (
            "topology is simulated as the flat exchange. The simulator knows slow links only "
            "between hosts, so two phases need several GPUs on each of several hosts."
        )
    if exchange.skip_share is not None:
        yield (
            f"v-major is lossy: it changes the output. Times are for a step that skips "
            f"{exchange.skip_share:.0%} of the tokens, and its caches take "
            f"{format_size(scenario.exchange_cache_bytes)} of each GPU's weight memory."
        )


def cautions(advice: Advice) -> list[str]:
    best = advice.best
    return [
        # Where ChunkFlow does not fit, the verdict says why.
        *(() if advice.verdict.chunkflow.shortages else _of_memory(best)),
        *_of_the_way(advice.verdict.best, best),
        *_of_the_model(best.scenario.dit),
        *_of_the_request(best, advice.asked),
        *_of_many_gpus(best),
    ]
