"""Whole requests: against measurements, and the rules of memory, disk and experts."""

import json
import statistics
from dataclasses import replace

import pytest
from support import ROOT
from support.scenarios import H100, scenario_of

from sglang_chunkflow.settings import Settings
from sglang_chunkflow.simulator import activations, stock, vae
from sglang_chunkflow.simulator.advice import Question
from sglang_chunkflow.simulator.hardware import find_card
from sglang_chunkflow.simulator.options import Option
from sglang_chunkflow.simulator.prediction import Predictor
from sglang_chunkflow.simulator.request import chunkflow_run, shortages_of
from sglang_chunkflow.simulator.scenario import Job
from sglang_chunkflow.simulator.service import plan_service
from sglang_chunkflow.tools.plan.models import preset
from sglang_chunkflow.units import GIB, MIB

CLIP, HD_CLIP = Job(832, 480, 81, steps=4), Job(1280, 720, 81, steps=4)
IMAGE, SMALL_IMAGE = Job(1024, 1024, steps=4), Job(768, 768, steps=4)


def run_of(scenario, **settings):
    predictor = Predictor(scenario, Settings(**settings))
    return chunkflow_run(Option(predictor, predictor.choose()))


# From "Small machines" in docs/benchmarks.md: the caps, then seconds, GPU GiB and RAM GiB.
SMALL_MACHINES = [
    ("wan-14b", CLIP, "no offload", 74, None, 17.4, 42.8, 2.3),
    ("wan-14b", CLIP, "chunkflow", 5, None, 18.9, 3.9, 28.9),
    ("wan-14b", CLIP, "chunkflow", 8, 9, 22.9, 6.9, 10.7),
    ("wan-14b", HD_CLIP, "no offload", 74, None, 68.9, 48.9, 2.3),
    ("wan-14b", HD_CLIP, "chunkflow", 8, None, 73.2, 6.3, 28.8),
    ("flux-dev", IMAGE, "no offload", 74, None, 0.72, 33.0, 2.3),
    ("flux-dev", IMAGE, "stock", 16, None, 1.17, 15.4, 20.2),
    ("flux-dev", IMAGE, "chunkflow", 16, None, 0.84, 14.9, 23.6),
    ("flux-dev", SMALL_IMAGE, "no offload", 74, None, 0.40, 32.3, 2.4),
    ("flux-dev", SMALL_IMAGE, "stock", 16, None, 1.06, 15.3, 20.2),
    ("flux-dev", SMALL_IMAGE, "chunkflow", 16, None, 0.60, 14.8, 24.2),
]


def test_errors_on_the_measured_small_machines_are_as_the_manual_says():
    times, gpu, ram = [], [], []
    for name, job, way, gpu_gib, host_gib, seconds, gpu_peak, ram_peak in SMALL_MACHINES:
        scenario, cap = scenario_of(name, job), gpu_gib * GIB
        if way == "chunkflow":
            run = run_of(scenario, gpu_memory=cap, host_memory=host_gib and host_gib * GIB)
        else:
            run = (stock.stock_run if way == "stock" else stock.resident_run)(scenario, cap)
        assert run.shortages == []
        times.append(abs(run.seconds / seconds - 1))
        gpu.append(abs(run.gpu_bytes / GIB / gpu_peak - 1))
        ram.append(abs(run.host_bytes / GIB - ram_peak))
    shares = " | ".join(f"{n:.0%}" for n in (statistics.median(times), max(times), max(gpu)))
    row = f"| {shares} | {max(ram):.1f} GiB |"
    assert row in (ROOT / "docs/plan.md").read_text()


@pytest.mark.parametrize(("limit", "together", "measured"), [(1, 1, 1.10), (None, 4, 1.34)])
def test_a_service_is_near_the_measured_one(limit, together, measured):
    """From "Many clients" in docs/benchmarks.md, in images a second."""
    model, settings = preset("flux-dev"), Settings(gpu_memory=16 * GIB, concurrency=limit)
    question = Question(model.dit, model.parts, Job(768, 768, steps=8), H100, 1, settings, None)
    layout = plan_service(question, 4).best
    assert layout.best.together == together
    assert layout.throughput == pytest.approx(measured, rel=0.08)


