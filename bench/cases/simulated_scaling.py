"""Prints what `chunkflow plan` simulates for 2 to 64 GPUs. It needs no GPU."""

import argparse
import io
import json
from contextlib import redirect_stdout

from harness.page import add_render_options, rewrite, table
from sglang_chunkflow.cli.main import main as chunkflow
from sglang_chunkflow.units import GIB

PLAN = "plan wan-14b --size 832x480x33 --chunkflow-resident 0 --chunkflow-pack on"
CARDS, GPUS = ("l40s", "h100-sxm"), (2, 4, 8, 16, 32, 64)


def _row(card: str, gpus: int) -> dict[str, str]:
    with redirect_stdout(io.StringIO()) as printed:
        chunkflow([*PLAN.split(), f"--hardware={card}", f"--num-gpus={gpus}", "--json"])
    answer = json.loads(printed.getvalue())
    chosen = answer["chosen"]
    others = (point for point in answer["variants"] if point["sharded"] != chosen["sharded"])
    steps = {point["sharded"]: f"{point['step_ms']:,.0f}" for point in (chosen, *others)}
    steps[chosen["sharded"]] = f"**{steps[chosen['sharded']]}**"
    return {
        "GPUs": f"{gpus} x `{card}`",
        "Hosts": str(answer["hardware"]["hosts"]),
        "Chosen split": ", ".join([answer["split"], *chosen["exchange"]]),
        "No offload ms": f"{answer['no_offload']['step_ms']:,.0f}",
        "Stock ms": f"{answer['stock']['step_ms']:,.0f}",
        "Unsharded ms": steps[False],
        "Sharded ms": steps.get(True, "-"),
        "Limit": chosen["limit"],
        "Host GiB (stock)": (
            f"{answer['host_bytes'] / GIB:.0f} ({answer['stock_host_bytes'] / GIB:.0f})"
        ),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_render_options(parser, "simulated-scaling")


def run(args: argparse.Namespace) -> int:
    rows = table(_row(card, gpus) for card in CARDS for gpus in GPUS)
    print(text := f"**Simulated**, by `chunkflow {PLAN}`:\n\n{rows}")
    if args.render:
        rewrite(args.page, "simulated-scaling", text)
    return 0
