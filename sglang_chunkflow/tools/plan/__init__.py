"""The inputs and outputs of `chunkflow plan`. Only measuring loads torch."""
