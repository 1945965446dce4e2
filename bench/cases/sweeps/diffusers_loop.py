"""diffusers' transformer alone in a loop, resident or with its group offload.

    python diffusers_loop.py TRANSFORMER_FOLDER FAMILY resident|offload

Each line of input is a JSON job, and each line of output the result of one.
"""

import hashlib
import json
import os
import sys
import time
from typing import Any

import diffusers
import torch

_CLASSES = {
    "wan": "WanTransformer3DModel",
    "flux": "FluxTransformer2DModel",
    "hunyuan": "HunyuanVideoTransformer3DModel",
}
_TEXT_TOKENS = {"wan": 512, "flux": 512, "hunyuan": 161}
_ON_GPU = torch.cuda.is_available()
_DEVICE = torch.device("cuda" if _ON_GPU else "cpu")


def _load(folder: str, family: str, offload: bool) -> Any:
    model = getattr(diffusers, _CLASSES[family]).from_pretrained(folder, torch_dtype=torch.bfloat16)
    if not offload:
        return model.to(_DEVICE)
    # Its fastest form: weights pinned once, and no wait before a block's memory is reused.
    streams = {"use_stream": _ON_GPU, "record_stream": _ON_GPU, "non_blocking": _ON_GPU}
    model.enable_group_offload(_DEVICE, num_blocks_per_group=1, **streams)
    return model


def _inputs(config: Any, family: str, job: dict[str, int]) -> dict[str, Any]:
    generator = torch.Generator(_DEVICE).manual_seed(0)
    batch, rows, columns, text = job["batch"], job["rows"], job["columns"], _TEXT_TOKENS[family]

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=_DEVICE).bfloat16()

    timestep = torch.full((batch,), 500.0, device=_DEVICE)
    if family == "flux":
        return {
            "hidden_states": noise(batch, rows * columns, config.in_channels),
            "encoder_hidden_states": noise(batch, text, config.joint_attention_dim),
            "pooled_projections": noise(batch, config.pooled_projection_dim),
            "timestep": timestep / 1000,
            "guidance": timestep / 1000,
            "img_ids": torch.zeros(rows * columns, 3, device=_DEVICE),
            "txt_ids": torch.zeros(text, 3, device=_DEVICE),
        }
    latents = noise(batch, config.in_channels, job["frames"], 2 * rows, 2 * columns)
    common = {"hidden_states": latents, "timestep": timestep}
    if family == "wan":
        return {**common, "encoder_hidden_states": noise(batch, text, config.text_dim)}
    return {
        **common,
        "encoder_hidden_states": noise(batch, text, config.text_embed_dim),
        "encoder_attention_mask": torch.ones(batch, text, device=_DEVICE).long(),
        "pooled_projections": noise(batch, config.pooled_projection_dim),
        "guidance": timestep.bfloat16(),
    }


def _mark() -> Any:
    if not _ON_GPU:
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()  # In stream order, as waiting for the device would drain the prefetch.
    return event


@torch.no_grad()
def _run(model: Any, family: str, job: dict[str, int]) -> dict[str, Any]:
    inputs, marks = _inputs(model.config, family, job), [_mark()]
    for _ in range(job["steps"]):
        for _ in range(job["branches"]):
            (output,) = model(**inputs, return_dict=False)
        marks.append(_mark())
    output = output.float().cpu().contiguous()
    elapsed = torch.cuda.Event.elapsed_time if _ON_GPU else lambda a, b: (b - a) * 1e3
    return {
        "device": torch.cuda.get_device_name() if _ON_GPU else "CPU",
        "step_ms": list(map(elapsed, marks, marks[1:])),
        "sha256": hashlib.sha256(output.numpy().tobytes()).hexdigest(),
    }


def main() -> None:
    folder, family, mode = sys.argv[1:]
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # Whatever a library prints goes to the log.
        model = _load(folder, family, mode == "offload")
        print("{}", file=replies, flush=True)
        for line in sys.stdin:
            result = _run(model, family, json.loads(line))
            torch.cuda.empty_cache()
            print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    main()
