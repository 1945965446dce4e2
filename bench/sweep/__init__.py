"""The parts of `bench/sweeps.py`."""

import sys
from pathlib import Path

BENCH = Path(__file__).resolve().parents[1]
PLUGIN = BENCH / "plugin"

# The servers load the plugin from there, and both sides read its `bench_options`.
sys.path.append(str(PLUGIN))
