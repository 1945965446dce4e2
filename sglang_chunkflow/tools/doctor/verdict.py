"""From facts to findings, and both as text or JSON."""

import textwrap
from collections.abc import Sequence

import msgspec

from sglang_chunkflow.tools.doctor import judge_links, judge_memory, judge_software
from sglang_chunkflow.tools.doctor.facts import Facts, Finding, Gpu
from sglang_chunkflow.tools.text import grid, printable
from sglang_chunkflow.units import GIB

FORMAT, VERSION = "chunkflow-doctor", 1

_CHECKS = (
    judge_software.versions,
    judge_software.hooks,
    judge_software.devices,
    judge_links.links,
    judge_links.uplinks,
    judge_links.topology,
    judge_memory.host_memory,
    judge_memory.pinning,
    judge_memory.shared_memory,
    judge_memory.numa,
)
# The worst come last, where the terminal leaves them in view.
_TITLES = {
    "ok": "Fine",
    "unchecked": "Could not be checked",
    "limit": "What will limit this host",
    "problem": "What stops ChunkFlow",
}
_HEADER = ("GPU", "Name", "GiB", "PCIe", "Node", "Pinned GB/s", "Pageable GB/s", "All at once GB/s")
_WIDTH = 100


def judge(facts: Facts) -> list[Finding]:
    return [finding for check in _CHECKS for finding in check(facts)]


def can_serve(findings: Sequence[Finding]) -> bool:
    return all(finding.level != "problem" for finding in findings)


def as_json(facts: Facts, findings: Sequence[Finding]) -> str:
    head = {"format": FORMAT, "version": VERSION, "can_serve": can_serve(findings)}
    encoded = msgspec.json.encode({**head, "findings": findings, "facts": facts})
    return msgspec.json.format(encoded, indent=1).decode()


def _row(gpu: Gpu) -> list[str]:
    speeds = (gpu.pinned_bytes_per_s, gpu.pageable_bytes_per_s, gpu.together_bytes_per_s)
    return [
        str(gpu.index),
        gpu.name,
        f"{gpu.memory_bytes / GIB:.0f}",
        f"{gpu.pcie.generation}.0 x{gpu.pcie.width}" if gpu.pcie else "-",
        "-" if gpu.numa_node is None else str(gpu.numa_node),
        *(f"{speed / 1e9:.1f}" if speed else "-" for speed in speeds),
    ]


def _entry(finding: Finding) -> str:
    label = f"  {finding.check:<10}"
    blank = " " * len(label)
    wrap = textwrap.TextWrapper(
        _WIDTH, label, blank, break_long_words=False, break_on_hyphens=False
    )
    message = wrap.fill(printable(finding.message))
    # Advice stays on one line, so that its commands can be pasted.
    return f"{message}\n{blank}-> {printable(finding.advice)}" if finding.advice else message


def as_text(facts: Facts, findings: Sequence[Finding]) -> str:
    parts = [grid([_HEADER, *map(_row, facts.gpus)])] if facts.gpus else []
    for level, title in _TITLES.items():
        if entries := [_entry(finding) for finding in findings if finding.level == level]:
            parts.append("\n".join([title, *entries]))
    levels = {finding.level for finding in findings}
    if not can_serve(findings):
        parts.append("ChunkFlow cannot serve here until that is fixed.")
    elif "limit" in levels:
        parts.append("ChunkFlow can serve here, within those limits.")
    else:
        scope = " among what could be checked" if "unchecked" in levels else ""
        parts.append(
            f"ChunkFlow can serve here. Nothing{scope} holds it back but the link's speed."
        )
    return "\n\n".join(parts)
