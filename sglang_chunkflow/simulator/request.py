"""A whole request under ChunkFlow, from prompt to file, and the stages that all ways share."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from sglang_chunkflow.planning import budget
from sglang_chunkflow.simulator import activations
from sglang_chunkflow.simulator.copy_stream import SUSTAINED_SHARE
from sglang_chunkflow.simulator.options import Option
from sglang_chunkflow.simulator.prediction import Predictor
from sglang_chunkflow.simulator.scenario import Scenario
from sglang_chunkflow.simulator.step import Step
from sglang_chunkflow.simulator.vae import VaePass

Way = Literal["no offload", "stock", "chunkflow"]

# All fitted on an H100 and an H200. For the reply and the file, and for each of its pixels.
_IMAGE_S, _VIDEO_S = (0.03, 40e-9), (0.06, 6e-9)
# Of a Wan block's.
_ENCODER_LAUNCHES = 0.25


class Shortage(NamedTuple):
    """Why a request cannot run."""

    memory: Literal["gpu", "host"]
    # What needs it, as the subject of a sentence.
    stage: str
    needed_bytes: int
    available_bytes: int
    # A flag sets what is available, and not the machine.
    is_cap: bool = False


@dataclass(frozen=True)
class Run:
    """One request on a server that has settled and is idle. Memory is each GPU's and host's."""

    way: Way
    scenario: Scenario
    step: Step
    # Of the prompt and any image.
    encode_s: float
    denoise_s: float
    decode_s: float
    gpu_bytes: int
    host_bytes: int
    # Of the GPU, and then of the host. It runs if there are none.
    shortages: list[Shortage]
    # Of the DiT's blocks.
    resident_share: float = 0
    cache_bytes: int = 0
    is_sliced: bool = False
    # What an idle server does ahead of time, and a busy one cannot.
    refill_s: float = 0
    encode_limit: str = "compute"

    @property
    def file_s(self) -> float:
        fixed_s, pixel_s = _VIDEO_S if self.scenario.job.frames > 1 else _IMAGE_S
        return fixed_s + pixel_s * self.scenario.job.pixels

    @property
    def seconds(self) -> float:
        return self.encode_s + self.denoise_s + self.decode_s + self.file_s

    @property
    def limit(self) -> tuple[str, str]:
        """The longest stage, and what sets its pace."""
        stages = {
            ("denoising", self.step.limit): self.denoise_s,
            ("encoding", self.encode_limit): self.encode_s,
            ("decoding", "compute"): self.decode_s,
            ("saving", "cpu"): self.file_s,
        }
        return max(stages, key=stages.__getitem__)


def encoding(
    scenario: Scenario, image: VaePass, link_bytes: float, disk_bytes: float = 0
) -> tuple[float, str]:
    """Its seconds and its limit. SGLang has cached the negative prompt, so each runs once."""
    rates, encoders = scenario.hardware, scenario.parts.encoders
    flops = sum(2 * e.layers * e.layer_values * e.tokens for e in encoders)
    times = {
        "compute": flops / rates.gemm_flops_per_s,
        "launches": _ENCODER_LAUNCHES * rates.launch_s * sum(e.layers for e in encoders),
        "link": link_bytes / (rates.link_bytes_per_s * SUSTAINED_SHARE),
        "disk": disk_bytes / rates.replica_disk_bytes_per_s,
    }
    limit = max(times, key=times.__getitem__)
    return times[limit] + image.seconds, limit


def gpu_shortage(needs: dict[str, int], available_bytes: int) -> list[Shortage]:
    stage = max(needs, key=needs.__getitem__)
    shortage = Shortage("gpu", stage, needs[stage], available_bytes)
    return [shortage] if needs[stage] > available_bytes else []


def host_shortage(scenario: Scenario, needed_bytes: int, stage: str) -> list[Shortage]:
    memory = scenario.hardware.host_memory_bytes
    if memory is None or needed_bytes <= memory:
        return []
    return [Shortage("host", stage, needed_bytes, memory)]


def shortages_of(predictor: Predictor) -> list[Shortage]:
    """It simulates nothing, so it is quick enough to search with."""
    scenario, host, cap = predictor.scenario, predictor.host, predictor.settings.host_memory
    fixed = scenario.parts.gpu_bytes + scenario.dit.fixed_bytes
    weights = scenario.exchange_cache_bytes + predictor.least_plan_bytes
    needs = {
        "encoding": fixed + activations.encoding_bytes(scenario),
        "encoding the image": fixed + int(activations.GAPS * predictor.input_encoding.gpu_bytes),
        "denoising": fixed + weights + int(activations.GAPS * predictor.activations),
        "decoding": fixed + int(activations.GAPS * predictor.decoding.gpu_bytes),
    }
    found = gpu_shortage(needs, predictor.memory_bytes)
    if cap is not None and cap < host.least_cap:
        return [*found, Shortage("host", "what cannot stream from disk", host.least_cap, cap, True)]
    stage = "loading" if host.loads_whole else "the server"
    return found + host_shortage(scenario, host.least_bytes, stage)


def denoising_s(option: Option) -> float:
    """A later expert's first step also fetches the residents that had no room to wait in."""
    predictor, chosen, scenario = option.predictor, option.chosen, option.scenario
    seconds = scenario.job.steps * chosen.step.seconds
    later = min(scenario.dit.transformers, scenario.job.steps) - 1
    if later and (waiting := predictor.waiting_share(chosen.plan)) < 1:
        first = predictor.at_share(
            waiting * chosen.resident_share, packed_residents=chosen.plan.packed_residents
        )
        seconds += later * max(first.step.seconds - chosen.step.seconds, 0)
    return seconds


