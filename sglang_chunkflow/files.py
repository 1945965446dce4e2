"""Paths as people type them, and the files that they name."""

import json
import os
from pathlib import Path
from typing import Any

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.units import MIB, format_size

# Linux allows 255 and 4095. The rest is for the endings and names that we add.
MAX_NAME_BYTES, MAX_PATH_BYTES = 240, 3800
MAX_CONFIG_BYTES = MIB


def parse_path(text: str) -> Path:
    if not text.strip() or "\0" in text:
        raise ChunkFlowError("expected a path")
    try:
        # `Path` drops a leading ./, so it would also expand ./~name.
        path = Path(text).expanduser() if text.startswith("~") else Path(text)
    except RuntimeError:
        raise ChunkFlowError(
            "there is no such home folder; write the path in full, or start it with ./"
        ) from None
    encoded = os.fsencode(path)
    if len(encoded) > MAX_PATH_BYTES or max(map(len, encoded.split(b"/"))) > MAX_NAME_BYTES:
        raise ChunkFlowError(
            f"a name may have up to {MAX_NAME_BYTES} bytes, and a path {MAX_PATH_BYTES}"
        )
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass  # Whether it must exist is the caller's to say.
    except OSError as error:
        raise ChunkFlowError(f"{error.strerror}; name another place") from None
    return path


def read_limited(path: Path, max_bytes: int) -> bytes:
    """Raises `OSError`, or a `ValueError` that says what is wrong with the file."""
    with path.open("rb") as file:  # A device or a pipe has no size to check first.
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise ValueError(f"such a file is at most {format_size(max_bytes)}, and this one is larger")
    return content


def read_json(path: Path, max_bytes: int) -> dict[str, Any]:
    """Raises as `read_limited` does."""
    content = read_limited(path, max_bytes)
    try:
        saved = json.loads(content)  # From bytes, it reads a BOM and UTF-16.
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if not isinstance(saved, dict):
        raise ValueError("it is not a JSON object")
    return saved


def write_whole(path: Path, content: bytes) -> None:
    """An interrupt leaves either the old file or the new one."""
    draft = path.with_name(path.name + ".part")
    draft.write_bytes(content)
    draft.replace(path)
