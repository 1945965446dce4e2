"""This worker's exchange: which layer is attending, and in which step and guidance branch."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import cache
from typing import Any

import torch
from sglang.multimodal_gen.runtime.managers.forward_context import get_forward_context

from sglang_chunkflow.exchange.exchanger import Exchanger, Thinning, Traffic
from sglang_chunkflow.exchange.projection import Linear, Splitter
from sglang_chunkflow.exchange.transport import Transport
from sglang_chunkflow.exchange_settings import V_FIRST, ExchangeSettings
from sglang_chunkflow.integration.worker import Worker, current_worker
from sglang_chunkflow.stats import ExchangeStats

logger = logging.getLogger(__name__)


class ExchangeState:
    """A worker's Ulysses exchange. `layers` gives the DiT of each attention layer that it spans."""

    def __init__(
        self,
        worker: Worker,
        settings: ExchangeSettings,
        transport: Transport,
        layers: Mapping[Any, torch.nn.Module],
        linear: Linear,
    ) -> None:
        self.settings, self.transport, self.splitter = settings, transport, Splitter(linear)
        self.sends_early = V_FIRST in settings.strategies
        self.replaces_inputs = self.sends_early or settings.is_lossy
        streamer = worker.streamer
        # The step's breakdown counts only the time that the model waits for an early V.
        side_pause = (lambda: streamer.pause(timed=False)) if streamer else nullcontext
        self.exchanger = Exchanger(worker.device, transport, worker.collective, side_pause)
        # The layer that is attending, if its input exchange is ours.
        self.layer: Any = None
        # The most tokens that V-Major keeps in this request, by whether the branch is negative.
        self.branch_tokens: dict[bool, int] = {}
        self._layers = layers
        self._dit: torch.nn.Module | None = None

    def begin_request(self) -> None:
        self.exchanger.reset()
        self.exchanger.traffic, self.transport.two_phase_exchanges = Traffic(), 0
        self.branch_tokens.clear()

    @contextmanager
    def request(self) -> Iterator[None]:
        self.begin_request()
        try:
            yield
        finally:
            self.exchanger.reset()

    @contextmanager
    def attending(self, layer: Any) -> Iterator[None]:
        self.layer = layer if self.replaces_inputs and layer in self._layers else None
        try:
            yield
        finally:
            self.layer = None

    def even(self, tensor: torch.Tensor) -> list[int]:
        """Each rank's tokens, where all hold as many as this one."""
        return [tensor.shape[1]] * self.transport.size

    def send_early(
        self, layer: Any, value: torch.Tensor, lengths: Sequence[int] | None = None
    ) -> None:
        """`value` is [batch, token, all heads' channels]."""
        heads = value.unflatten(-1, (-1, layer.head_size))
        self.exchanger.send_early(heads, lengths or self.even(value), self._thinning(layer))

    def exchange(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, lengths: Sequence[int]
    ) -> list[torch.Tensor]:
        return self.exchanger.exchange(query, key, value, lengths, self._thinning(self.layer))

    def report(self) -> ExchangeStats:
        groups = self.transport.groups
        return ExchangeStats(
            strategies=list(self.settings.strategies),
            groups=list(map(list, groups)) if groups else None,
            two_phase_exchanges=self.transport.two_phase_exchanges,
            gemm_splits=self.splitter.trials,
            **asdict(self.exchanger.traffic),
        )

    def _thinning(self, layer: Any) -> Thinning | None:
        if not self.settings.is_lossy:
            return None
        if self._layers[layer] is not self._dit:  # Wan2.2's second expert takes over for good.
            self._dit = self._layers[layer]
            self.exchanger.reset()
        context = get_forward_context()
        batch, step = context.forward_batch, context.current_timestep
        steps = batch.num_inference_steps if batch.timesteps is None else len(batch.timesteps)
        return Thinning((layer, batch.is_cfg_negative), step, self.settings.skip_share(step, steps))


@cache
def say_unsplit(projection: str) -> None:
    logger.warning(
        "ChunkFlow cannot take V out of %s, so there its exchange overlaps only norm and RoPE.",
        projection,
    )


def exchange_state() -> ExchangeState | None:
    """`None` without --chunkflow-exchange."""
    worker = current_worker()
    return worker.exchange if worker else None


def v_first_state() -> ExchangeState | None:
    """`None` without `v-first`."""
    state = exchange_state()
    return state if state and state.sends_early else None
