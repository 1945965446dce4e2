"""New values for a streamed model's weights."""

import torch


def update(values, *models):
    from sglang.multimodal_gen.runtime.post_training import weights_updater

    for model in models:
        weights_updater._load_weights_into_module(model, values.items())


def scattered(weight):
    """Far-flung exponents, which do not pack."""
    return (torch.randn(weight.shape) * 2.0 ** -torch.randint(3, 60, weight.shape)).bfloat16()
