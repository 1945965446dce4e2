"""Tables, and the marked part of a page that a benchmark writes."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from harness import BENCH, DOCS, RESULTS
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.files import write_whole
from sglang_chunkflow.tools.text import grid

END = "<!-- to here -->"
# Where each benchmark's tables are published.
PAGES = {
    "headline": DOCS / "benchmarks.md",
    "auto": RESULTS / "auto.md",
    "exchange": RESULTS / "exchange.md",
    "predictions": RESULTS / "predictions.md",
    "requests": RESULTS / "requests.md",
    "simulated-scaling": RESULTS / "simulated-scaling.md",
}

# Cells by column.
Row = dict[str, str]


def table(rows: Iterable[Row]) -> str:
    """Empty without rows."""
    rows = list(rows)
    return grid([list(rows[0]), *(list(row.values()) for row in rows)]) if rows else ""


def page_help(name: str) -> str:
    return f"default: {PAGES[name].relative_to(BENCH.parent)}"


def add_render_options(parser: argparse.ArgumentParser, name: str) -> None:
    add = parser.add_argument
    add("--render", action="store_true", help="also rewrite the table in the page")
    add("--page", type=Path, default=PAGES[name], metavar="FILE", help=page_help(name))


def start_line(name: str) -> str:
    return f"<!-- bench/run.py {name} writes from here -->"


def rewrite(page: Path, name: str, text: str) -> None:
    before, start, rest = page.read_text(encoding="utf-8").partition(start_line(name))
    _, end, after = rest.partition(END)
    if not (start and end):
        raise ChunkFlowError(f"{page} lacks the lines {start_line(name)} and {END}. Put them back.")
    write_whole(page, f"{before}{start}\n\n{text}\n\n{end}{after}".encode())
