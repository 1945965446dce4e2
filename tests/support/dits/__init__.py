"""Every DiT that SGLang can offload, at a tiny size. `test_every_dit.py` runs them."""
