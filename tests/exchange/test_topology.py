"""The two-phase all-to-all on real gloo ranks, and the groups that a machine gives."""

import random
from functools import partial
from itertools import product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed
from support.ranks import on_forks

from sglang_chunkflow.device.cpu import CpuDevice
from sglang_chunkflow.device.nvml import Nvml
from sglang_chunkflow.exchange.topology import GpuLocation, find_groups, why_flat
from sglang_chunkflow.exchange.transport import Transport
from sglang_chunkflow.exchange_settings import ExchangeSettings, format_groups, parse_groups
from sglang_chunkflow.fetch.shard_group import gather_objects

GROUPINGS = {
    4: ["2", "0,2/1,3", "3/0-2"],
    6: ["2", "3", "5,0/1-4"],
    8: ["2", "4", "0,2,4,6/7,5,3,1", "0-2/3-5/6,7"],
}


def groups_of(text, size):
    return ExchangeSettings(groups=parse_groups(text)).groups_for(size)


def flat(sent, from_each, to_each):
    received = sent.new_empty(sum(from_each))
    torch.distributed.all_to_all_single(received, sent, from_each, to_each)
    return received


@pytest.mark.parametrize("size", GROUPINGS)
def test_two_phases_equal_the_flat_all_to_all(size):
    def work(rank):
        rng, ranks = random.Random(size), range(size)
        torch.manual_seed(rank)
        for text in GROUPINGS[size]:
            transport = Transport(None, rank, size, groups_of(text, size))
            anyhow = [[[rng.choice([0, 1, 7, 64]) for _ in ranks] for _ in ranks] for _ in range(3)]
            lengths = [rng.randint(1, 9) for _ in ranks]
            ulysses = [[[5] * size] * size, [lengths] * size, [[n] * size for n in lengths]]
            for sizes in anyhow + ulysses:
                from_each, to_each = [row[rank] for row in sizes], sizes[rank]
                sent = torch.randn(sum(to_each)).bfloat16()
                expected = flat(sent, from_each, to_each)
                transport.all_to_all(received := torch.zeros_like(expected), sent, sizes)
                assert torch.equal(received, expected), (text, sizes)
                if sizes in ulysses:
                    received = transport.ulysses_all_to_all(sent, from_each, to_each)
                    assert torch.equal(received, expected), (text, sizes)
        return transport.two_phase_exchanges

    assert on_forks(size, work) == [9] * size


@pytest.mark.parametrize("rank", range(8))
def test_only_one_large_message_crosses_to_each_other_group(rank):
    with mock.patch("torch.distributed.all_to_all_single") as swap:
        Transport(None, rank, 8, groups_of("4", 8)).ulysses_all_to_all(
            torch.zeros(8), [1] * 8, [1] * 8
        )
    first, second = (call.args[3] for call in swap.call_args_list)
    assert first == [2 * (peer // 4 == rank // 4) for peer in range(8)]
    assert second == [4 * (peer % 4 == rank % 4) for peer in range(8)]


def discover(hosts, nvlink=lambda a, b: False, pcie=lambda a, b: None):
    """No machine here has such links. Cards are numbered within their host, as buses are."""
    places = [GpuLocation(host, hosts[:at].count(host)) for at, host in enumerate(hosts)]
    nvml = SimpleNamespace(nvlink=nvlink, pcie_distance=pcie)
    rows = {}
    for _, place in product(range(2), places):

        def gather(own, place=place):
            if isinstance(own, GpuLocation):
                return places
            rows[place] = own
            return [rows.get(other, own) for other in places]

        groups = find_groups(place, nvml, gather)
    return "flat" if why_flat(groups) else format_groups(groups)


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({"hosts": "aabb"}, "0,1/2,3"),
        ({"hosts": "ababab"}, "0,2,4/1,3,5"),
        ({"hosts": "aaabb", "nvlink": lambda a, b: True}, "0,1,2/3,4"),
        ({"hosts": "aaaa", "nvlink": lambda a, b: a % 2 == b % 2}, "0,2/1,3"),
        (
            {"hosts": "a" * 8, "pcie": lambda a, b: (0, 10, 30, 50)[(a ^ b).bit_length()]},
            "0,1,2,3/4,5,6,7",
        ),
        # The last rank bridges the first two.
        ({"hosts": "aaaaa", "nvlink": lambda a, b: {a, b} in ({0, 4}, {1, 4})}, "0,1,4/2/3"),
        ({"hosts": "a" * 8, "nvlink": lambda a, b: True}, "flat"),
        ({"hosts": "aaaa", "pcie": lambda a, b: 0 if a == b else 40}, "flat"),
        ({"hosts": "aaaa"}, "flat"),
        ({"hosts": "abcd"}, "flat"),
        ({"hosts": "aab"}, "flat"),
    ],
)
def test_groups_follow_the_slowest_links(machine, expected):
    assert discover(**machine) == expected


def test_ranks_on_this_host_have_nothing_to_split():
    def work(_):
        gather = partial(gather_objects, group=None)
        return why_flat(find_groups(GpuLocation.of(CpuDevice()), Nvml(), gather))

    assert all("no ranks are known to be closer" in reason for reason in on_forks(4, work))


@pytest.mark.gpu
def test_nvml_knows_a_card_by_its_place():
    from sglang_chunkflow.device.cuda import CudaDevice

    assert Nvml().pcie(GpuLocation.of(CudaDevice()).bus_id) is not None
