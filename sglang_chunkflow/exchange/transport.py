"""An all-to-all, flat or in two phases.

Phase 1 stays within each group: a piece goes to the member that has its receiver's position.
Phase 2 crosses between groups, so a slow link carries one large message in place of several.
Both use the ranks' own process group, with empty splits for the others: an NCCL communicator for
each phase would cost device memory, and its collectives could deadlock with the model's.
"""

from collections.abc import Callable, Sequence
from itertools import product

import torch
import torch.distributed

from sglang_chunkflow.exchange_settings import Groups

# `sizes[sender][receiver]` elements.
Sizes = Sequence[Sequence[int]]
# A piece's sender and receiver.
_Pair = tuple[int, int]


class Transport:
    """An all-to-all among ranks, flat or in two phases.

    `rank` and `groups` count within `process_group`. Without `groups` it is flat.
    """

    def __init__(
        self,
        process_group: torch.distributed.ProcessGroup | None,
        rank: int,
        size: int,
        groups: Groups | None = None,
    ) -> None:
        self.rank, self.size, self.groups = rank, size, groups
        self.two_phase_exchanges = 0
        self._process_group = process_group
        self._relays = {
            (sender, receiver): near[position % len(near)]
            for near, far in product(groups or (), repeat=2)
            for sender, (position, receiver) in product(near, enumerate(far))
        }
        self._relayed = sorted(pair for pair, relay in self._relays.items() if relay == rank)

    def all_to_all(self, received: torch.Tensor, sent: torch.Tensor, sizes: Sizes) -> None:
        """Both tensors are flat, and hold their pieces in the order of the ranks."""
        me, ranks = self.rank, range(self.size)
        if self.groups is None:
            return self._swap(received, sent, [row[me] for row in sizes], list(sizes[me]))
        self.two_phase_exchanges += 1
        outgoing, incoming = [(me, to) for to in ranks], [(origin, me) for origin in ranks]
        pieces = dict(zip(outgoing, sent.split(list(sizes[me])), strict=True))
        relay_of = self._relays.__getitem__
        pieces = self._hop(pieces, relay_of, self._relayed, lambda pair: pair[0], sizes)
        pieces = self._hop(pieces, lambda pair: pair[1], incoming, relay_of, sizes)
        torch.cat([pieces[pair] for pair in incoming], out=received)

    def ulysses_all_to_all(
        self, x: torch.Tensor, output_split_sizes: list[int], input_split_sizes: list[int]
    ) -> torch.Tensor:
        """For sizes that depend on the sender alone or on the receiver alone, as Ulysses' do.

        A relay must know other ranks' sizes too, and only then do its own tell them.
        """
        if len(set(input_split_sizes)) == 1:
            sizes = [[size] * self.size for size in output_split_sizes]
        elif len(set(output_split_sizes)) == 1:
            sizes = [input_split_sizes] * self.size
        else:
            raise ValueError("these splits depend on both the sender and the receiver")
        received = x.new_empty(sum(output_split_sizes))
        self.all_to_all(received, x.reshape(-1), sizes)
        return received

    def _hop(
        self,
        pieces: dict[_Pair, torch.Tensor],
        goes_to: Callable[[_Pair], int],
        expected: Sequence[_Pair],
        comes_from: Callable[[_Pair], int],
        sizes: Sizes,
    ) -> dict[_Pair, torch.Tensor]:
        def arrange(
            pairs: Sequence[_Pair], peer_of: Callable[[_Pair], int]
        ) -> tuple[list[_Pair], list[int]]:
            splits = [0] * self.size
            for sender, receiver in pairs:
                splits[peer_of((sender, receiver))] += sizes[sender][receiver]
            return sorted(pairs, key=lambda pair: (peer_of(pair), pair)), splits

        leaving, sent_splits = arrange(list(pieces), goes_to)
        arriving, received_splits = arrange(expected, comes_from)
        sent = torch.cat([pieces[pair] for pair in leaving])
        received = sent.new_empty(sum(received_splits))
        self._swap(received, sent, received_splits, sent_splits)
        lengths = [sizes[sender][receiver] for sender, receiver in arriving]
        return dict(zip(arriving, received.split(lengths), strict=True))

    def _swap(
        self, received: torch.Tensor, sent: torch.Tensor, from_each: list[int], to_each: list[int]
    ) -> None:
        torch.distributed.all_to_all_single(
            received, sent, from_each, to_each, group=self._process_group
        )
