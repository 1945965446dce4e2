"""The part of a page that a script writes."""

from pathlib import Path

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.tools.ab.report import write_whole

END = "<!-- to here -->"


def start_line(script: str) -> str:
    return f"<!-- {script} writes from here -->"


def rewrite(page: Path, script: str, text: str) -> None:
    before, start, rest = page.read_text(encoding="utf-8").partition(start_line(script))
    _, end, after = rest.partition(END)
    if not (start and end):
        raise ChunkFlowError(
            f"{page} lacks the lines {start_line(script)} and {END}. Put them back."
        )
    write_whole(page, f"{before}{start}\n\n{text}\n\n{end}{after}".encode())
