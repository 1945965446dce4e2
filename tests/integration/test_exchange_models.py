"""SGLang's own DiTs on forked gloo ranks, with and without our exchange, on each attention path."""

import pkgutil
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.multimodal_gen.runtime.distributed import parallel_state
from sglang.multimodal_gen.runtime.managers import forward_context
from sglang.multimodal_gen.runtime.models.dits import flux, hunyuanvideo, wanvideo
from sglang.multimodal_gen.runtime.server_args import ServerArgs, set_global_server_args
from support.ranks import on_forks
from support.releases import only_on
from support.workers import ToyWorker

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.exchange_settings import ExchangeSettings
from sglang_chunkflow.integration import cpu_host, plugin, targets, versions
from sglang_chunkflow.integration.ulysses import families, reservation, setup
from sglang_chunkflow.integration.worker import Worker, set_current_worker
from sglang_chunkflow.runtime.lockstep import Lockstep
from sglang_chunkflow.runtime.request import RequestSize
from sglang_chunkflow.settings import Settings
from sglang_chunkflow.stats import RankStats

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="a fork cannot use CUDA; servers test these on a GPU"
)

HEADS, TEXT_WIDTH = 4, 32
SHARED = {"num_attention_heads": HEADS, "attention_head_dim": 128, "num_layers": 1}
DITS = {
    "wan": (wanvideo.WanTransformer3DModel, {"num_layers": 2, "ffn_dim": 64, "text_dim": 32}),
    "flux": (
        flux.FluxTransformer2DModel,
        {"num_single_layers": 1, "joint_attention_dim": 32, "pooled_projection_dim": 32},
    ),
    "hunyuan": (
        hunyuanvideo.HunyuanVideoTransformer3DModel,
        {"num_single_layers": 1, "num_refiner_layers": 1, "mlp_ratio": 0.5}
        | {"text_embed_dim": 32, "pooled_projection_dim": 32},
    ),
}
# With 2 or 4 ranks: shared evenly, padded or uneven, and too few to share.
TEXT_LENGTHS = {"wan": [8], "flux": [8, 7, 1], "hunyuan": [8, 7, 1]}


class Model:
    """Made inside a rank."""

    def __init__(self, family, server_args, rank, size):
        self.family, self.index = family, rank
        set_global_server_args(server_args)
        plugin.install(targets.COLLECTIVES)
        cpu_host.prepare(server_args)
        parallel_state.init_distributed_environment(size, rank, backend="gloo", local_rank=0)
        parallel_state.initialize_model_parallel(
            sequence_parallel_degree=size, ulysses_degree=size, backend="gloo"
        )
        self.rank = Worker(server_args, SimpleNamespace(settings=None, measured=False))
        set_current_worker(self.rank)
        self.dit = self.new_dit()
        self.asked = {"quality": "lossless"}  # The request's sampling parameters.

    def new_dit(self):
        kind, sizes = DITS[self.family]
        config = self.rank.server_args.pipeline_config.dit_config
        config.update_model_arch(SHARED | sizes)
        torch.manual_seed(0)
        dit = kind(config, {}).bfloat16()
        for parameter in dit.parameters():
            parameter.data.normal_(0, 0.05 if parameter.ndim > 1 else 0.5)
        dit.post_load_weights()
        return dit

    def use(self, *strategies, **settings):
        self.rank.exchange = None
        if strategies:
            setup.start(
                self.rank, ExchangeSettings(strategies, **settings), {"transformer": self.dit}
            )
        return self.rank.exchange

    def run(self, text_length, step=0, negative=False, other_length=None):
        """`other_length` is what the request says of the other guidance branch's text."""
        own, other = ([torch.empty(1, n, 0)] for n in (text_length, other_length or text_length))
        batch = SimpleNamespace(
            prompt_embeds=other if negative else own,
            negative_prompt_embeds=own if negative else other,
            extra={},
            sampling_params=SimpleNamespace(**self.asked),
            runtime_lora_scale=1,
            do_classifier_free_guidance=True,
            timesteps=range(4),
            is_cfg_negative=negative,
            **dict.fromkeys(("enable_teacache", "enable_spectrum", "enable_sequence_shard"), False),
        )
        outputs = 1 if self.family == "hunyuan" else 2  # On a CPU, SGLang's runs no more.
        torch.manual_seed(negative)
        text, pooled = (
            torch.randn(outputs, text_length, TEXT_WIDTH),
            torch.randn(outputs, TEXT_WIDTH),
        )
        text, pooled, time = text.bfloat16(), pooled.bfloat16(), torch.full((outputs,), 500.0)
        torch.manual_seed(10 * step + self.index)
        with torch.inference_mode(), forward_context.set_forward_context(step, None, batch):
            if self.family == "flux":
                angles = torch.rand(text_length + 6, 64)
                image, rope = torch.randn(outputs, 6, 64).bfloat16(), (angles.cos(), angles.sin())
                return self.dit(image, text, pooled, time.bfloat16(), time.bfloat16(), rope)
            video = torch.randn(outputs, 16, 1, 4, 6).bfloat16()
            if self.family == "wan":
                return self.dit(video, text, time)
            return self.dit(video, [text, pooled], time, guidance=time.bfloat16())


