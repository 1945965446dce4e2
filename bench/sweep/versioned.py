"""Results files that name their format and version."""

from pathlib import Path
from typing import Protocol, TypeVar

import msgspec

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.tools.ab.report import write_whole


class Versioned(Protocol):
    format: str
    version: int


T = TypeVar("T", bound=Versioned)


def save(saved: Versioned, path: Path) -> None:
    write_whole(path, msgspec.json.encode(saved) + b"\n")


def load(path: Path, kind: type[T], name: str, version: int) -> T:
    try:
        saved = msgspec.json.decode(path.read_bytes(), type=kind)
    except msgspec.DecodeError as error:
        raise ChunkFlowError(f"Cannot read {path}: {error}. Name another file.") from None
    if (saved.format, saved.version) != (name, version):
        raise ChunkFlowError(f"{path} is not {name}, version {version}. Name another file.")
    return saved
