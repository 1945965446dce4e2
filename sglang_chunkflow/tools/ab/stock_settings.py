"""The settings of stock offload worth trying at a given amount of weight memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from sglang_chunkflow.stats import BlockList, RankStats


@dataclass(frozen=True)
class StockSettings:
    """One choice of prefetch depth and residents for SGLang's own layerwise offload."""

    prefetch: int
    # As SGLang reads it: below 1 a share of each list, from 1 up a count in each list.
    resident: float
    lifetime: str

    @property
    def flags(self) -> list[str]:
        return [
            f"--dit-offload-prefetch-size={self.prefetch}",
            f"--dit-layerwise-resident-layers={self.resident:g}",
            "--dit-layerwise-residency-policy=strided",
            f"--dit-layerwise-residency-lifetime={self.lifetime}",
        ]

    def __str__(self) -> str:
        residents = f", resident {self.resident:g} {self.lifetime}" if self.resident else ""
        return f"prefetch {self.prefetch}{residents}"

    def resident_blocks(self, blocks: int) -> int:
        if 0 < self.resident < 1:
            return max(1, round(self.resident * blocks))
        return min(blocks, int(self.resident))

    def block_bytes(self, lists: Sequence[BlockList]) -> int:
        """The peak. Every list keeps its own prefetch window, and one list also runs a block."""
        residents: dict[str, float] = {}
        windows: dict[str, float] = {}
        running = 0.0
        for entry in lists:
            size, kept = entry.nbytes / entry.blocks, self.resident_blocks(entry.blocks)
            streamed = entry.blocks - kept
            residents[entry.model] = residents.get(entry.model, 0) + kept * size
            windows[entry.model] = windows.get(entry.model, 0) + min(self.prefetch, streamed) * size
            running = max(running, size if streamed > self.prefetch else 0)
        held = sum if self.lifetime == "permanent" else max
        return round(held(residents.values()) + max(windows.values()) + running)


SMALLEST = StockSettings(prefetch=1, resident=0, lifetime="forward")


def allowance(ours: RankStats) -> int:
    """ChunkFlow's device memory for blocks, caches and waiting branches.

    It includes the few parameters of blocks that ChunkFlow never hosts.
    """
    hosted = ours.raw_host_bytes or ours.host_bytes
    unhosted = max(0, sum(entry.nbytes for entry in ours.block_lists) - hosted)
    return ours.weight_bytes - ours.fixed_bytes + ours.lockstep_bytes + unhosted


def candidates(
    lists: Sequence[BlockList], block_bytes: int, depths: Sequence[int] = (1, 2)
) -> list[StockSettings]:
    """For each prefetch depth and lifetime, the most residents that fit in `block_bytes`.

    Where nothing fits, stock still runs, with its smallest settings.
    """
    longest = max(entry.blocks for entry in lists)
    counts = [float(count) for count in range(longest + 1)]
    shares = [round(count / longest, 4) for count in range(1, longest)] if len(lists) > 1 else []
    found = []
    for prefetch, lifetime in product(depths, ("permanent", "forward")):
        options = [StockSettings(prefetch, resident, lifetime) for resident in counts + shares]
        fitting = [option for option in options if option.block_bytes(lists) <= block_bytes]
        if not fitting:
            continue
        best = max(fitting, key=lambda option: (option.block_bytes(lists), option.resident))
        nothing_streams = best.resident >= longest
        if not (nothing_streams and prefetch > 1):
            found.append(best if best.resident else StockSettings(prefetch, 0, "forward"))
    return list(dict.fromkeys(found)) or [SMALLEST]
