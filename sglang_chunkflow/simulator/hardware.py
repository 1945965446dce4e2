"""The rates that a prediction needs, and presets for common cards.

`docs/plan.md` gives the source of every figure.
"""

import re
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from sglang_chunkflow.errors import ChunkFlowError, quoted
from sglang_chunkflow.units import GIB

# What moves a collective over the host link. NCCL uses kernels.
Transport = Literal["kernel", "copy engine"]

# Of a device copy's rate, which counts bytes read and bytes written.
UNPACK_SHARE = 0.87
_COPY_SHARE_OF_PEAK = 0.9
_NVLINK_SHARE_OF_PEAK = 0.7
# Less error correction and the CUDA context.
_USABLE_SHARE = 0.92
# With 16 lanes.
_PCIE_BYTES_PER_S = {4: 25e9, 5: 50e9}
# 100 Gb/s for a host of PCIe cards, and 400 Gb/s for each GPU of a host with NVLink.
ETHERNET_BYTES_PER_S, _INFINIBAND_BYTES_PER_S = 12.5e9, 50e9
_MOST_HOST_GPUS, _SOCKET_GPUS = 8, 4


@dataclass(frozen=True)
class Hardware:
    """One GPU and its host. Rates are achieved ones."""

    name: str
    source: str
    memory_bytes: int
    gemm_flops_per_s: float
    attention_flops_per_s: float
    elementwise_bytes_per_s: float
    unpack_bytes_per_s: float
    # As a probe reads it, from pinned memory.
    link_bytes_per_s: float
    # Each way. Without it, collectives cross the host link.
    nvlink_bytes_per_s: float | None = None
    transport: Transport = "kernel"
    # Of the host link's rate, for a collective that has it to itself.
    exchange_share: float = 0.64
    # The host's time to launch a Wan block, to fetch a whole block, and to launch a collective.
    launch_s: float = 2e-3
    fetch_s: float = 0.35e-3
    exchange_launch_s: float = 0.5e-3
    # And to launch the gather of a sharded fetch.
    gather_launch_s: float = 0.1e-3
    # The GPUs are spread evenly over the hosts, and over each one's NUMA nodes.
    hosts: int = 1
    numa_nodes: int = 1
    # Of all a host's adapters together, each way, as they are sold.
    network_bytes_per_s: float = ETHERNET_BYTES_PER_S
    # Each host's. `None` is as much as it takes.
    host_memory_bytes: int | None = None
    disk_bytes_per_s: float = 2.5e9
    # The servers that share a host's memory and disk, each on GPUs of its own.
    replicas: int = 1

    @property
    def replica_disk_bytes_per_s(self) -> float:
        return self.disk_bytes_per_s / self.replicas

    @property
    def exchange_bytes_per_s(self) -> float:
        return self.nvlink_bytes_per_s or self.exchange_share * self.link_bytes_per_s


class Card(NamedTuple):
    """A GPU's data sheet, and the shares of its peak that kernels reach."""

    # Matches the name that the driver reports, and what people call it, without spaces or dashes.
    pattern: str
    memory_gb: int
    # Dense BF16 that accumulates in FP32.
    peak_tflops: float
    memory_gb_per_s: float
    pcie: int
    nvlink_gb_per_s: int
    # Of `peak_tflops`.
    gemm_share: float
    attention_share: float
    lanes: int = 16


# Desktop cards: memory in GB, peak TFLOP/s, memory GB/s, and PCIe's generation and lanes.
GEFORCE = {
    "rtx-3050": (8, 18.2, 224, 4, 8),
    "rtx-3060": (12, 25.5, 360, 4, 16),
    "rtx-3060-8gb": (8, 25.5, 240, 4, 16),
    "rtx-3060-ti": (8, 32.4, 448, 4, 16),
    "rtx-3070": (8, 40.6, 448, 4, 16),
    "rtx-3070-ti": (8, 43.5, 608, 4, 16),
    "rtx-3080": (10, 59.5, 760, 4, 16),
    "rtx-3080-12gb": (12, 61.3, 912, 4, 16),
    "rtx-3080-ti": (12, 68.2, 912, 4, 16),
    "rtx-3090": (24, 71, 936, 4, 16),
    "rtx-3090-ti": (24, 80, 1008, 4, 16),
    "rtx-4060": (8, 30.2, 272, 4, 8),
    "rtx-4060-ti": (8, 44.1, 288, 4, 8),
    "rtx-4060-ti-16gb": (16, 44.1, 288, 4, 8),
    "rtx-4070": (12, 58.3, 504, 4, 16),
    "rtx-4070-super": (12, 71, 504, 4, 16),
    "rtx-4070-ti": (12, 80.2, 504, 4, 16),
    "rtx-4070-ti-super": (16, 88.2, 672, 4, 16),
    "rtx-4080": (16, 97.5, 717, 4, 16),
    "rtx-4080-super": (16, 104.4, 736, 4, 16),
    "rtx-4090": (24, 165.2, 1008, 4, 16),
    "rtx-5050": (8, 26.3, 320, 5, 8),
    "rtx-5060": (8, 38.4, 448, 5, 8),
    "rtx-5060-ti": (8, 47.4, 448, 5, 8),
    "rtx-5060-ti-16gb": (16, 47.4, 448, 5, 8),
    "rtx-5070": (12, 61.7, 672, 5, 16),
    "rtx-5070-ti": (16, 87.9, 896, 5, 16),
    "rtx-5080": (16, 112.6, 960, 5, 16),
    "rtx-5090": (32, 209.5, 1792, 5, 16),
}


