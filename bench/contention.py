"""Copies against collectives, emulated: one GPU runs the real server as one Ulysses rank of two.

    python bench/contention.py contention.json [SERVER FLAGS]

An existing report is printed again. `docs/benchmarks.md` gives the method.
"""

import argparse
import os
import tempfile
from pathlib import Path

from sglang_chunkflow.lab import subject, table
from sglang_chunkflow.lab.client import Request, Shape
from sglang_chunkflow.lab.comparison import Trial, compare
from sglang_chunkflow.lab.figures import CaseResult, case_results
from sglang_chunkflow.lab.models.write import write_model
from sglang_chunkflow.lab.report import Report, load_report

TRANSPORTS = ("copy engine", "kernel")
# One rank's share of the work. Wan 14B makes a token of 16x16 pixels and 4 frames.
SHAPES = (Shape(832, 240, 17), Shape(832, 240, 33), Shape(832, 240, 49))
GATE_ALONE = (
    "resident=0",
    "yield=on",
    "chunk-size=8MiB",
    "pack=off",
    "lockstep=off",
    "text-cache=off",
)
HEADER = (
    "Tokens a rank",
    "Transport",
    "No offload ms",
    "Stock ms",
    "ChunkFlow ms",
    "Gain",
    "Over bound",
    "Collectives alone ms",
    "With stock",
    "With ChunkFlow",
    "Output",
)


def measure(path: Path, blocks: int, server_flags: list[str]) -> Report:
    plugins = [str(Path(__file__).resolve().parent / "plugin"), os.environ.get("PYTHONPATH")]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        write_model("wan-14b", folder, blocks=blocks, small_encoders=True)
        trial = Trial(
            subject=subject.at_path(str(folder)),
            server_flags=["--performance-mode=manual", *server_flags],
            chunkflow_flags=[f"--chunkflow-{option}" for option in GATE_ALONE],
            requests=[Request(s, steps=4, prompt=way) for s in SHAPES for way in TRANSPORTS],
            repeats=2,
            environment={"PYTHONPATH": os.pathsep.join(filter(None, plugins))},
            method="emulated",
        )
        return compare(trial, path)


def row(result: CaseResult) -> list[str]:
    resident, stock, ours = result.resident, result.stock, result.ours
    shape = result.request.shape
    tokens = shape.width * shape.height // 256 * (((shape.frames or 1) + 3) // 4)
    alone, bound = resident and resident.collective_ms.median, ours and result.bound_ms(ours)
    cells = (
        f"{tokens:,}",
        result.request.prompt,
        *(arm and table.spread(arm.step_ms, 0) for arm in (resident, stock, ours)),
        stock and ours and f"{stock.step_ms.median / ours.step_ms.median:.2f}x",
        ours and bound and f"{ours.step_ms.median / bound - 1:+.1%}",
        alone and f"{alone:.1f}",
        *(
            arm and alone and f"{arm.collective_ms.median / alone - 1:+.0%}"
            for arm in (stock, ours)
        ),
        ours and table.MATCHES[result.matches(ours)],
    )
    return [cell or "-" for cell in cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("report", type=Path)
    parser.add_argument("--blocks", type=int, default=8, help="of Wan 14B's width (default: 8)")
    args, server_flags = parser.parse_known_args()
    if args.report.exists():
        report = load_report(args.report)
    else:
        report = measure(args.report, args.blocks, server_flags)
    results = case_results(report)
    print(table.heading(report), table.grid([HEADER, *map(row, results)]), sep="\n\n")
    for line in dict.fromkeys(table.describe_failure(*f) for r in results for f in r.failed):
        print(line)


if __name__ == "__main__":
    main()
