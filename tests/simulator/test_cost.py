"""The closed form, the presets' sizes, the simulator, and the choice of a point."""

import random
import re
from collections import Counter
from dataclasses import replace

import diffusers
import pytest
import torch
from cases.predictions.calibration import scenario_of
from cases.sweeps import arms, store
from cases.sweeps.outcome import Results

from sglang_chunkflow.planning.residency import fit_plan, plan_share
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.simulator import advice, paper, work
from sglang_chunkflow.simulator.architecture import block_sizes
from sglang_chunkflow.simulator.configs import read_config
from sglang_chunkflow.simulator.copy_stream import SUSTAINED_SHARE
from sglang_chunkflow.simulator.hardware import CARDS, find_card
from sglang_chunkflow.simulator.prediction import Predictor
from sglang_chunkflow.simulator.scenario import Job, Scenario, Split, splits
from sglang_chunkflow.simulator.step import Policy, simulate, without_offload
from sglang_chunkflow.simulator.stock import stock_step
from sglang_chunkflow.tools.models.catalog import MODELS
from sglang_chunkflow.tools.models.pipelines import build_pipeline
from sglang_chunkflow.tools.plan.models import PRESETS, load_model, preset
from sglang_chunkflow.units import GIB, MIB

SWEEPS = Results(store.load([store.FOLDER]))
H100 = replace(find_card("h100-sxm"), nvlink_bytes_per_s=None)
TIMED = ("wan-5b", "wan-14b", "flux-dev", "hunyuan-video")
WAN_5B, WAN_14B, FLUX, HUNYUAN = (preset(name).dit for name in TIMED)
RAW = Settings(resident=0, pack=False, lockstep=False, text_cache=False)
ONE, TWO = Split(), Split(sequence=2)


def step_of(scenario, settings):
    return Predictor(scenario, settings).choose().step


def test_closed_form_gives_the_papers_thresholds():
    def flops(megabytes):
        return paper.critical_flops(megabytes * 1e6, 0.60 * 756e12, 0.89 * 31.5e9)

    # Wan's 119.2 follows only without the text's 4bLd², of which each rank has half.
    assert round(paper.critical_frames(WAN_5B, 880, 1, 2, flops(520)), 2) == 119.09
    assert round(paper.critical_frames(WAN_5B, 880, 1, 2, flops(520) + 1024 * 3072**2), 1) == 119.2
    assert round(paper.critical_batch(FLUX, 4096, 2, flops(465)), 1) == 11.5
    assert round(paper.critical_frames(HUNYUAN, 3600, 1, 2, flops(675)), 1) == 34.5
    # With the models' real mean blocks, as the manual gives them.
    real = [flops(dit.block_bytes / len(dit.kinds) / 1e6) for dit in (WAN_5B, FLUX, HUNYUAN)]
    assert round(paper.critical_frames(WAN_5B, 880, 1, 2, real[0]), 1) == 86.4
    assert round(paper.critical_batch(FLUX, 4096, 2, real[1]), 1) == 10.3
    assert round(paper.critical_frames(HUNYUAN, 3600, 1, 2, real[2]), 1) == 24.7


def assert_same_sizes(dit, network):
    """Against diffusers' parameters, joined where SGLang fuses them."""
    fused = {
        "wan": {r"attn1\.to_[qkv]\.": "qkv."},
        "hunyuan": {
            r"(?<=^single_)(.*\d)\.(attn\.to_[qkv]|proj_mlp)\.": r"\1.linear1.",
            r"attn\.to_[qkv]\.": "qkv.",
            r"attn\.add_[qkv]_proj\.": "text_qkv.",
        },
    }.get(dit.family, {})
    blocks, fixed = {}, 0
    for name, parameter in network.named_parameters():
        match = re.match(r"(\w*blocks|layers)\.\d+\.", name)
        if not match or name.removeprefix(match[0]).startswith("norm2."):
            fixed += 2 * parameter.numel()
            continue
        for pattern, joined in fused.items():
            name = re.sub(pattern, joined, name)
        bundle = name if parameter.ndim == 2 and "table" not in name else "vectors"
        blocks.setdefault(match[0], Counter())[bundle] += 2 * parameter.numel()
    ours = [sorted(bundle.raw for bundle in block) for block in block_sizes(dit, packed=True)]
    assert ours == [sorted(block.values()) for block in blocks.values()]
    assert dit.fixed_bytes == fixed


