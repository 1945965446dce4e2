"""The models whose exchange can be replaced. Any other is refused by name."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sglang_chunkflow.integration import targets
from sglang_chunkflow.integration.ulysses.limits import refuse


@dataclass(frozen=True)
class Family:
    """What the exchanges need to know of one kind of DiT."""

    # The module beside this one that knows it.
    adapter: str
    v_first_hooks: Mapping[str, str]
    # Each class of block, and where in it the attention is.
    attention: Mapping[str, str]
    # Whether the tokens exchanged depend on the prompt's length.
    varies_with_prompt: bool = False

    @property
    def exchanged_tokens(self) -> Callable[[Mapping[str, Any]], int]:
        """From the first block's arguments: the most tokens that any rank exchanges."""
        return pkgutil.resolve_name(f"{__package__}.{self.adapter}:exchanged_tokens")

    def foresee_tokens(self, call: Mapping[str, Any], prompt_embeds: Sequence[Any]) -> int:
        """The same for a guidance branch that has yet to begin, from another branch's call."""
        if not self.varies_with_prompt:
            return self.exchanged_tokens(call)
        foresee = pkgutil.resolve_name(f"{__package__}.{self.adapter}:foresee_tokens")
        return foresee(call, prompt_embeds)


_FAMILIES = {
    "WanTransformer3DModel": Family("wan", targets.V_FIRST_WAN, {"WanTransformerBlock": "attn1"}),
    "FluxTransformer2DModel": Family(
        "flux",
        targets.V_FIRST_FLUX,
        dict.fromkeys(("FluxTransformerBlock", "FluxSingleTransformerBlock"), "attn.attn"),
    ),
    "HunyuanVideoTransformer3DModel": Family(
        "hunyuan",
        targets.V_FIRST_HUNYUAN,
        dict.fromkeys(("MMDoubleStreamBlock", "MMSingleStreamBlock"), "attn"),
        varies_with_prompt=True,
    ),
}
_SUPPORTED = "It supports Wan, FLUX.1 and HunyuanVideo, as SGLang runs them with dense attention."


def _name(module: torch.nn.Module) -> str:
    """FSDP makes a subclass, with a prefix. diffusers has classes of the same names as SGLang's."""
    kind = next(kind for kind in type(module).__mro__ if not kind.__name__.startswith("FSDP"))
    is_native = kind.__module__.startswith("sglang.")
    return kind.__name__ if is_native else f"{kind.__module__}.{kind.__name__}"


def family_of(dit: torch.nn.Module) -> Family:
    if _name(dit) not in _FAMILIES:
        refuse(_name(dit), _SUPPORTED)
    return _FAMILIES[_name(dit)]


def blocks_of(dit: Any) -> list[torch.nn.Module]:
    return [block for name in dit.layer_names for block in dit.get_submodule(name)]


def attention_layers(dit: torch.nn.Module) -> list[Any]:
    """The layers that Ulysses spans, one for each block."""
    paths, layers = family_of(dit).attention, []
    for block in blocks_of(dit):
        if _name(block) not in paths:
            refuse(f"{_name(dit)} with {_name(block)}", _SUPPORTED)
        layer: Any = block.get_submodule(paths[_name(block)])
        if _name(layer) != "USPAttention":
            refuse(f"{_name(dit)} with {_name(layer)}", _SUPPORTED)
        if layer.backend.is_sparse:
            refuse(f"the {layer.backend.name.lower()} attention backend", _SUPPORTED)
        layers.append(layer)
    return layers
