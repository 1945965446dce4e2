"""Choosing what stays on the device. Pure functions, no torch."""
