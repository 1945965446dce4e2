"""Our stand-in for SGLang's `LayerwiseOffloadManager` on DiTs."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from sglang.multimodal_gen.runtime.managers.memory_managers import layerwise_offload as stock

from sglang_chunkflow.engine import hosting, plugin, targets, text_cache, weight_sizes
from sglang_chunkflow.engine.block_hooks import BlockHooks
from sglang_chunkflow.engine.plugin import Original
from sglang_chunkflow.engine.rank import current_rank
from sglang_chunkflow.engine.refusals import refuse
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.streaming.binding import is_placeholder
from sglang_chunkflow.streaming.block_cache import BlockCache
from sglang_chunkflow.streaming.streamer import Streamer

_UNTUNED = (0, 1, stock.RESIDENCY_POLICY_LEADING, stock.RESIDENCY_LIFETIME_FORWARD)


def _streamer() -> Streamer | None:
    rank = current_rank()
    return rank.streamer if rank else None


def configure(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    """Encoders and VAEs come this way too, and keep the stock manager."""
    is_dit = stock.is_dit_component_name(kwargs.get("component_name") or "")
    if is_dit:
        weight_sizes.remember_dit(model)
    manager_class = stock.LayerwiseOffloadManager
    if is_dit and _streamer() is not None:
        stock.LayerwiseOffloadManager = ChunkFlowManager
    try:
        original(model, *args, **kwargs)
    finally:
        stock.LayerwiseOffloadManager = manager_class


def is_offload_placeholder(original: Original, tensor: torch.Tensor) -> bool:
    return original(tensor) or is_placeholder(tensor)


class ChunkFlowManager(stock.LayerwiseOffloadManager):
    """SGLang makes one for each list of blocks. A model's managers share one `BlockHooks`."""

    _hooks: BlockHooks

    def _initialize_layer_weights(self) -> None:
        streamer = _streamer()
        assert streamer is not None
        tuning = self.resident_layers, self.prefetch_size
        if (*tuning, self.residency_policy, self.residency_lifetime) != _UNTUNED:
            raise ChunkFlowError(
                "The --layerwise-* flags for resident layers, prefetch size, policy and lifetime "
                "tune stock offload. Leave the DiT out of them, and use --chunkflow-resident."
            )
        self._streamer = streamer
        self._named_parameters = dict(self.model.named_parameters())
        self._named_buffers = dict(self.model.named_buffers())
        wants_cache = streamer.settings.text_cache is not False
        self._cacheable = set(text_cache.cacheable_weights(self.model)) if wants_cache else set()
        self._blocks = hosting.host_blocks(
            hosting.block_parameters(self.model, self.layers_attr_str, self.num_layers),
            streamer.device,
            self._pin_budget if self.pin_cpu_memory else None,
            pack=streamer.settings.pack is not False,
            cacheable=self._cacheable,
        )
        # SGLang may park on the host any parameter that is not listed here.
        self._weight_metadata = {
            index: {w.name: {"dtype": w.dtype, "shape": w.shape} for w in block.weights}
            for index, block in enumerate(self._blocks)
        }

    def _finalize_initialization(self) -> None:
        # Every sibling's store exists by now.
        managers = self.model.layerwise_offload_managers
        if self is managers[0]:
            blocks = [block for manager in managers for block in manager._blocks]
            lists = [self.model.get_submodule(manager.layers_attr_str) for manager in managers]
            modules = [module for modules in lists for module in modules]
            if len(set(modules)) < len(modules):
                refuse("a model that lists one block twice")
            managed = {weight.name for block in blocks for weight in block.weights}
            fixed_bytes = weight_sizes.bytes_outside(self.model, managed)
            self._hooks = BlockHooks(self._streamer, modules, blocks, fixed_bytes)
        self._hooks = managers[0]._hooks
        if self._cacheable:
            plugin.install(targets.WAN)
        self._configured = True

    @property
    def text_cache(self) -> BlockCache | None:
        return self._hooks.model.cache if self._cacheable else None

    def register_forward_hooks(self) -> None:
        pass  # `BlockHooks` registered them, and they are never removed.

    def remove_forward_hooks(self) -> NoReturn:
        # Only `disable_offload` calls this. Refusing first leaves the model able to serve.
        refuse("turning offload off in a running server")

    def load_all_layers(self) -> NoReturn:
        refuse("turning offload off in a running server")

    def update_cpu_weights(self, weight_dict: dict[str, torch.Tensor]) -> set[str]:
        """Returns the names that belong to this list's blocks. A bad value changes nothing."""
        by_block: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        for name in filter(self.has_cpu_weight, weight_dict):
            block, value = self._match_layer_idx(name), weight_dict[name]
            held = self._weight_metadata[block][name]
            if (tuple(value.shape), value.dtype) != (held["shape"], held["dtype"]):
                raise ValueError(
                    f"{name} is {held['dtype']} of shape {held['shape']}, but its new value is "
                    f"{value.dtype} of shape {tuple(value.shape)}."
                )
            by_block[block][name] = value
        model = self._hooks.model
        for block, values in by_block.items():
            model.update(model.blocks.index(self._blocks[block]), values)
        return {name for values in by_block.values() for name in values}

    # The schedule decides when blocks come and go, so these three hints have nothing to add.
    def prepare_for_next_req(self, non_blocking: bool = True) -> None:
        pass

    def prefetch_layer(self, layer_idx: int, non_blocking: bool = True) -> None:
        pass

    def release_layer(self, layer_idx: int, force: bool = False) -> None:
        pass

    def release_after_use(self, *, keep_resident: bool = False) -> None:
        self._hooks.finish(reset=False)

    def release_all(self) -> None:
        self._hooks.finish(reset=True)

    @property
    def holds_residents(self) -> bool:
        return self._hooks.model.resident_bytes > 0

    def get_cpu_weight(self, name: str) -> torch.Tensor | None:
        if not self.has_cpu_weight(name):
            return None
        return self._blocks[self._match_layer_idx(name)].tensors([name])[name]

    def iter_cpu_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        for block in self._blocks:
            yield from block.tensors().items()
