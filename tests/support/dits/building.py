"""Builds SGLang's own DiT classes, narrow and shallow, with seeded weights."""

import dataclasses
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from sglang_chunkflow.tools.models.weights import Weight

_ROOT = "sglang.multimodal_gen."
HEADS, HEAD_DIM, TEXT, DEPTH = 2, 128, 64, 3
WIDTH = HEADS * HEAD_DIM
# Each family has its own word for these.
_SIZES = {
    HEADS: "num_attention_heads num_heads heads kvheads n_kv_heads num_key_value_heads",
    WIDTH: "hidden_size dim features model_dim",
    2 * WIDTH: "ffn_dim ffn_hidden_size intermediate_size ff_dim",
    DEPTH: """num_layers num_hidden_layers depth layers num_visual_blocks mm_double_blocks_depth
        num_single_layers depth_single_blocks""",
    1: "num_refiner_layers n_refiner_layers num_text_blocks",
    TEXT: """text_dim text_embed_dim text_in_dim text_states_dim joint_attention_dim context_in_dim
        caption_channels cap_feat_dim pooled_projection_dim in_text_dim in_text_dim2 vocab_size
        llm_features_dim txtdim""",
}
_TINY = {name: size for size, names in _SIZES.items() for name in names.split()}


@dataclass(frozen=True)
class Dit:
    """`inputs` takes the model and a prompt's length, and gives one pass's keyword arguments."""

    path: str
    config: str | Callable
    inputs: Callable
    sizes: dict = field(default_factory=dict)
    method: str = "__call__"
    autocast: bool = True
    case: str = ""  # What sets it apart from another entry of its class.

    @property
    def class_name(self):
        return self.path.partition(":")[2]

    @property
    def name(self):
        return f"{self.class_name}-{self.case}" if self.case else self.class_name

    def build(self):
        """On the host, as SGLang's loader leaves a model that it will offload."""
        model_class = find(f"runtime.models.dits.{self.path}")
        torch.manual_seed(0)
        torch.set_default_dtype(torch.bfloat16)
        torch.use_deterministic_algorithms(True)  # Fills what the model leaves empty with NaN.
        try:
            if callable(self.config):
                model = self.config(model_class)
            else:
                model = model_class(tiny_config(self.config, **self.sizes), hf_config={})
        finally:
            torch.set_default_dtype(torch.float32)
            torch.use_deterministic_algorithms(False)
        for buffer in model.buffers():
            if buffer.is_floating_point() and buffer.isnan().any():  # A checkpoint would fill it.
                buffer.uniform_()
        for name, parameter in model.named_parameters():
            mean, std = Weight("", name, tuple(parameter.shape) or (1,)).mean_and_std
            parameter.requires_grad_(False).copy_(torch.normal(mean, std, parameter.shape))
        getattr(model, "post_load_weights", lambda: None)()
        return model.eval()


def find(path):
    return pkgutil.resolve_name(_ROOT + path)


def tiny_config(path, **sizes):
    config = find(f"configs.models.dits.{path}")()
    arch = type(config.arch_config)
    names = {entry.name for entry in dataclasses.fields(arch) if entry.init}
    config.arch_config = arch(**{k: v for k, v in (_TINY | sizes).items() if k in names})
    config.arch_config.extra_attrs.update((k, v) for k, v in sizes.items() if k not in names)
    return config
