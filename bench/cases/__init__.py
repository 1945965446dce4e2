"""A module or a package for each subcommand of `bench/run.py`."""

import harness  # noqa: F401 - puts the plugin's `bench_options` on the path.