@pytest.mark.parametrize("name", MODELS)
def test_bundles_are_those_of_the_built_in_models(name):
    network = build_pipeline(MODELS[name], MODELS[name].blocks, True).components["transformer"]
    dit = read_config(type(network).__name__, network.config)
    assert_same_sizes(dit, network)
    if not MODELS[name].is_tiny:
        ours = load_model(name).dit
        own = {key: getattr(dit, key) for key in ("text_tokens", "is_guided", "max_frame_pixels")}
        assert replace(ours, transformers=1, input_tokens=0, **own) == dit


@pytest.mark.parametrize("name", ["z-image", "flux2-dev", "ltx-2"])
def test_bundles_are_those_of_diffusers_defaults_which_are_the_published_models(name):
    with torch.device("meta"):
        network = getattr(diffusers, PRESETS[name].class_name)()
    assert_same_sizes(preset(name).dit, network)
    assert read_config(type(network).__name__, network.config) == preset(name).dit


def test_bundles_of_image_to_video():
    with torch.device("meta"):
        network = diffusers.WanTransformer3DModel(
            num_layers=2, in_channels=36, image_dim=1280, added_kv_proj_dim=5120
        )
    dit = read_config(type(network).__name__, network.config)
    assert_same_sizes(dit, network)
    assert not any(bundle.cacheable for bundle in block_sizes(dit, packed=True)[0])


def test_bytes_are_those_that_a_real_server_reported():
    ours = SWEEPS.cases["wan-5b/832x480x17/one-gpu"].ours.latest
    dit = replace(WAN_5B, depths=(6,))
    scenario = Scenario(dit, Job(832, 480, 17, 1, 2), H100, ONE)
    point = Predictor(scenario, Settings(resident=0)).choose()
    assert dit.block_bytes == ours.raw_host_bytes
    assert point.plan.cache_bytes == ours.cache_bytes
    assert point.weight_bytes == pytest.approx(ours.weight_bytes, rel=0.001)
    sent = SWEEPS.cases["wan-5b/832x480x17/one-gpu"].ours.wire_bytes
    assert point.step.wire_bytes == pytest.approx(sent, rel=0.001)


@pytest.mark.parametrize("arm", [arms.NO_OFFLOAD, arms.STOCK, arms.PAPER])
@pytest.mark.parametrize("transport", ["copy-engine", "kernel"])
@pytest.mark.parametrize("frames", [5, 17, 33])
def test_simulated_contention_is_near_the_emulated(frames, transport, arm):
    """The arms that `bench/run.py predictions` does not judge."""
    case = SWEEPS.cases[f"wan-14b/832x480x{frames}/{transport}"]
    scenario, measured = scenario_of(case, H100), case.arms[arm]
    step = {
        arms.NO_OFFLOAD: without_offload(scenario),
        arms.STOCK: stock_step(scenario),
        arms.PAPER: step_of(scenario, replace(RAW, yielding=True, chunk_size=16 * MIB)),
    }[arm]
    assert 1e3 * step.seconds == pytest.approx(measured.step_ms.median, rel=0.11)
    assert 1e3 * step.collective_s == pytest.approx(measured.collective_ms.median, rel=0.2)


@pytest.mark.parametrize("seed", range(60))
def test_a_step_lies_between_the_bound_and_no_overlap(seed):
    pick = random.Random(seed).choice
    dit = pick([WAN_5B, WAN_14B, FLUX, HUNYUAN])
    dit = replace(dit, depths=tuple(pick([2, 3, 9]) for _ in dit.depths))
    card = replace(find_card(pick(list(CARDS))), transport=pick(["kernel", "copy engine"]))
    job = Job(832, 480, pick([1, 9, 81]), pick([1, 3]), pick([1, 2]))
    scenario = Scenario(dit, job, card, pick(splits(dit, pick([1, 2, 4, 8]))))
    blocks, cache = block_sizes(dit, packed=pick([True, False])), pick([0, scenario.cache_bytes])
    roomy = plan_share(blocks, pick([0, 0.3, 0.8, 1]), pick([True, False]), cache)
    plan, lockstep = pick([roomy, roomy, fit_plan(blocks, 0, 0)]), pick([True, False])
    step = simulate(scenario, blocks, plan, Policy(lockstep, pick([True, False]), None))

    assert step.wire_bytes == plan.wire_bytes * (1 if lockstep else scenario.rank_branches)
    link_s = step.wire_bytes / card.link_bytes_per_s / SUSTAINED_SHARE
    alone = without_offload(scenario)
    assert step.device_s >= 0.999 * max(link_s, alone.device_s)
    serial_s = step.compute_s + step.unpack_s + alone.collective_s + link_s
    assert step.device_s <= 1.001 * serial_s


