"""The measurements of `bench/auto.py`, on three FLUX servers that are timed in turn."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from bench_options import ONE_GPU, Options
from residency.results import Choice, Saved, Timed, Tracing
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.stats import RankStats
from sglang_chunkflow.tools.ab import sampling
from sglang_chunkflow.tools.ab.comparison import RESIDENT_FLAGS
from sweep.arms import NO_OFFLOAD, Sizes, Spec
from sweep.pool import Pool
from sweep.suite import Point


@dataclass(frozen=True)
class Effort:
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
    def __init__(
        self, pool: Pool, point: Point, sizes: Sizes, saved: Saved, effort: Effort
    ) -> None:
        self._pool, self._point, self._saved, self._effort = pool, point, saved, effort
        self._cap = sizes.fixed_bytes + sizes.block_bytes // 2
        self._resident = Spec("resident", NO_OFFLOAD, RESIDENT_FLAGS)
        self._bare = Spec("chunkflow", "bare", ("--chunkflow=on",))
        self._capped = Spec(
            "chunkflow", "capped", (f"--chunkflow-memory={self._cap}", "--chunkflow")
        )
        self._latents: dict[tuple[int, int], str | None] = {}

    def run(self) -> Iterator[None]:
        """Yields whenever there is more to save."""
        self._pool.start([self._resident, self._bare, self._capped])
        for _ in range(self._effort.spare_requests):
            stats = self._ask(self._resident, 1)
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
        sample = self._pool.ask(spec, lambda runner: sampling.take_sample(runner.server, request))
        if sample is None:
            raise ChunkFlowError(
                f"The arm {spec.name!r} failed: {self._pool.failures[spec].message}"
            )
        (stats,) = sample.ranks
        if not options:  # Options change the prompt, and with it the output.
            latents = stats.measured.latents_sha256
            self._saved.identical &= latents == self._latents.setdefault((batch, steps), latents)
        return stats

    def _choose(self, spec: Spec, batch: int) -> Choice:
        self._ask(self._resident, batch)
        asks = (self._ask(spec, batch) for _ in range(sampling.MAX_TUNING_REQUESTS + 1))
        settled = not all(stats.tuning for stats in asks)
        is_capped = spec is self._capped
        shares = self._effort.capped_shares if is_capped else self._effort.shares
        timed = [Timed(share) for share in (None, *shares)]
        for number in range(self._effort.rounds):
            for each in reversed(timed) if number % 2 else timed:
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