def keeps_encoders(option: Option, denoise_s: float) -> bool:
    """Whether the server would leave them on the GPU after such a request, room allowing."""
    host, link = option.predictor.host, option.scenario.hardware.link_bytes_per_s
    fetch_s = math.inf if host.encoder_disk_bytes else host.encoder_wire_bytes / link
    return budget.keeps_encoders(option.settings, fetch_s, denoise_s)


def chunkflow_run(option: Option) -> Run:
    predictor, chosen, scenario = option.predictor, option.chosen, option.scenario
    host, rates, denoise_s = predictor.host, scenario.hardware, denoising_s(option)
    fixed = scenario.parts.gpu_bytes + scenario.dit.fixed_bytes
    residents = chosen.plan.resident_bytes + predictor.waiting_bytes(chosen.plan)

    def room(stage_bytes: int) -> int:
        return max(predictor.memory_bytes - fixed - activations.room_for(stage_bytes), 0)

    image, decoding, wire = predictor.input_encoding, predictor.decoding, host.encoder_wire_bytes
    encoding_bytes = max(activations.encoding_bytes(scenario), image.gpu_bytes)
    idle = min(wire, max(room(encoding_bytes) - residents, 0)) * keeps_encoders(option, denoise_s)
    stock = sum(e.block_bytes for e in scenario.parts.encoders if not e.is_streamed_by_us)
    unread = max(host.encoder_disk_bytes - idle, 0)
    encode_s, encode_limit = encoding(scenario, image, wire - idle + stock, unread)

    # Encoders' residents give way to the DiT's, and those to the VAE.
    denoising = chosen.weight_bytes - scenario.dit.fixed_bytes + predictor.activations
    staying = min(idle, max(room(predictor.activations) - denoising + predictor.activations, 0))
    lasting = min(residents + staying, room(decoding.gpu_bytes))
    peaks = (
        encoding_bytes + min(residents + idle, room(encoding_bytes)),
        denoising + staying,
        decoding.gpu_bytes + lasting,
    )
    # The first expert has also given way to the last.
    evicted = chosen.plan.resident_bytes * (1 - predictor.waiting_share(chosen.plan))
    refill = residents + idle - lasting + evicted
    return Run(
        "chunkflow",
        scenario,
        chosen.step,
        encode_s,
        denoise_s,
        decoding.seconds,
        gpu_bytes=fixed + max(peaks),
        host_bytes=host.peak_bytes,
        shortages=shortages_of(predictor),
        resident_share=chosen.resident_share,
        cache_bytes=host.cache_bytes,
        is_sliced=predictor.is_sliced,
        refill_s=refill
        / (rates.replica_disk_bytes_per_s if host.uses_disk else rates.link_bytes_per_s),
        encode_limit=encode_limit,
    )
