"""Puts `--chunkflow-exchange` into SGLang's Ulysses attention, with an adapter for each model."""
