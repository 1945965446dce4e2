"""The benchmark `predictions`."""
