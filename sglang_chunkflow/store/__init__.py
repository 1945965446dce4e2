"""Where a block's bytes rest on the host. It knows nothing of plans or requests."""
