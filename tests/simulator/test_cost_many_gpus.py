"""The simulator on 2 to 64 GPUs: sharded fetches, the three exchanges, rings and hosts."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from sglang_chunkflow.exchange_settings import ExchangeSettings
from sglang_chunkflow.planning.residency import fit_plan, plan_share
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.simulator import work
from sglang_chunkflow.simulator.architecture import block_sizes
from sglang_chunkflow.simulator.copy_stream import SUSTAINED_SHARE, Copy, SimulatedCopyStream
from sglang_chunkflow.simulator.fabric import LATENCY_S, Fabric
from sglang_chunkflow.simulator.hardware import CARDS, find_card, in_usual_hosts
from sglang_chunkflow.simulator.options import best_option
from sglang_chunkflow.simulator.prediction import Predictor
from sglang_chunkflow.simulator.scenario import (
    MAX_GPUS,
    Exchange,
    Job,
    Scenario,
    Split,
    as_served,
    splits,
)
from sglang_chunkflow.simulator.step import Policy, simulate, without_offload
from sglang_chunkflow.tools.plan.models import preset
from sglang_chunkflow.units import GIB, MIB

TIMED = ("wan-5b", "wan-14b", "flux-dev", "hunyuan-video")
WAN_5B, WAN_14B, FLUX, HUNYUAN = DITS = [preset(name).dit for name in TIMED]
NVLINK, PCIE = find_card("h100-sxm"), find_card("l40s")
CLIP = Job(832, 480, 81, 1, 2)


def ulysses(ranks, card=NVLINK, dit=WAN_14B, job=CLIP, hosts=None, **exchange):
    hardware = in_usual_hosts(card, ranks, hosts)
    return Scenario(dit, job, hardware, Split(sequence=ranks), Exchange(**exchange))


def random_case(seed, counts):
    pick = random.Random(seed).choice
    dit, gpus = pick(DITS), pick(counts)
    dit = replace(dit, depths=tuple(pick([2, 3, 9]) for _ in dit.depths))
    card = replace(find_card(pick(list(CARDS))), transport=pick(["kernel", "copy engine"]))
    card = in_usual_hosts(card, gpus, pick([None, None, gpus]))
    split = pick(splits(dit, gpus, card.hosts))
    exchange = Exchange(pick([True, False]), pick([True, False]), pick([None, 0.0, 0.6]))
    job = Job(832, 480, pick([1, 9, 81]), pick([1, 3]), pick([1, 2]))
    scenario = Scenario(dit, job, card, split, exchange if split.takes_exchange else Exchange())
    blocks, cache = block_sizes(dit, packed=pick([True, False])), pick([0, scenario.cache_bytes])
    roomy = plan_share(blocks, pick([0, 0.3, 0.8]), pick([True, False]), cache)
    policy = Policy(pick([True, False]), pick([True, False]), pick([None, 8 * MIB]))
    return scenario, blocks, pick([roomy, roomy, fit_plan(blocks, 0, 0)]), policy


@pytest.mark.parametrize("seed", range(200))
def test_a_step_is_never_under_the_bound_and_each_byte_arrives_once(seed):
    scenario, blocks, plan, policy = random_case(seed, [2, 3, 4, 6, 8, 12, 16, 24, 32, 40, 64])
    policy = replace(policy, sharded=seed % 4 > 0)
    step, alone = simulate(scenario, blocks, plan, policy), without_offload(scenario)
    shards = scenario.split.sequence if policy.sharded else 1
    nbytes = plan.wire_bytes * (1 if policy.lockstep else scenario.rank_branches)
    assert step.wire_bytes == nbytes // shards and step.wire_bytes + step.gathered_bytes == nbytes

    stream_s = step.wire_bytes / scenario.hardware.link_bytes_per_s / SUSTAINED_SHARE
    stream_s += step.gathered_bytes / scenario.fabric.gather_bytes_per_s(shards)
    assert step.device_s >= 0.999 * max(stream_s, alone.device_s)
    assert step.seconds >= 0.999 * alone.seconds
    calls = [work.block_call(scenario, kind, cached=False) for kind in scenario.dit.kinds]
    collective_s = sum(phase.collective_s for call in calls for phase in call.phases)
    stream_s += 2 * LATENCY_S * sum(map(len, blocks))
    serial_s = step.compute_s + step.unpack_s + scenario.rank_branches * collective_s + stream_s
    assert step.device_s <= 1.04 * serial_s  # The gate costs up to 3% of a copy.


@pytest.mark.parametrize("seed", range(20))
def test_sharding_changes_nothing_where_no_ranks_share_the_tokens(seed):
    scenario, blocks, plan, policy = random_case(seed, [1])
    for split in (Split(), Split(cfg=2)):
        case = replace(scenario, split=split), blocks, plan
        assert simulate(*case, replace(policy, sharded=True)) == simulate(*case, policy)


@pytest.mark.parametrize(("ranks", "hosts"), [(2, 1), (8, 1), (8, 4), (40, 5)])
@pytest.mark.parametrize("card", [NVLINK, PCIE], ids=["nvlink", "pcie"])
def test_with_nothing_to_compute_a_step_is_its_copies_and_gathers_in_turn(card, ranks, hosts):
    fast = {name: 1e20 for name in vars(card) if name.startswith(("gemm", "att", "elem", "unp"))}
    scenario = ulysses(ranks, replace(card, **fast), job=Job(16, 16), hosts=hosts)
    blocks = block_sizes(WAN_14B, packed=True)
    plan = plan_share(blocks, 0)
    step = simulate(scenario, blocks, plan, Policy(sharded=True))
    host, peer = card.link_bytes_per_s * SUSTAINED_SHARE, scenario.fabric.gather_bytes_per_s(ranks)
    closed_s = plan.wire_bytes / ranks * (1 / host + (ranks - 1) / peer)
    closed_s += LATENCY_S * sum(map(len, blocks))
    assert closed_s * 0.999 <= step.device_s <= closed_s + without_offload(scenario).collective_s


@pytest.mark.parametrize(
    ("start_s", "gated", "took_s", "left_s"),
    [
        (0, True, 10, (3.5, 4)),  # Half a chunk passes the gate.
        (1.5, True, 12, (0, 4)),  # The copy ends within its chunk, so its gather runs.
        (3, True, 11, (0, 4)),  # A gather ignores the gate, and the next copy does not.
        (0, False, 14, (0, 0)),
    ],
)
def test_copies_wait_at_the_gate_and_gathers_do_not(start_s, gated, took_s, left_s):
    """On NVLink. A fetch copies for 2 s, in chunks of 1 s, and gathers for 2 s."""
    card = replace(NVLINK, link_bytes_per_s=1 / SUSTAINED_SHARE)
    plan = SimpleNamespace(staging_bytes=10)
    link = SimulatedCopyStream(
        iter([Copy(0, 1, 2, 2), Copy(0, 1, 2, 2)]), plan, card, chunk_bytes=1
    )
    link.begin(0)
    link.compute(start_s)
    took = link.collective(10, on_host_link=False, gated=gated)
    first_s = link.wait()
    link.release()
    assert (took, first_s, link.wait()) == pytest.approx((took_s, *left_s), abs=1e-3)


def test_only_a_user_turns_sharding_on():
    scenario = ulysses(8, replace(NVLINK, link_bytes_per_s=5e9))
    settings = Settings(resident=0, pack=True)
    option = best_option(scenario, settings, picks_exchange=False)
    sharded = Predictor(scenario, replace(settings, shard=True))
    assert sharded.choose().step.seconds < 0.9 * option.chosen.step.seconds
    assert not option.predictor.shards and option.flags == ()


@pytest.mark.parametrize("dit", DITS, ids=TIMED)
def test_v_first_hides_at_most_the_exchange_of_v(dit):
    def exposed(card):
        steps = (without_offload(ulysses(4, card, dit, v_first=on)) for on in (False, True))
        flat, early = steps
        assert early.compute_s == pytest.approx(flat.compute_s)
        return early.collective_s / flat.collective_s

    # Wan 5B projects Q and K in less time than V's exchange takes.
    least, most = (0.79, 0.81) if dit == preset("wan-5b").dit else (0.75, 0.78)
    assert least <= exposed(PCIE) < most
    assert exposed(replace(PCIE, link_bytes_per_s=1e8)) > 0.99


def test_two_phases_pay_only_for_small_messages_between_hosts():
    fabric = Fabric(in_usual_hosts(NVLINK, 64), 64)

    def gain(nbytes, ranks):
        flat, split = (fabric.all_to_all(nbytes, ranks, two_phase=on) for on in (False, True))
        return flat.seconds / split.seconds

    assert gain(MIB, 64) > 2 and 0.85 < gain(GIB, 64) < 1
    assert gain(MIB, 8) == gain(MIB, 3) == 1
    far_s = GIB * 56 / 64 / fabric.network_bytes_per_s
    assert fabric.all_to_all(GIB, 64).seconds == pytest.approx(far_s, rel=0.02)


def test_v_major_thins_only_the_inputs_and_its_caches_count_against_the_cap():
    def collective_s(share):
        return without_offload(ulysses(4, PCIE, skip_share=share)).collective_s

    for share in (0, 0.5, 1):
        expected = (1 + 3 * (1 - share)) / 4
        assert collective_s(share) / collective_s(None) == pytest.approx(expected, abs=0.01)
    exact = ulysses(4, PCIE, job=Job(832, 480, 5, 1, 2))
    lossy = replace(exact, exchange=Exchange(skip_share=0.5))
    assert lossy.exchange_cache_bytes == 4 * 780 * 5120 * 2 * 40 * 2
    points = [Predictor(s, Settings(memory=8 * GIB)).choose() for s in (exact, lossy)]
    assert points[1].weight_bytes <= 8 * GIB < points[0].weight_bytes + lossy.exchange_cache_bytes
    assert points[1].resident_share < points[0].resident_share


def test_v_major_follows_the_servers_schedule():
    asked = ExchangeSettings(("v-major",), skip=(0.5, 0.5), warmup=2, refresh=0)
    assert Exchange.of(asked, steps=4) == Exchange(skip_share=0.25)
    assert Exchange.of(replace(asked, skip=(0, 0))) == Exchange()


def test_a_ring_hides_its_hops_behind_attention_while_it_can():
    def collective_s(network):
        card = replace(in_usual_hosts(NVLINK, 2, 2), network_bytes_per_s=network)
        scenario = Scenario(WAN_14B, CLIP, card, Split(sequence=2, ring=2))
        hops_s = 80 * 2 * scenario.hidden_bytes / scenario.fabric.network_bytes_per_s
        return without_offload(scenario).collective_s / hops_s

    assert collective_s(50e9) == 0 and collective_s(1e8) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("dit", DITS, ids=TIMED)
def test_every_count_has_a_split_that_sglang_accepts(dit):
    for gpus in range(1, MAX_GPUS + 1):
        hosts = in_usual_hosts(NVLINK, gpus).hosts
        assert gpus % hosts == 0 and gpus <= 8 * hosts and splits(dit, gpus, hosts)
        for split in splits(dit, gpus, hosts):
            assert split.gpus == gpus and dit.heads % split.ulysses == 0
            assert split.gather or split.ulysses * split.ring == split.sequence


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("wan-i2v-14b", "WanI2V480PConfig"),
        ("wan-i2v-14b-720p", "WanI2V720PConfig"),
        ("wan-i2v-a14b", "Wan2_2_I2V_A14B_Config"),
    ],
)
def test_large_frames_shrink_as_in_sglang(name, config):
    from sglang.multimodal_gen.configs.pipeline_configs import wan
    from sglang.multimodal_gen.runtime.pipelines_core.stages import InputValidationStage

    most, size_of = (
        getattr(wan, config).max_area,
        InputValidationStage._calculate_dimensions_from_area,
    )
    for width, height in (640, 368), (832, 480), (1280, 720), (1920, 1080), (1024, 1536):
        served = as_served(preset(name).dit, Job(width, height, 17), 1)
        assert (served.width, served.height) == size_of(
            min(width * height, most), height / width, 16
        )


def test_frames_are_those_that_sglang_makes():
    from sglang.multimodal_gen.configs.pipeline_configs.hunyuan import HunyuanConfig
    from sglang.multimodal_gen.configs.pipeline_configs.wan import Wan2_2_TI2V_5B_Config
    from sglang.multimodal_gen.configs.sample.sampling_params import align_num_frames_for_num_gpus

    wan, vae = Wan2_2_TI2V_5B_Config(), HunyuanConfig().vae_config
    for frames in range(1, 60):
        made = wan.adjust_num_frames(frames, log_adjustment=False)
        assert as_served(WAN_5B, Job(64, 64, frames), 8).frames == made
        for gpus in (1, 2, 3, 8):
            made = align_num_frames_for_num_gpus(
                frames, num_gpus=gpus, vae_config=vae, round_down=False
            )
            served = as_served(HUNYUAN, Job(64, 64, frames), gpus)
            assert HUNYUAN.latent_frames(served.frames) == HUNYUAN.latent_frames(made)
