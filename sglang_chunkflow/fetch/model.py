"""The DiTs that a rank streams, and the groups in which they are planned."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property

from sglang_chunkflow.device.host_memory import ScratchBuffer
from sglang_chunkflow.fetch.text_kv_cache import TextKVCache
from sglang_chunkflow.planning.residency import BlockSizes, HashedSizes
from sglang_chunkflow.store.host_block import HostBlock, Value


class StreamedModel:
    """One DiT's blocks in host memory. Change them only while the device holds none."""

    def __init__(self, blocks: Sequence[HostBlock], first_number: int) -> None:
        self.blocks = blocks
        # Its blocks' numbers among all of the rank's.
        self.numbers = range(first_number, first_number + len(blocks))
        self.cache = TextKVCache()
        # What else decides a step's time and memory. Each variant is measured afresh.
        self.variant: Hashable = 0
        self.group = ModelGroup([self])

    @cached_property
    def sizes(self) -> BlockSizes:
        return HashedSizes(block.sizes for block in self.blocks)

    def update(
        self, block: int, values: Mapping[str, Value], scratch: ScratchBuffer | None = None
    ) -> None:
        self._forget_sizes()
        self.blocks[block].update(values, scratch)

    def unpack(self) -> None:
        """Hold every block raw."""
        self._forget_sizes()
        for block in self.blocks:
            block.unpack()

    def _forget_sizes(self) -> None:
        for holder in (self, self.group):
            vars(holder).pop("sizes", None)


class ModelGroup:
    """DiTs that run within the same steps, and so share one plan. Most DiTs are alone in theirs."""

    def __init__(self, models: Sequence[StreamedModel]) -> None:
        self.models = sorted(models, key=lambda model: model.numbers.start)
        self.blocks = [block for model in self.models for block in model.blocks]
        # The rank's number for each of `blocks`.
        self.numbers = [number for model in self.models for number in model.numbers]
        # The same on every rank.
        self.key = tuple(model.numbers.start for model in self.models)

    @cached_property
    def sizes(self) -> BlockSizes:
        return HashedSizes(block for model in self.models for block in model.sizes)

    @cached_property
    def architecture(self) -> int:
        """Equal for groups whose weights have the same shapes, as Wan2.2's experts' have."""
        return hash(tuple((w.name, w.shape) for block in self.blocks for w in block.weights))

    @property
    def variant(self) -> Hashable:
        return tuple(model.variant for model in self.models)

    @property
    def is_on_disk(self) -> bool:
        """Whether any of it is."""
        return any(block.disk_bytes for block in self.blocks)

    @property
    def wanted_cache_bytes(self) -> int:
        """For one guidance branch."""
        return sum(model.cache.wanted_bytes for model in self.models)

    def join(self, other: "ModelGroup") -> None:
        """From now on, the models of both are in one group."""
        joint = ModelGroup([*self.models, *other.models])
        for model in joint.models:
            model.group = joint
