"""What the benchmark and its plugin agree on. A request's prompt carries its options."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

ONE_GPU, COPY_ENGINE, KERNEL = "one GPU", "copy engine", "kernel"
# SGLang only logs a plugin's failures, so the benchmark looks for this line in a server's log.
READY = "The benchmark's hooks are in place."
# Set for a server whose `auto` must act as if a peer shared its link.
HAS_PEER = "CHUNKFLOW_BENCH_HAS_PEER"
# Set for a server whose stats need no reading of the link, which takes longer than many requests.
NO_PROBE = "CHUNKFLOW_BENCH_NO_PROBE"
# Set for a stock server that must run guidance's branches in turn, where it would batch them.
UNBATCHED = "CHUNKFLOW_BENCH_UNBATCHED"

_BATCH, _THUMBNAIL, _RESIDENT, _TRACE = "batch ", "thumbnail", "resident ", "trace every "
_EXCHANGE = "exchange "


@dataclass(frozen=True)
class Options:
    """How the plugin is to run one request."""

    transport: str = ONE_GPU
    batch: int = 1
    # Decode only a corner of the output.
    thumbnail: bool = False
    # For this request alone: `--chunkflow-resident`, and one step in how many has its parts timed.
    resident: float | None = None
    trace_every: int | None = None
    # Likewise `--chunkflow-exchange`, towards the emulated peer. Join several with `+`.
    exchange: str | None = None

    @property
    def prompt(self) -> str:
        numbers = {_BATCH: self.batch, _RESIDENT: self.resident, _TRACE: self.trace_every}
        values = {**numbers, _EXCHANGE: self.exchange}
        given = (f"{name}{value}" for name, value in values.items() if value is not None)
        return ", ".join([self.transport, *given, *[_THUMBNAIL] * self.thumbnail])

    @classmethod
    @cache  # Every attention call asks, and small requests wait for the host.
    def parse(cls, prompt: str) -> "Options":
        transport, *rest = prompt.split(", ")
        if transport not in (ONE_GPU, COPY_ENGINE, KERNEL):
            raise ValueError(
                f"a benchmark server's prompt must start with {ONE_GPU!r}, {COPY_ENGINE!r} or "
                f"{KERNEL!r}, unlike {prompt!r}"
            )

        def value(name: str, kind: Callable[[str], Any]) -> Any:
            return next((kind(p.removeprefix(name)) for p in rest if p.startswith(name)), None)

        batch, thumbnail = value(_BATCH, int) or 1, _THUMBNAIL in rest
        own = value(_RESIDENT, float), value(_TRACE, int), value(_EXCHANGE, str)
        return cls(transport, batch, thumbnail, *own)
