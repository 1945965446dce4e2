"""Saved results: one JSON file a model, holding the raw samples of each case."""

import statistics
from dataclasses import dataclass, field
from pathlib import Path

from cases.requests.suite import GROUPS, Machine
from harness import RESULTS, results
from sglang_chunkflow.tools.ab.report import Failure, Sample
from sglang_chunkflow.tools.client import Request

FORMAT, VERSION = "chunkflow-requests", 1
FOLDER = RESULTS / "requests"


@dataclass
class Case:
    """One request on one machine."""

    machine: Machine
    request: Request
    # Of stock's blocks.
    resident_share: float | None = None
    samples: list[Sample] = field(default_factory=list)
    # The whole server's, while it loaded or ran this size, and while it loaded.
    peak_host_bytes: int = 0
    loading_host_bytes: int | None = None
    unsettled: bool = False
    failure: Failure | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(sample.request_s for sample in self.samples)

    @property
    def outputs(self) -> list[str]:
        return [sample.output_sha256 for sample in self.samples]

    @property
    def gpu_bytes(self) -> int:
        return max(sample.ranks[0].measured.request_peak_bytes for sample in self.samples)


@dataclass
class Saved:
    """One model's cases, and what they ran on."""

    format: str
    version: int
    model: str
    packages: dict[str, str]
    cases: list[Case] = field(default_factory=list)
    disk_bytes_per_s: float | None = None


def save(saved: Saved, folder: Path) -> None:
    results.save(saved, folder / f"{saved.model}.json")


def load(folder: Path) -> list[Saved]:
    paths = (folder / f"{model}.json" for model in GROUPS)
    return [results.load(path, Saved, FORMAT, VERSION) for path in paths if path.exists()]
