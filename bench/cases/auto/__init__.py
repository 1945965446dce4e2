"""The benchmark `auto`."""
