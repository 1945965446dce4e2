"""The `chunkflow` command."""
