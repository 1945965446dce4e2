"""Reads the files of /proc and /sys, any of which a sandbox may hide."""

import re
from pathlib import Path

ROOT = Path("/")


def read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def read_number(path: Path, label: str = "") -> int | None:
    """The number that follows `label` at the start of a line."""
    match = re.search(rf"^{label}\s*(\d+)", read_text(path), re.MULTILINE)
    return int(match[1]) if match else None
