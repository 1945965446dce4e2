"""What the benchmarks share: starting arms, taking turns, saving results and rewriting pages."""

import sys
from pathlib import Path

BENCH = Path(__file__).resolve().parents[1]
PLUGIN, RESULTS, DOCS = BENCH / "plugin", BENCH / "results", BENCH.parent / "docs"

# The servers load the plugin from there, and both sides read its `bench_options`.
sys.path.append(str(PLUGIN))
