"""From host bytes to bound parameters, under a given plan."""
