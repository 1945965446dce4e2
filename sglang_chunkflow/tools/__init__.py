"""What the `chunkflow` commands run on. A server never imports it."""
