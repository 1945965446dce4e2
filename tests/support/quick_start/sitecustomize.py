"""A test server spends most of its life importing, and a sixth of that collecting garbage."""

import gc

gc.set_threshold(200_000)
