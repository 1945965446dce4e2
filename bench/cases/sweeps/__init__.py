"""The benchmark `sweeps`."""