@pytest.fixture
def ranks(tiny_model):
    def run(family, size, work):
        server_args = ServerArgs.from_kwargs(
            model_path=str(tiny_model(family)), num_gpus=size, ulysses_degree=size
        )
        for hook in (*targets.COLLECTIVES, *targets.CPU, *versions.current().CPU):
            pkgutil.resolve_name(hook)  # Import once, not in every rank.
        return on_forks(size, lambda rank: work(Model(family, server_args, rank, size)))

    return run


@pytest.mark.parametrize("family", DITS)
@pytest.mark.parametrize("size", [2, 4])
def test_exact_exchanges_keep_the_bits(ranks, family, size):
    def work(model):
        lengths = TEXT_LENGTHS[family]
        stock = [model.run(length) for length in lengths]
        assert all(output.isfinite().all() for output in stock)
        for strategies in (["v-first"], ["topology"], ["v-first", "topology", "v-major"]):
            state = model.use(*strategies, groups=2 if "topology" in strategies else None)
            for length, expected in zip(lengths, stock, strict=True):
                with state.request():
                    assert torch.equal(model.run(length), expected), (strategies, length)
                stats = state.report()
                assert (stats.early_sends >= 2) == ("v-first" in strategies)
                assert (stats.two_phase_exchanges >= 4) == ("topology" in strategies and size == 4)

    ranks(family, size, work)


@only_on("1.0.1")
def test_v_first_fuses_wans_projections_only_where_sglang_would(ranks):
    def work(model):
        separate, found = [], {}
        model.dit.blocks[0].to_q.register_forward_hook(lambda *_: separate.append(True))
        for quality in ("exact", "lossless"):
            model.asked["quality"], separate[:] = quality, []
            model.use()
            stock, state = model.run(8), model.use("v-first")
            assert torch.equal(model.run(8), stock)
            stats = state.report()
            found[quality] = len(separate), len(stats.gemm_splits), stats.early_sends
        return found

    # Q has a GEMM of its own in both runs, or in neither.
    assert ranks("wan", 2, work) == [{"exact": (2, 0, 2), "lossless": (0, 1, 2)}] * 2


@only_on("1.0.1")
@pytest.mark.parametrize("family", ["wan", "hunyuan"])
def test_fp8_exchanges_are_refused_only_where_a_strategy_replaces_them(ranks, family):
    from sglang.multimodal_gen.runtime.layers.attention.ulysses_fp8_exchange import (
        Fp8ExchangeFormat,
    )

    def work(model):
        length = TEXT_LENGTHS[family][-1]
        stock = model.run(length)
        for strategy in ("v-first", "v-major"):
            state = model.use(strategy)
            model.asked["ulysses_comm_quantization"] = "fp8"
            with pytest.raises(ChunkFlowError, match="ulysses_comm_quant"), state.request():
                model.run(length)
            del model.asked["ulysses_comm_quantization"]
            with state.request():
                assert torch.equal(model.run(length), stock)
        model.asked["ulysses_comm_quantization"] = "fp8"
        # Its kernels need a GPU, so SGLang gets only as far as asking whether they apply.
        Fp8ExchangeFormat.supports = supports = mock.Mock(return_value=False)
        for strategies in ([], ["topology"]):
            model.use(*strategies)
            assert torch.equal(model.run(length), stock)
        return supports.call_count

    # SGLang offers them on its dense path alone, which replicated text does not take.
    assert ranks(family, 2, work) == [4 if family == "wan" else 0] * 2