def _geforce(name: str) -> Card:
    memory_gb, tflops, memory_gb_per_s, pcie, lanes = GEFORCE[name]
    size = f"{memory_gb}gb"
    model = name.removeprefix("rtx-").removesuffix(size).replace("-", "")
    pattern = f"(rtx)?{model}({size}?){'' if name.endswith(size) else '?'}"
    return Card(pattern, memory_gb, tflops, memory_gb_per_s, pcie, 0, 0.9, 0.8, lanes)


CARDS = {
    **{name: _geforce(name) for name in GEFORCE},
    "l4": Card("l4", 24, 121, 300, 4, 0, 0.55, 0.45),
    "a10": Card("a10", 24, 125, 600, 4, 0, 0.55, 0.45),
    "a40": Card("a40", 48, 149.7, 696, 4, 0, 0.75, 0.6),
    "l40s": Card("l40s", 48, 362, 864, 4, 0, 0.55, 0.45),
    "a100-40gb-pcie": Card("a100(pcie40gb|40gbpcie)", 40, 312, 1555, 4, 0, 0.75, 0.6),
    "a100-40gb-sxm": Card("a100(sxm4?40gb|40gbsxm4?)", 40, 312, 1555, 4, 300, 0.75, 0.6),
    "a100-pcie": Card("a100(80gb)?pcie(80gb)?", 80, 312, 1935, 4, 0, 0.75, 0.6),
    "a100-sxm": Card("a100(80gb)?sxm4?(80gb)?", 80, 312, 2039, 4, 300, 0.75, 0.6),
    "h100-pcie": Card("h100(80gb)?pcie(80gb)?", 80, 756, 2048, 5, 0, 0.6, 0.37),
    "h100-sxm": Card("h100(80gb)?(sxm5?|hbm3)(80gb)?", 80, 989, 3350, 5, 450, 0.74, 0.37),
    "h200": Card("h200(sxm5?)?(141gb)?", 141, 989, 4800, 5, 450, 0.74, 0.37),
    "b200": Card("b200(sxm6?)?(180gb)?", 180, 2250, 8000, 5, 900, 0.65, 0.37),
}
_TIMED_CARD, OWN_CARD = "h100-sxm", "custom"


def find_card(text: str) -> Hardware:
    """A preset, by its own name or the driver's, in any letter case."""
    wanted = re.sub(r"nvidia|geforce|tesla|[\W_]", "", text.lower())
    for name, card in CARDS.items():
        if re.fullmatch(card.pattern, wanted):
            return _preset(name, card)
    near = [name for name in CARDS if wanted and name.replace("-", "").startswith(wanted[:4])]
    raise ChunkFlowError(
        f"No preset is called {quoted(text)}. Choose from {', '.join(near or CARDS)}. On the "
        "machine itself, `--hardware measure` times any card; elsewhere, give its --tflops, "
        "--memory-bandwidth and --gpu-memory."
    )


def own_card(memory_bytes: int, peak_tflops: float, memory_bytes_per_s: float) -> Hardware:
    """From its data sheet. It is taken to reach an A100's shares, over PCIe 4."""
    figures = CARDS["a100-pcie"]._replace(
        peak_tflops=peak_tflops, memory_gb_per_s=memory_bytes_per_s / 1e9
    )
    card = with_memory(_preset(OWN_CARD, figures), memory_bytes)
    return replace(card, source="your peaks, and assumed shares of them")


def with_memory(card: Hardware, nbytes: int) -> Hardware:
    """As if it were sold with this much."""
    return replace(card, memory_bytes=int(nbytes * _USABLE_SHARE))


def in_usual_hosts(card: Hardware, gpus: int, hosts: int | None = None) -> Hardware:
    """Unless `hosts` is given, the fewest equal hosts of up to eight GPUs."""
    counts = [count for count in range(1, gpus + 1) if gpus % count == 0]
    hosts = hosts or next(count for count in counts if gpus <= count * _MOST_HOST_GPUS)
    if hosts not in counts:
        raise ChunkFlowError(
            f"{gpus} GPU(s) cannot be spread evenly over {hosts} hosts. --num-gpus counts those of "
            "all hosts together."
        )
    each = gpus // hosts
    network = each * _INFINIBAND_BYTES_PER_S if card.nvlink_bytes_per_s else ETHERNET_BYTES_PER_S
    nodes = 2 if each > _SOCKET_GPUS else 1
    return replace(card, hosts=hosts, numa_nodes=nodes, network_bytes_per_s=network)


def _preset(name: str, card: Card) -> Hardware:
    peak, copy = card.peak_tflops * 1e12, card.memory_gb_per_s * 1e9 * _COPY_SHARE_OF_PEAK
    shares = "measured" if name == _TIMED_CARD else "assumed"
    return Hardware(
        name=name,
        source=f"preset: published peaks, and {shares} shares of them",
        memory_bytes=int(card.memory_gb * GIB * _USABLE_SHARE),
        gemm_flops_per_s=peak * card.gemm_share,
        attention_flops_per_s=peak * card.attention_share,
        elementwise_bytes_per_s=copy,
        unpack_bytes_per_s=copy * UNPACK_SHARE,
        link_bytes_per_s=_PCIE_BYTES_PER_S[card.pcie] * card.lanes / 16,
        nvlink_bytes_per_s=card.nvlink_gb_per_s * 1e9 * _NVLINK_SHARE_OF_PEAK or None,
    )
