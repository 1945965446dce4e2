"""Paths of the exchange's hooks that no CPU model takes, with stand-ins for SGLang's side."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.releases import only_on

from sglang_chunkflow.device.cpu import CpuDevice
from sglang_chunkflow.exchange.transport import Transport
from sglang_chunkflow.exchange_settings import ExchangeSettings
from sglang_chunkflow.integration.ulysses import flux, hooks, state


@pytest.fixture
def use(monkeypatch):
    def start(strategy, groups=None):
        rank = SimpleNamespace(device=CpuDevice(), streamer=None, collective=None)
        settings, transport = ExchangeSettings((strategy,)), Transport(None, 0, 4, groups)
        started = state.ExchangeState(rank, settings, transport, {}, None)
        worker.exchange = started
        return started

    worker = SimpleNamespace(exchange=None)
    monkeypatch.setattr(state, "current_worker", lambda: worker)
    return start


@pytest.mark.parametrize(
    ("strategy", "groups", "declined"),
    [
        (None, None, False),
        ("topology", None, False),
        ("topology", ((0, 1), (2, 3)), True),
        ("v-first", None, True),
        ("v-major", None, True),
    ],
)
def test_head_group_pipeline_is_declined_only_where_an_exchange_acts(
    use, strategy, groups, declined
):
    if strategy:
        use(strategy, groups)
    original = mock.Mock(return_value="attended")
    assert hooks.pipeline(original, "q", layout="dense") == (None if declined else "attended")
    assert original.call_args_list == [mock.call("q", layout="dense")] * (not declined)


@only_on("1.0.1")
def test_a_backends_own_format_is_declined_only_where_the_inputs_exchange_is_ours(use):
    from sglang_chunkflow.integration.versions.v1_0_1 import attend_in_format

    original = mock.Mock(return_value="attended")
    assert attend_in_format(original) == "attended"
    for strategy, output in (("topology", "attended"), ("v-first", None), ("v-major", None)):
        started = use(strategy)
        started._layers["self-attention"] = None
        with started.attending("self-attention"):
            assert attend_in_format(original) == output


@pytest.mark.parametrize(
    ("has_text", "arguments", "tokens"),
    [
        (False, {}, [3, 4, 5, 6]),
        (False, {"num_replicated_prefix": 1}, [4, 5, 6]),
        (True, {}, [0, 1, 2, 3, 4, 5, 6]),
        (True, {"num_replicated_prefix": 3}, [3, 4, 5, 6]),
        (True, {"attn_mask_meta": {"local_pad": 1}}, [0, 1, 3, 4, 5, 6, 2]),
    ],
)
def test_flux_keeps_fused_projections_whole_and_sends_their_v(
    use, caplog, has_text, arguments, tokens
):
    from sglang.multimodal_gen.runtime.models.dits.common import get_qkv_projections

    def fused(x):
        return torch.cat([x + 100, x + 200, x], dim=-1), None

    def forward(num_replicated_prefix=0, attn_mask_meta=None):
        return flux.project(get_qkv_projections, attn, image, text)

    attn = SimpleNamespace(attn="layer", added_kv_proj_dim=1, to_qkv=fused, to_added_qkv=fused)
    attn.use_fused_qkv = attn.use_fused_added_qkv = True
    text, image = torch.arange(7.0).view(1, 7, 1).split([3, 4], dim=1)
    text = text if has_text else None
    send = use("v-first").send_early = mock.Mock()
    state.say_unsplit.cache_clear()
    projected = flux.attend(forward, **arguments)
    torch.testing.assert_close(projected, get_qkv_projections(attn, image, text), rtol=0, atol=0)
    ((layer, value),) = (call.args for call in send.call_args_list)
    assert layer == "layer" and value.flatten().tolist() == tokens
    assert "cannot take V out of FLUX's fused" in caplog.text
