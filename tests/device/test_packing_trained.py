"""Packing on trained weights, downloaded from the Hugging Face hub."""

import pytest
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors import safe_open

from sglang_chunkflow.device.packing import ROW_BYTES, pack, unpack


@pytest.mark.parametrize(
    "model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google/vit-base-patch16-224"]
)
def test_trained_bf16_weights_shrink_and_come_back(model):
    try:
        path = hf_hub_download(model, "model.safetensors")
    except LocalEntryNotFoundError as error:
        pytest.skip(f"{model} is not cached, and the hub cannot be reached: {error}")
    raw_bytes = sent_bytes = 0
    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118 (not a dict)
            raw = file.get_tensor(name).bfloat16().flatten().view(torch.uint8)
            raw = torch.nn.functional.pad(raw, (0, -len(raw) % ROW_BYTES))
            result = pack(raw, torch.bfloat16)
            raw_bytes += len(raw)
            sent_bytes += len(result[0] if result else raw)
            if result:
                out = ~raw
                unpack(*result, out)
                assert torch.equal(out, raw), name
    assert sent_bytes <= 0.72 * raw_bytes
