"""Streams, events, flags and pinning behind one protocol, for CUDA and the CPU."""
