"""SGLang's LoRA pipeline around toy models, and adapters for them."""

import gc
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from support.workers import WIDTH

SHAPES = {"q": (1, 1), "k": (1, 1), "up": (4, 1), "down": (1, 4)}
BLOCKS = ("a.0", "a.1", "b.0", "b.1", "b.2")


def adapter(seed, layers=tuple(SHAPES), blocks=BLOCKS):
    generator = torch.Generator().manual_seed(seed)
    shapes = {f"{b}.{layer}": SHAPES[layer] for b in blocks for layer in layers} | {"head": (1, 1)}
    return {
        f"{name}.lora_{side}.weight": 0.1 * torch.randn(shape, generator=generator).bfloat16()
        for name, (rows, columns) in shapes.items()
        for side, shape in (("A", (4, columns * WIDTH)), ("B", (rows * WIDTH, 4)))
    }


@pytest.fixture
def files(tmp_path):
    """`part` leaves out some blocks, and half of each fused pair."""
    adapters = {"whole": adapter(1), "part": adapter(2, ("k", "up"), BLOCKS[1:4])}
    for name, tensors in adapters.items():
        save_file(tensors, tmp_path / f"{name}.safetensors")
    return {name: str(tmp_path / f"{name}.safetensors") for name in adapters}


@pytest.fixture
def pipeline(monkeypatch, tmp_path):
    """Takes modules, and server arguments."""
    from sglang.multimodal_gen.runtime.pipelines_core.lora import pipeline as lora

    class Pipeline(lora.LoRAPipeline):
        def create_pipeline_stages(self, server_args):
            raise NotImplementedError

    def hold(self, modules, server_args):
        self.modules, self.server_args = modules, server_args

    def make(modules, **arguments):
        names = {"param_names_mapping": {}, "lora_param_names_mapping": {}}
        dit = SimpleNamespace(arch_config=SimpleNamespace(exclude_lora_layers=[], **names))
        unset = ("lora_target_modules", "lora_path", "lora_alpha", "lora_weight_name")
        defaults = dict.fromkeys(unset) | {"lora_nickname": "start", "lora_merge_mode": "auto"}
        defaults |= {"lora_paths": None, "max_device_loras": 4, "allow_request_lora_paths": True}
        defaults["enable_torch_compile"] = False
        config = {"pipeline_config": SimpleNamespace(dit_config=dit), "model_path": str(tmp_path)}
        return Pipeline(modules, SimpleNamespace(**defaults | arguments, **config, lora_scale=1.0))

    # The base class would load a checkpoint, and there is no process group here.
    monkeypatch.setattr(lora.ComposedPipelineBase, "__init__", hold)
    monkeypatch.setattr(lora.dist, "get_rank", lambda: 0)
    alone = SimpleNamespace(rank_in_group=0, broadcast_object=lambda value, src: value)
    monkeypatch.setattr(lora, "get_replica_group", lambda: alone, raising=False)
    monkeypatch.setenv("SGLANG_DIFFUSION_CACHE_ROOT", str(tmp_path))
    gc.freeze()  # SGLang collects garbage in most calls, which takes long with so much imported.
    with torch.compiler.set_stance("force_eager"):
        yield make
    gc.unfreeze()
