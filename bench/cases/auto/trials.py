"""The measurements of `auto`, on three FLUX servers that are timed in turn."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from bench_options import NO_PROBE, ONE_GPU, Options
from cases.auto.results import Choice, Saved, Timed, Tracing
from harness.arms import NO_OFFLOAD_ARM, Setup, Spec, turns
from harness.models import Sizes
from harness.plugin import PluginServer, primers
from harness.points import Point
from harness.pool import Pool
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.stats import RankStats
from sglang_chunkflow.tools.ab import sampling


@dataclass(frozen=True)
class Effort:
    """How many requests and steps to time, and which residencies to set by hand."""

    steps: int = 4
    rounds: int = 2
    spare_requests: int = 8
    traced_steps: int = 40
    shares: tuple[float, ...] = (0, 0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 1)
    capped_shares: tuple[float, ...] = (0, 0.2, 0.3, 0.4, 0.45, 0.5, 0.55, 0.6, 0.63)


# Enough to check the benchmark itself, since even a tiny model's step takes seconds on a CPU.
LEAST = Effort(
    steps=2, rounds=1, spare_requests=2, traced_steps=4, shares=(0, 1), capped_shares=(0, 0.2)
)


class Trials:
    """Times `auto`, with and without a cap, against no offload and residencies set by hand."""

    def __init__(
        self, pool: Pool[PluginServer], point: Point, sizes: Sizes, saved: Saved, effort: Effort
    ) -> None:
        self._pool, self._point, self._saved, self._effort = pool, point, saved, effort
        self._cap = sizes.fixed_bytes + sizes.block_bytes // 2
        self._bare = Spec("chunkflow", "bare", ("--chunkflow=on",), (NO_PROBE,))
        capped = (f"--chunkflow-memory={self._cap}", "--chunkflow")
        self._capped = Spec("chunkflow", "capped", capped, (NO_PROBE,))
        self._latents: dict[tuple[int, int], str | None] = {}

    def run(self, setup: Setup) -> Iterator[None]:
        """Yields whenever there is more to save."""
        for spec in (NO_OFFLOAD_ARM, self._bare, self._capped):
            self._pool.launch(spec, setup.start)
        first = primers([self._point, replace(self._point, batch=2)])
        self._pool.wait_ready(lambda _, server: [server.sample(point) for point in first])
        for _ in range(self._effort.spare_requests):
            stats = self._ask(NO_OFFLOAD_ARM, 1)
            self._saved.resident_ms.append(stats.measured.denoise_ms)
            self._saved.bare_ms.append(self._ask(self._bare, 1).measured.denoise_ms)
        self._saved.setting = f"{stats.device}; {self._saved.setting}"
        yield
        for spec, batch in ((self._bare, 1), (self._capped, 1), (self._bare, 2), (self._capped, 2)):
            self._saved.choices.append(self._choose(spec, batch))
            yield
        for share in (0, 0.8):
            self._saved.tracing.append(self._trace(share))
            yield

    def _ask(self, spec: Spec, batch: int, steps: int = 0, **options: float) -> RankStats:
        steps = steps or self._effort.steps
        prompt = Options(ONE_GPU, batch, True, **options).prompt
        request = replace(self._point.request, steps=steps, prompt=prompt)
        (stats,) = self._pool.ask(spec, lambda server: sampling.take_sample(server, request)).ranks
        if not options:  # Options change the prompt, and with it the output.
            latents = stats.measured.latents_sha256
            self._saved.identical &= latents == self._latents.setdefault((batch, steps), latents)
        return stats

    def _choose(self, spec: Spec, batch: int) -> Choice:
        self._ask(NO_OFFLOAD_ARM, batch)
        asks = (self._ask(spec, batch) for _ in range(sampling.MAX_TUNING_REQUESTS + 1))
        settled = not all(stats.tuning for stats in asks)
        is_capped = spec is self._capped
        shares = self._effort.capped_shares if is_capped else self._effort.shares
        timed = [Timed(share) for share in (None, *shares)]
        for each in turns(timed, self._effort.rounds):
            options = {} if each.share is None else {"resident": each.share}
            stats = self._ask(spec, batch, **options)
            each.weight_bytes = stats.weight_bytes
            each.step_ms += stats.measured.step_ms[1:]
        if len({each.weight_bytes for each in timed[1:]}) == 1:  # `auto` would only meet itself.
            raise ChunkFlowError("The server ignored the residencies that hand_set.py gave it.")
        return Choice(batch, self._cap if is_capped else None, settled, timed)

    def _trace(self, share: float) -> Tracing:
        stats = self._ask(self._bare, 1, self._effort.traced_steps, resident=share, trace_every=2)
        step_ms = stats.measured.step_ms
        return Tracing(1, share, step_ms[3::2], step_ms[2::2])
