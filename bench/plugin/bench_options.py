"""What the benchmark and its plugin agree on. A request's prompt carries its options."""

from dataclasses import dataclass

ONE_GPU, COPY_ENGINE, KERNEL = "one GPU", "copy engine", "kernel"
# SGLang only logs a plugin's failures, so the benchmark looks for this line in a server's log.
READY = "The benchmark's hooks are in place."
# Set for a server whose `auto` must act as if a peer shared its link.
HAS_PEER = "CHUNKFLOW_BENCH_HAS_PEER"
# Set for a server whose stats need no reading of the link, which takes longer than many requests.
NO_PROBE = "CHUNKFLOW_BENCH_NO_PROBE"

_BATCH, _THUMBNAIL = "batch ", "thumbnail"


@dataclass(frozen=True)
class Options:
    transport: str = ONE_GPU
    batch: int = 1
    # Decode only a corner of the output.
    thumbnail: bool = False

    @property
    def prompt(self) -> str:
        return ", ".join([self.transport, f"{_BATCH}{self.batch}", *[_THUMBNAIL] * self.thumbnail])

    @classmethod
    def parse(cls, prompt: str) -> "Options":
        transport, *rest = prompt.split(", ")
        if transport not in (ONE_GPU, COPY_ENGINE, KERNEL):
            raise ValueError(
                f"a benchmark server's prompt must start with {ONE_GPU!r}, {COPY_ENGINE!r} or "
                f"{KERNEL!r}, unlike {prompt!r}"
            )
        batches = (int(part.removeprefix(_BATCH)) for part in rest if part.startswith(_BATCH))
        return cls(transport, next(batches, 1), _THUMBNAIL in rest)
