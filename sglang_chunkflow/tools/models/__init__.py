"""Built-in models: seeded random-weight pipelines that `sglang serve` loads."""
