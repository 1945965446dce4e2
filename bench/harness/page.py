"""Tables, and the marked part of a page that a benchmark writes."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from harness import DOCS
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.tools.ab.report import write_whole
from sglang_chunkflow.tools.text import grid

END = "<!-- to here -->"

# Cells by column.
Row = dict[str, str]


def table(rows: Iterable[Row]) -> str:
    """Empty without rows."""
    rows = list(rows)
    return grid([list(rows[0]), *(list(row.values()) for row in rows)]) if rows else ""


def add_render_options(parser: argparse.ArgumentParser, page: str) -> None:
    add = parser.add_argument
    add("--render", action="store_true", help="also rewrite the table in the page")
    add("--page", type=Path, default=DOCS / page, metavar="FILE", help=f"default: docs/{page}")


def start_line(name: str) -> str:
    return f"<!-- bench/{name}.py writes from here -->"


def rewrite(page: Path, name: str, text: str) -> None:
    before, start, rest = page.read_text(encoding="utf-8").partition(start_line(name))
    _, end, after = rest.partition(END)
    if not (start and end):
        raise ChunkFlowError(f"{page} lacks the lines {start_line(name)} and {END}. Put them back.")
    write_whole(page, f"{before}{start}\n\n{text}\n\n{end}{after}".encode())
