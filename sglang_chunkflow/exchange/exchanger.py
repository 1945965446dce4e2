"""Ulysses' input exchange, with V sent early (V-First), thinned (V-Major), or both.

Tensors are [batch, token, head, width]. A rank gives its tokens with all heads, and gets all tokens
with its heads.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch

from sglang_chunkflow.device.protocol import Device, Event
from sglang_chunkflow.exchange.parcel import Parcel, dense
from sglang_chunkflow.exchange.transport import Transport
from sglang_chunkflow.exchange.v_major import TokenCache, pick, sent_counts

# Wraps work on the current stream during which weight copies must keep off the link.
Pause = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class Thinning:
    """V-Major's orders for one attention call. `key` names its layer and guidance branch."""

    key: Hashable
    step: int
    skip_share: float


@dataclass
class Traffic:
    """Counts of what one rank's exchanges sent and cached, for the stats."""

    # What left this rank, and what would have without V-Major.
    sent_bytes: int = 0
    full_bytes: int = 0
    early_sends: int = 0
    cache_bytes: int = 0


@dataclass
class _Run:
    """Neighbouring tokens of each rank, whose V is packed."""

    lengths: Sequence[int]
    # V, and after it the rows' numbers if only some are sent.
    parcels: list[Parcel] = field(default_factory=list)
    cache: TokenCache | None = None
    rows: torch.Tensor | None = None
    # Passes once an early V has arrived.
    arrival: Event | None = None


class Exchanger:
    """Runs one rank's all-to-alls around attention.

    `pause` is for the model's stream, and `side_pause` for the one that carries early Vs.
    """

    def __init__(
        self, device: Device, transport: Transport, pause: Pause, side_pause: Pause
    ) -> None:
        self.traffic = Traffic()
        self._device, self._transport = device, transport
        self._pause, self._side_pause = pause, side_pause
        self._side = device.new_stream()
        # They also keep buffers alive, which the allocator would reuse under the side stream.
        self._runs: list[_Run] = []
        self._caches: dict[Hashable, TokenCache] = {}

    def send_early(
        self, value: torch.Tensor, lengths: Sequence[int], thinning: Thinning | None = None
    ) -> None:
        """Start V's exchange beside the model. Further calls add the tokens that follow."""
        run = self._pack_value(value, lengths, thinning)
        self._side.wait(self._device.current_stream().record())
        try:
            with self._device.on_stream(self._side), self._side_pause():
                self._send(run.parcels)
        finally:
            run.arrival = self._side.record()
        self.traffic.early_sends += 1

    def exchange(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        lengths: Sequence[int],
        thinning: Thinning | None = None,
    ) -> list[torch.Tensor]:
        """Q, K and V after the exchange. Only read them, as they may be V-Major's caches."""
        if not self._runs:
            self._pack_value(value, lengths, thinning)
        runs = self._runs
        if list(map(sum, zip(*(run.lengths for run in runs), strict=True))) != list(lengths):
            raise RuntimeError("the V that was sent early is not this attention's")
        own = [run.lengths[self._transport.rank] for run in runs]
        pairs = list(map(self._pack_pair, runs, query.split(own, 1), key.split(own, 1)))
        with self._pause():
            self._wait_for_side()
            self._send([p for run in runs if run.arrival is None for p in run.parcels] + pairs)
        self._runs = []
        self.traffic.full_bytes += 3 * value.nbytes // len(lengths) * (len(lengths) - 1)
        results = list(map(self._unpack, runs, pairs))
        return [_by_rank(parts, runs) for parts in zip(*results, strict=True)]

    def reset(self) -> None:
        """Forget the caches, and any V that a failed block left on its way."""
        self._wait_for_side()
        held = sum(cache.nbytes for cache in self._caches.values())
        self.traffic.cache_bytes = max(self.traffic.cache_bytes, held)
        self._runs, self._caches = [], {}

    def _wait_for_side(self) -> None:
        for run in self._runs:
            if run.arrival is not None:
                self._device.current_stream().wait(run.arrival)

    def _send(self, parcels: Sequence[Parcel]) -> None:
        for parcel in parcels:
            parcel.send(self._transport)
            self.traffic.sent_bytes += parcel.leaving_bytes

    def _pack_value(
        self, value: torch.Tensor, lengths: Sequence[int], thinning: Thinning | None
    ) -> _Run:
        run, counts, me = _Run(lengths), list(lengths), self._transport.rank
        if thinning is not None:
            key, step = (thinning.key, len(self._runs)), thinning.step
            fewer, cache = sent_counts(lengths, thinning.skip_share), self._caches.pop(key, None)
            if cache and fewer != counts and cache.precedes(value, lengths, step):
                counts = fewer
                run.rows, value = cache.take_most_changed(value, counts[me], step)
                run.parcels = [Parcel.for_all((run.rows + sum(lengths[:me])).int(), counts)]
            else:
                del cache  # Before its successor is allocated.
                cache = TokenCache(value, lengths, step)
            run.cache = self._caches[key] = cache
        run.parcels.insert(0, Parcel.of_heads([value], counts))
        self._runs.append(run)
        return run

    def _pack_pair(self, run: _Run, *pair: torch.Tensor) -> Parcel:
        tensors = pair if run.rows is None else [pick(tensor, run.rows) for tensor in pair]
        return Parcel.of_heads(tensors, run.parcels[0].counts)

    def _unpack(self, run: _Run, pair: Parcel) -> list[torch.Tensor]:
        tensors = pair.heads() + run.parcels[0].heads()
        if run.cache is None:
            return list(map(dense, tensors))
        if run.rows is None:
            run.cache.received = list(map(dense, tensors))
        else:
            run.cache.update(run.parcels[1].received.T, tensors)
        return run.cache.received


def _by_rank(parts: Sequence[torch.Tensor], runs: Sequence[_Run]) -> torch.Tensor:
    """Each run arrives rank by rank, and attention wants each rank's runs together."""
    if len(parts) == 1:
        return parts[0]
    pieces = [part.split(list(run.lengths), 1) for part, run in zip(parts, runs, strict=True)]
    return torch.cat([piece for of_rank in zip(*pieces, strict=True) for piece in of_rank], dim=1)
