"""Keeps ranks that split their fetches in one state, so that all make the same gathers in order.

What a rank fetches next follows from its plan, its schedule, the residents that it lacks, and the
blocks that the model calls. The first three are agreed here. The last is the same on every rank,
or the model's own collectives would not match either.
"""

import logging
from dataclasses import dataclass

from sglang_chunkflow.fetch.block_order import BlockOrder
from sglang_chunkflow.fetch.model import StreamedModel
from sglang_chunkflow.fetch.shard_group import ShardGroup
from sglang_chunkflow.planning.residency import Plan

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Opening:
    digests: tuple[str, ...]
    is_relayed: bool
    gathers: int
    schedule: BlockOrder


class RankSync:
    """While a run is not sharded, each answer is the rank's own and nothing is exchanged."""

    def __init__(self, available: ShardGroup | None) -> None:
        self._available = available
        # `None` unless the latest run was sharded.
        self.peers: ShardGroup | None = None
        # The plan that this rank had to take in place of its own.
        self.imposed: Plan | None = None
        self.is_alone = False
        self._obstacle: str | None = None

    def open(self, model: StreamedModel) -> None:
        """Decides whether this run is sharded."""
        self.peers = self.imposed = None
        if (peers := self._available) is None or self.is_alone:
            return
        digests = tuple(block.digest for block in model.blocks)
        ranks = peers.gather_objects(
            _Opening(digests, model.is_relayed, peers.gathers, model.block_order)
        )
        if any(rank.gathers != peers.gathers for rank in ranks):
            raise RuntimeError(
                "An earlier request failed at different blocks on different ranks, so ChunkFlow's "
                "gathers are out of step. Restart the server."
            )
        obstacle = None
        if any(rank.is_relayed for rank in ranks):
            obstacle = "a rank's weights are not all pinned"
        elif any(rank.digests != digests for rank in ranks):
            obstacle = "the ranks hold different bytes"
        else:
            self.peers, model.block_order = peers, ranks[0].block_order
        if obstacle and obstacle != self._obstacle:
            logger.warning("ChunkFlow has every rank fetch whole blocks, as %s.", obstacle)
        self._obstacle = obstacle

    def choose(self, plan: Plan, *, may_move: bool) -> tuple[Plan, bool]:
        """The smallest of the plans, which fits everywhere, and whether any rank may move again."""
        if self.peers is None:
            return plan, may_move
        plans, moves = zip(*self.peers.gather_objects((plan, may_move)), strict=True)
        chosen = min(plans, key=lambda plan: plan.device_bytes)
        self.imposed = None if chosen == plan else chosen
        return chosen, any(moves)

    def confirm(self, model: StreamedModel, *, allocated: bool) -> bool:
        """Whether every rank could allocate. If so, all will fetch the residents that any lacks."""
        if self.peers is None:
            return allocated
        lacking = self.peers.gather_objects(model.residents.missing() if allocated else None)
        if any(keys is None for keys in lacking):
            return False
        model.residents.refetch({key for keys in lacking for key in keys or ()})
        return True
