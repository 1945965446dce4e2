"""The block that a starting server logs, and the lines of SGLang's that make way for it."""

import logging

import pytest
from sglang.srt.plugins import hook_registry

from sglang_chunkflow.integration import log_levels, summary, targets
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.stats import BlockList, ExchangeStats, RankStats
from sglang_chunkflow.units import GIB

OFFLOAD = targets.OFFLOAD.removesuffix(".")


def test_the_block_of_two_experts_on_several_ranks():
    stats = RankStats(0, "NVIDIA L40S", packed=True, yielding=True, shards=2)
    stats.block_lists = [BlockList(name, 40, 0) for name in ("transformer", "transformer_2")]
    stats.exchange = ExchangeStats(["topology"], groups=[[0, 1], [2, 3]])
    sizes = {"raw_host": 52, "host": 36, "pinned": 30, "shared_host": 36}
    sizes |= {"idle": 1, "fixed": 1, "resident": 6, "buffer": 2, "weight": 9}
    vars(stats).update({f"{name}_bytes": size * GIB for name, size in sizes.items()})
    settings = Settings(memory=12 * GIB, lockstep=False, yielding=True)
    assert summary.describe(stats, settings, ranks=4, can_cache=True).splitlines() == [
        "ChunkFlow is ready on NVIDIA L40S, as on rank 0 of 4:",
        "  Streams   transformer (40 blocks) and transformer_2 (40 blocks): 52GiB, packed to 36GiB",
        "  Host      36GiB, 30GiB of it pinned, 36GiB shared with other ranks",
        "  GPU       1GiB of DiT weights now, capped at 12GiB",
        "  Plan      9GiB for a small request: 6GiB resident, 2GiB of buffers, 1GiB outside blocks",
        "  On        packing, yielding, sharding",
        "  Auto      text cache",
        "  Off       lockstep",
        "  Exchange  topology, in two phases over the groups 0,1/2,3",
    ]


def test_what_was_asked_for_but_cannot_apply_is_off():
    settings = Settings(text_cache=True, shard=True)
    block = summary.describe(RankStats(0, "CPU"), settings, ranks=1, can_cache=False)
    assert "Off       packing, text cache, yielding, sharding" in block and "packed" not in block


def test_the_block_of_an_exchange_alone():
    stats = RankStats(0, "CPU", exchange=ExchangeStats(["v-first"]))
    assert summary.describe(stats, None, ranks=2, can_cache=False).splitlines()[1:] == [
        "  Streams   nothing, without --chunkflow",
        "  Exchange  v-first",
    ]


def test_stock_offloads_lines_about_a_dit_go_to_debug(worker, caplog):
    log_levels.quiet_stock_offload()
    toy = worker()
    with caplog.at_level(logging.DEBUG, OFFLOAD):
        toy.offload(toy.dit())
        toy.stock_offload(toy.dit())
    levels = {
        name: [record.levelname for record in caplog.records if f"for {name} " in record.message]
        for name in ("transformer", "text_encoder")
    }
    assert levels == {"transformer": ["DEBUG"] * 2, "text_encoder": ["INFO"] * 2}


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("Layerwise offload summary: transformer (vram: 1.00 GB, host pinned: 2.00 GB)", []),
        (
            "Layerwise offload summary: transformer_2 (vram: 1 GB), vae (vram: 1 GB, host: 2 GB)",
            ["Layerwise offload summary: vae (vram: 1 GB, host: 2 GB)"],
        ),
        ("Using layerwise offload components: dit. This reduces memory.", []),
        (
            "Using layerwise offload components: text_encoder, vae, dit. This reduces memory.",
            ["Using layerwise offload components: text_encoder, vae. This reduces memory."],
        ),
    ],
)
def test_stocks_lists_of_components_leave_out_the_dit(caplog, line, shown):
    log_levels.quiet_stock_offload()
    with caplog.at_level(logging.INFO, OFFLOAD):
        logging.getLogger(OFFLOAD).info("%s", line)
    assert caplog.messages == shown


def hooked():
    """A target for the test below."""


@pytest.mark.parametrize(("plugin", "level"), [("chunkflow", "DEBUG"), ("chunkflow_2", "INFO")])
def test_only_our_own_hooks_go_to_debug(caplog, plugin, level):
    log_levels.quiet_hooks()
    source = hook_registry.HookSource(plugin_name=plugin, dist_name="any")
    hooks = [(hook_registry.HookType.BEFORE, lambda: None, source)]
    with caplog.at_level(logging.DEBUG, hook_registry.logger.name):
        hook_registry.HookRegistry._apply_target(f"{__name__}.hooked", hooks)
    assert [r.levelname for r in caplog.records if r.message.startswith("Applied")] == [level]
