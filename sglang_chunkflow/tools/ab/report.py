"""The results of a comparison, as saved. `docs/ab.md` describes the format."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.stats import RankStats
from sglang_chunkflow.tools.client import Request
from sglang_chunkflow.units import MIB, format_size

FORMAT, VERSION = "chunkflow-ab", 1
MAX_REPORT_BYTES = 256 * MIB

Kind = Literal["resident", "stock", "chunkflow"]


@dataclass
class Sample:
    """One timed request."""

    request_s: float
    output_sha256: str
    host_bytes: int
    ranks: list[RankStats]


@dataclass
class Failure:
    """Why a server did not start, or a request got no answer."""

    message: str
    out_of_memory: bool


@dataclass
class Case:
    """One arm's timed repeats of one request."""

    request: Request
    samples: list[Sample] = field(default_factory=list)
    failure: Failure | None = None
    # `auto` still had trials to run when the timed requests began.
    unsettled: bool = False


@dataclass
class Arm:
    """One way to serve the model, and what was measured on it."""

    kind: Kind
    name: str
    flags: list[str]
    environment: dict[str, str]
    startup_s: float | None = None
    # Set when the whole arm is void, as when its server did not start.
    failure: Failure | None = None
    cases: list[Case] = field(default_factory=list)

    @property
    def ranks(self) -> list[RankStats]:
        return [rank for case in self.cases for sample in case.samples for rank in sample.ranks]


@dataclass(kw_only=True)
class Report:
    """A whole comparison: what it ran on, and every arm's raw samples."""

    format: str = FORMAT
    version: int = VERSION
    created: str
    model: str
    random_weights: bool
    # "measured", or "emulated" where one GPU stands in for two.
    method: str
    packages: dict[str, str]
    arms: list[Arm] = field(default_factory=list)


def save_report(report: Report, path: Path) -> None:
    write_whole(path, msgspec.json.format(msgspec.json.encode(report), indent=1) + b"\n")


def write_whole(path: Path, content: bytes) -> None:
    """An interrupt leaves either the old file or the new one."""
    draft = path.with_name(path.name + ".part")
    draft.write_bytes(content)
    draft.replace(path)


def load_report(path: Path) -> Report:
    try:
        if path.stat().st_size > MAX_REPORT_BYTES:
            raise ValueError(f"it is larger than {format_size(MAX_REPORT_BYTES)}")
        saved = json.loads(path.read_bytes())  # Unlike msgspec, it reads a BOM and UTF-16.
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            raise ValueError("`chunkflow ab` did not write it")
        if saved.get("version") != VERSION:
            raise ValueError(f"its version is {saved.get('version')!r}; upgrade sglang-chunkflow")
        return msgspec.convert(saved, Report)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise ChunkFlowError(f"Cannot read the report {path}: {error}.") from None
