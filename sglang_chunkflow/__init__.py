"""Faster weight streaming for SGLang's diffusion server."""