@pytest.mark.parametrize("family", DITS)
def test_v_major_thins_every_path_and_keeps_branches_apart(ranks, family):
    def work(model):
        streamer, reservation._check_room = mock.Mock(models=[]), mock.Mock()
        reservation.reserve_caches(streamer, model.dit, tokens := {}, cfg_parallel=False)
        for length in TEXT_LENGTHS[family]:
            tokens.clear()
            model.use()
            exact = [model.run(length, step) for step in range(2)]
            for strategies in (["v-major"], ["v-first", "v-major"]):
                state = model.use(*strategies, skip=(0.5, 0.5))
                with state.request():
                    alone = [model.run(length, step) for step in range(2)]
                assert list(map(torch.equal, alone, exact)) == [True, False]
                assert alone[1].isfinite().all()
                assert 0.7 < state.report().sent_bytes / state.report().full_bytes < 0.85
                with state.request():
                    both = [model.run(length, s, n) for s in range(2) for n in (True, False)]
                assert torch.equal(both[3], alone[1])
                (reserved,), held = streamer.reserve.call_args.args, state.report().cache_bytes
                assert held <= reserved <= held * (1.1 if (family, length) == ("hunyuan", 7) else 1)
        state = model.use("v-major", skip=(0, 0))
        assert all(torch.equal(model.run(length, step), exact[step]) for step in range(2))

    ranks(family, 2, work)


@pytest.mark.parametrize("family", DITS)
def test_v_major_hands_its_caches_only_to_backends_that_never_write(ranks, family):
    def work(model):
        state, given_cache = model.use("v-major", skip=(0.5, 0.5)), []

        def attend(original, layer, *args, **kwargs):
            output, caches = original(*args, **kwargs), state.exchanger._caches.values()
            kept = {tensor.data_ptr() for cache in caches for tensor in cache.received}
            given_cache.extend(tensor.data_ptr() in kept for tensor in args[:3])
            for tensor in args[:3] if layer.backend.name == "SAGE_ATTN_3" else ():
                tensor.zero_()
            return output

        def serve(backend, length):
            for layer in layers:
                layer.backend = type(layer.backend)[backend]
            with state.request():
                return torch.stack([model.run(length, step) for step in range(3)])

        for layer in (layers := families.attention_layers(model.dit)):
            layer.attn_impl.forward = partial(attend, layer.attn_impl.forward, layer)
        for length in TEXT_LENGTHS[family]:
            assert torch.equal(serve("SAGE_ATTN_3", length), serve("TORCH_SDPA", length))
        for backend in ("TORCH_SDPA", "FA", "SAGE_ATTN") if family == "wan" else ():
            given_cache.clear()
            serve(backend, 8)
            assert set(given_cache) == {backend != "SAGE_ATTN"}

    ranks(family, 2, work)


def stream(model, **settings):
    """Puts the DiT under sharded offload. Gives the streamer, and what each run had reserved."""
    plugin.install({**targets.SERVER, **targets.STREAMING, **versions.current().STREAMING})
    settings = Settings(**settings, shard=True, yielding=True, pack=False)
    model.rank = Worker(model.rank.server_args, SimpleNamespace(settings=settings, measured=False))
    set_current_worker(model.rank)
    ToyWorker.offload(SimpleNamespace(device=torch.device("cpu")), model.dit)
    streamer, opened = model.rank.streamer, []
    streamer.prepare()
    open_run, runs = streamer.runs.open, streamer.runs
    runs.open = lambda *args: opened.append(streamer.planner.reserved_bytes) or open_run(*args)
    return streamer, opened


@contextmanager
def own_forward_context(_):
    context = forward_context._forward_context
    try:
        yield
    finally:
        forward_context._forward_context = context