def test_long_requests_in_a_service_give_their_encoders_no_room():
    def shared(steps):
        model, settings = preset("flux-dev"), Settings(gpu_memory=16 * GIB)
        job = Job(768, 768, steps=steps)
        return plan_service(Question(model.dit, model.parts, job, H100, 1, settings, None), 4).best

    short, long = shared(50).best.option, shared(200).best.option
    assert short.chosen.plan != short.predictor.fullest()
    assert long.chosen.plan == long.predictor.fullest()


def test_qwen_images_steps_are_near_the_measured_ones():
    """Stock fetches once for both branches there. No rate was fitted to this model."""
    card = replace(find_card("h200"), link_bytes_per_s=55e9)
    scenario = scenario_of("qwen-image", Job(1024, 1024, branches=2), card, depths=(12,))
    assert stock.stock_step(scenario).seconds == pytest.approx(0.151, rel=0.05)
    assert run_of(scenario, resident=0).step.seconds == pytest.approx(0.105, rel=0.05)


def test_a_batch_of_both_branches_is_one_fetch_and_twice_the_activations():
    def predictor(branches):
        scenario = scenario_of("ltx-2", Job(768, 512, 121, branches=branches))
        return Predictor(scenario, Settings(resident=0, lockstep=False))

    one, two = predictor(1), predictor(2)
    assert one.choose().step.wire_bytes == two.choose().step.wire_bytes
    assert two.activations > 1.85 * one.activations


def test_activations_are_near_every_measured_peak_of_over_a_gib():
    errors = []
    for file in ("flux", "hunyuan", "wan-14b", "wan-5b"):
        for case in json.loads((ROOT / f"bench/results/sweeps/{file}.json").read_text())["cases"]:
            point = case["point"]
            arm = next(arm for arm in case["report"]["arms"] if arm["kind"] == "chunkflow")
            rank = arm["cases"][0]["samples"][-1]["ranks"][0]
            measured = rank["measured"]["denoise_peak_bytes"] - rank["weight_bytes"]
            if point["transport"] == "one GPU" and measured > GIB:
                width, height, frames = point["shape"].values()
                job = Job(width, height, frames or 1, point["batch"])
                scenario = scenario_of(point["model"], job)
                ours = activations.denoising_bytes(scenario, 1 + rank["lockstep"])
                errors.append(abs(ours / measured - 1))
    assert len(errors) > 12 and max(errors) < 0.06
    hd_clip = activations.denoising_bytes(scenario_of("wan-14b", HD_CLIP))
    assert hd_clip == pytest.approx(10.9 * GIB, rel=0.03)


@pytest.mark.parametrize(("job", "gib"), [(CLIP, 6.9), (HD_CLIP, 13.0)])
def test_stocks_peak_for_two_blocks_of_wan_is_the_measured_one(job, gib):
    run = stock.stock_run(scenario_of("wan-14b", job, depths=(2,)), 74 * GIB, share=0)
    assert run.gpu_bytes == pytest.approx(gib * GIB, rel=0.04)


def test_what_ran_out_of_memory_is_not_said_to_fit():
    unsliced = Predictor(
        scenario_of("wan-14b", HD_CLIP), Settings(gpu_memory=12 * GIB, slicing=False)
    )
    assert shortages_of(unsliced)[0].memory == "gpu"
    for job, share in ((Job(608, 368, 17), 0.25), (Job(800, 480, 17), 0.2)):
        run = stock.stock_run(scenario_of("hunyuan-video", job), 11 * GIB, share=share)
        assert run.shortages[0].stage == "decoding"


# SGLang 1.0.1's VAE alone, on an H100.
@pytest.mark.parametrize(
    ("size", "seconds", "mib"),
    [
        ((256, 256, 5), 0.072, 1639),
        ((448, 448, 13), 0.485, 3816),
        ((720, 400, 21), 1.28, 4879),
        ((960, 544, 33), 3.87, 4966),
    ],
)
def test_a_tiled_vae_is_near_the_measured_one(size, seconds, mib):
    scenario = scenario_of("hunyuan-video", Job(*size))
    assert vae.decoding(scenario).seconds == pytest.approx(seconds, rel=0.07, abs=0.02)
    assert vae.decoding(scenario).gpu_bytes == pytest.approx(mib * MIB, rel=0.02)


