"""LoRA adapters for the built-in models."""

import torch
from safetensors.torch import load_file


def adapter(weights, seed, wanted):
    generator = torch.Generator().manual_seed(seed)
    return {
        name.replace(".weight", f".lora_{side}.weight"): (
            0.05 * torch.randn(shape, generator=generator).bfloat16()
        )
        for name, weight in weights.items()
        if "blocks." in name and weight.ndim == 2 and wanted in name
        for side, shape in (("A", (4, weight.shape[1])), ("B", (weight.shape[0], 4)))
    }


def weights_of(model):
    shards = model.glob("transformer/*.safetensors")
    return {name: weight for shard in shards for name, weight in load_file(shard).items()}