@pytest.mark.parametrize("lockstep", [False, True])
def test_v_major_plans_once_for_prompts_of_unequal_length(ranks, lockstep):
    # The last two requests say that the negative prompt is as long as the other, and are wrong.
    requests = [(24, 8, 8), (8, 24, 24), (1, 7, 7), (7, 1, 1), (24, 8, 24), (8, 24, 8)]

    def branches(model, step, first, second, foreseen):
        positive = partial(model.run, first, step, other_length=foreseen)
        return positive, partial(model.run, second, step, negative=True, other_length=first)

    def work(model):
        state, expected = model.use("v-major", skip=(0.5, 0.5)), []
        for lengths in requests:
            with state.request():
                expected.append([run() for s in range(3) for run in branches(model, s, *lengths)])
        cap = sum(parameter.nbytes for parameter in model.dit.parameters())
        streamer, opened = stream(model, memory=cap, lockstep=lockstep)
        state, found = model.use("v-major", skip=(0.5, 0.5)), []

        def check_caches(*_):
            held = sum(cache.nbytes for cache in state.exchanger._caches.values())
            assert held <= streamer.planner.reserved_bytes
            assert held + streamer.planner.fixed_bytes + streamer.plan.device_bytes <= cap

        for block in families.blocks_of(model.dit):
            block.register_forward_hook(check_caches)
        for lengths, wanted in zip(requests, expected, strict=True):
            outputs, opened[:] = [], []
            with state.request():
                streamer.begin_request(RequestSize(1))
                for step in range(3):
                    runs = branches(model, step, *lengths)
                    turns = Lockstep(streamer.device, own_forward_context) if lockstep else None
                    streamer.begin_step()
                    with streamer.guided(2, turns):
                        outputs += turns.run(runs) if turns else [run() for run in runs]
                    streamer.end_step()
                streamer.end_request()
            streamer.report(stats := RankStats(0, "test"))
            assert (stats.shards, stats.lockstep, stats.gate_escapes) == (2, lockstep, 0)
            assert all(map(torch.equal, outputs, wanted))
            found.append(list(opened))
        return found

    # Four tensors and two blocks, of 512 channels. A rank has 6 tokens of video in each branch.
    texts = [[12 + 4], [4 + 12], [0 + 4], [4 + 0], [12 + 12], [4 + 4, 4 + 12]]
    reserved = [[4 * 2 * (12 + text) * 512 * 2 for text in runs] for runs in texts]
    assert ranks("hunyuan", 2, work) == [reserved] * 2


def test_second_expert_frees_the_caches_of_the_first(ranks):
    def work(model):
        experts = {"transformer": model.dit, "transformer_2": model.new_dit()}
        setup.start(model.rank, ExchangeSettings(("v-major",)), experts)
        with model.rank.exchange.request():
            for step, model.dit in enumerate(experts.values()):
                model.run(8, step)
        return model.rank.exchange.report().cache_bytes

    # Four tensors, two blocks and two outputs, of 6 tokens and 512 channels.
    assert ranks("wan", 2, work) == [4 * 2 * 2 * 6 * 512 * 2] * 2


@pytest.mark.parametrize(("family", "names"), [("wan", ["to_v"]), ("hunyuan", ["linear1", "qkv"])])
def test_v_first_applies_an_unmerged_lora(ranks, family, names):
    from sglang.multimodal_gen.runtime.layers.lora.linear import replace_submodule
    from sglang.multimodal_gen.runtime.layers.lora.linear import wrap_with_lora_layer as wrap

    def work(model):
        plain = model.run(7)
        torch.manual_seed(1)
        for name, layer in list(model.dit.named_modules()):
            if name.endswith(tuple(names)) and "txt_in" not in name:
                outputs, inputs = layer.weight.shape
                wrapped = wrap(layer, lora_rank=2, lora_alpha=2)
                down, up = torch.randn(2, inputs) / 10, torch.randn(outputs, 2) / 10
                wrapped.set_lora_weights(down.bfloat16(), up.bfloat16(), merge_weights=False)
                replace_submodule(model.dit, name, wrapped)
        stock, state = model.run(7), model.use("v-first")
        assert torch.equal(model.run(7), stock) and not torch.equal(stock, plain)
        assert state.report().early_sends >= 2

    ranks(family, 2, work)


def test_other_models_are_refused_by_name(ranks):
    def work(model):
        animate = pkgutil.resolve_name(f"{wanvideo.__package__}.wan_animate_2")
        block = model.dit.blocks[1]
        for module, name, value, message in [
            (model.dit, "__class__", animate.WanAnimate2Transformer3DModel, "WanAnimate2Trans"),
            (block, "__class__", wanvideo.WanTransformerBlock_VSA, "with WanTransformerBlock_VSA"),
            (block.attn1, "__class__", wanvideo.MinimalA2AAttnOp, "with MinimalA2AAttnOp"),
            (block.attn1, "backend", type(block.attn1.backend).SLIDING_TILE_ATTN, "sliding_tile"),
        ]:
            before = getattr(module, name)
            setattr(module, name, value)
            with pytest.raises(ChunkFlowError, match=f"does not support .*{message}"):
                model.use("topology")
            setattr(module, name, before)
        with pytest.raises(ChunkFlowError, match=r"torch\.nn\.modules\.linear\.Linear"):
            families.family_of(torch.nn.Linear(1, 1))

    ranks("wan", 2, work)