def test_two_lanes_let_copies_run_only_one_large_block_ahead():
    """The link has time over a whole step, but not while the double-stream blocks run."""
    scenario = Scenario(FLUX, Job(1024, 1024, batch=4), H100, ONE)
    step, link = step_of(scenario, RAW), H100.link_bytes_per_s * SUSTAINED_SHARE
    assert step.wire_bytes / link < step.compute_s
    late_s = sum(bundle.raw for bundle in block_sizes(FLUX, packed=False)[0]) / link
    late_s -= work.block_call(scenario, FLUX.blocks[0], cached=False).compute_s
    assert 17 * late_s < step.wait_s < 19 * late_s


def test_one_lane_takes_turns():
    scenario = Scenario(WAN_5B, Job(1280, 704, 41, 1, 2), H100, ONE)
    step = step_of(scenario, replace(RAW, memory=500 * MIB))
    link_s = step.wire_bytes / H100.link_bytes_per_s / SUSTAINED_SHARE
    assert step.wait_s == pytest.approx(link_s, rel=0.01)


def test_each_saving_shortens_a_link_bound_step_by_its_bytes():
    scenario = Scenario(WAN_14B, Job(832, 480, 1, 1, 2), H100, ONE)
    raw_s = step_of(scenario, RAW).seconds
    for field, share in (("pack", 0.70), ("lockstep", 0.5), ("text_cache", 0.85)):
        step = step_of(scenario, replace(RAW, **{field: True}))
        assert step.seconds / raw_s == pytest.approx(share, abs=0.01)


def test_unpacking_delays_compute_as_the_kernel_was_timed():
    scenario = Scenario(WAN_14B, Job(832, 480, 81, 1, 2), H100, ONE)
    step = step_of(scenario, Settings(resident=0, text_cache=False))
    assert step.unpack_s / 40 == pytest.approx(96.9e-6 * 703 / 157, rel=0.1)
    assert step.seconds == pytest.approx(step.compute_s + step.unpack_s)


@pytest.mark.parametrize(
    ("frames", "hardware", "yields"),
    [
        (49, H100, True),
        (17, H100, False),
        (17, replace(H100, transport="copy engine"), True),
        (49, find_card("h100-sxm"), False),
    ],
)
def test_auto_yields_where_that_won_in_emulation(frames, hardware, yields):
    scenario = Scenario(WAN_14B, Job(832, 480, frames, 1, 2), hardware, TWO)
    assert Predictor(scenario, RAW).choose().policy.yielding == yields


def test_a_small_request_takes_as_long_as_its_launches():
    small, smaller = (Scenario(WAN_5B, Job(n, n, 1, 1, 2), H100, ONE) for n in (512, 256))
    assert without_offload(small).seconds == without_offload(smaller).seconds > 60 * H100.launch_s


@pytest.mark.parametrize("cap_gib", [3, 12, 30])
@pytest.mark.parametrize("batch", [1, 2, 16])
def test_chosen_point_is_near_the_best_under_the_cap_and_lean(cap_gib, batch):
    scenario = Scenario(FLUX, Job(1024, 1024, batch=batch), H100, ONE)
    predictor = Predictor(scenario, Settings(memory=cap_gib * GIB))
    chosen = predictor.choose()
    points = [predictor.at_share(n / 16, packed_residents=p) for n in range(17) for p in (0, 1)]
    fitting = [point for point in points if point.weight_bytes <= cap_gib * GIB]
    assert chosen.weight_bytes <= cap_gib * GIB
    assert chosen.step.seconds <= 1.02 * min(point.step.seconds for point in fitting)
    as_fast = [p.weight_bytes for p in fitting if p.step.seconds <= chosen.step.seconds]
    assert chosen.weight_bytes <= 1.05 * min(as_fast, default=chosen.weight_bytes)


@pytest.mark.parametrize("name", TIMED)
def test_offload_is_free_from_the_threshold_and_not_before(name):
    model = preset(name)
    scenario = Scenario(model.dit, replace(model.default_job, width=832, height=480), H100, TWO)
    jobs = advice.workloads(scenario)
    first = jobs.index(advice.free_from(scenario, Settings()))

    def slowdown(job):
        other = replace(scenario, job=job)
        return step_of(other, Settings(resident=0)).seconds / without_offload(other).seconds

    assert min(map(slowdown, jobs[:first])) > advice.FREE
    assert max(map(slowdown, jobs[first : first + 8])) <= advice.FREE