def test_a_vaes_cache_leaves_the_gpu_only_where_stock_would_not_fit_and_costs_ram_and_time():
    scenario = scenario_of("wan-5b", Job(832, 480, 17))
    roomy, partly, tight = (run_of(scenario, gpu_memory=gib * GIB) for gib in (11, 10, 8))
    assert roomy.decode_s == stock.stock_run(scenario, 11 * GIB).decode_s
    assert stock.stock_run(scenario, 10 * GIB).shortages and not tight.shortages
    assert roomy.decode_s < partly.decode_s < tight.decode_s
    assert roomy.host_bytes < partly.host_bytes < tight.host_bytes
    assert tight.host_bytes - roomy.host_bytes == pytest.approx(2.7 * GIB, rel=0.03)


def test_a_cache_on_the_host_costs_by_its_bytes_and_not_by_the_gpus_speed():
    def added_s(frames, **rates):
        scenario = scenario_of("wan-5b", Job(832, 480, frames))
        whole = vae.decoding(replace(scenario, hardware=replace(scenario.hardware, **rates)))
        return replace(whole, spilled=1).seconds - whole.seconds

    assert added_s(21) == pytest.approx(0.51, rel=0.3)  # Measured on an H100.
    assert added_s(121, gemm_flops_per_s=30e12) == pytest.approx(added_s(21))
    assert added_s(21, link_bytes_per_s=3e9) > 5


def test_wan_21_needs_more_to_encode_an_image_than_to_decode_its_clip():
    scenario = scenario_of("wan-i2v-14b-720p", Job(1280, 720, 17))
    (shortage,) = stock.stock_run(scenario, 16 * GIB).shortages
    assert shortage.stage == "encoding the image"
    roomy, tight = (run_of(scenario, gpu_memory=gib * GIB, resident=0) for gib in (40, 12))
    assert not tight.shortages and tight.encode_s > 1.4 * roomy.encode_s
    assert tight.host_bytes - roomy.host_bytes == pytest.approx(4.8 * GIB, rel=0.03)
    assert run_of(scenario, gpu_memory=9 * GIB).shortages[0].stage == "encoding the image"


def test_stock_joins_qwen_images_branches_only_for_one_image():
    one, two = (
        stock.stock_step(scenario_of("qwen-image", Job(512, 512, batch=batch, branches=2)))
        for batch in (1, 2)
    )
    assert two.wire_bytes == 2 * one.wire_bytes


def test_a_step_waits_for_what_the_host_has_no_room_for():
    def run(ram_gib, disk=2.5e9):
        host = replace(H100, host_memory_bytes=ram_gib * GIB, disk_bytes_per_s=disk)
        return run_of(scenario_of("flux-dev", IMAGE, host), resident=0)

    roomy, encoders_out, tight = run(32), run(24), run(12)
    assert roomy.cache_bytes == 0 < encoders_out.cache_bytes == tight.cache_bytes
    assert encoders_out.denoise_s == roomy.denoise_s and encoders_out.encode_limit == "disk"
    assert tight.limit == ("denoising", "disk") and tight.host_bytes < 12 * GIB
    assert run(12, disk=1.25e9).denoise_s == pytest.approx(2 * tight.denoise_s)


def test_a_second_expert_stays_resident_or_is_fetched_when_its_turn_comes():
    job = Job(832, 480, 1, steps=4)
    one, two = (scenario_of("wan-14b", job, transformers=count) for count in (1, 2))
    alone, both = (Predictor(scenario, Settings()).choose() for scenario in (one, two))
    assert both.weight_bytes - alone.weight_bytes >= alone.plan.resident_bytes > 10 * GIB
    assert run_of(two).denoise_s == 4 * both.step.seconds
    small = run_of(two, gpu_memory=24 * GIB)
    cold = Predictor(two, Settings(gpu_memory=24 * GIB)).at_share(0).step.seconds
    assert 4 * small.step.seconds + 0.5 * cold < small.denoise_s <= 3 * small.step.seconds + cold
    assert small.gpu_bytes < 24 * GIB
