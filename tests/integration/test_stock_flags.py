"""Each of SGLang's offload flags beside `--chunkflow`: honoured, or refused before any loading."""

import argparse
import re

import pytest
from support.server_arguments import ServerArgs, parse, placements, small_gpu  # noqa: F401
from torch._inductor import config as inductor

# ruff: noqa: F811

LAYERWISE, WHOLE = "layerwise-offload", "component-offload"
REFUSED = {
    "--dit-cpu-offload true": "places the DiT elsewhere",
    "--dit-offload-prefetch-size 2": "as far ahead as its buffers allow",
    "--dit-layerwise-resident-layers 0.5": "use --chunkflow-resident",
    "--dit-layerwise-residency-policy strided": "--chunkflow-resident spreads",
    "--dit-layerwise-residency-lifetime permanent": "--chunkflow-resident keeps",
    "--layerwise-prefetch-size vae=2,transformer=0.5": "transformer=0.5 tunes.*buffers allow",
    "--layerwise-resident-layers transformer_2=4": "transformer_2=4.*use --chunkflow-resident",
    '--layerwise-resident-layers {"dit":1}': "dit=1.*use --chunkflow-resident",
    "--layerwise-residency-policy transformer=strided": "--chunkflow-resident spreads",
    "--layerwise-residency-lifetime video_dit=permanent": "--chunkflow-resident keeps",
    "--enable-breakable-cuda-graph true": "does not support --enable-breakable-cuda-graph",
    "--enable-torch-compile true --dit-config.torch-compile-mode max-autotune": "CUDA graphs",
    "--enable-torch-compile true --chunkflow-text-cache on": "--chunkflow-text-cache on",
}
# With where each leaves the DiT, the text encoder and the VAE.
HONOURED = {
    "--dit-layerwise-offload true": None,
    "--dit-offload-prefetch-size 1 --layerwise-resident-layers transformer=0": None,
    "--layerwise-offload-components text_encoder": [LAYERWISE, LAYERWISE, None],
    "--layerwise-offload-modules all": [LAYERWISE] * 3,
    "--cpu-offload-components vae": [LAYERWISE, None, WHOLE],
    "--component-residency text_encoder=component-offload": [LAYERWISE, WHOLE, None],
    "--text-encoder-cpu-offload true": [LAYERWISE, WHOLE, None],
    "--image-encoder-cpu-offload true": None,
    "--vae-cpu-offload true": [LAYERWISE, None, WHOLE],
    "--pin-cpu-memory false": None,
    "--use-fsdp-inference true": None,
    "--performance-mode memory": None,
    "--performance-mode speed": None,
    "--enable-layerwise-nvtx-marker": None,
    "--enable-torch-compile true --regional-compile true --offload-during-compile true": None,
}


@pytest.mark.parametrize("flags", REFUSED)
def test_refused_with_what_to_use(parse, flags):
    with pytest.raises(SystemExit, match=REFUSED[flags]):
        parse("--chunkflow", *flags.split())


@pytest.mark.parametrize("flags", HONOURED)
def test_honoured(parse, small_gpu, flags):
    server_args = parse("--chunkflow", *flags.split())
    expected = HONOURED[flags] or [LAYERWISE, None, None]
    assert [e and p for e, p in zip(expected, placements(server_args), strict=True)] == expected
    assert not server_args.should_use_fsdp_for_component("transformer")


def test_other_components_keep_their_tuning(parse):
    flags = "--layerwise-resident-layers text_encoder=2 --layerwise-prefetch-size text_encoder=3"
    tuning = parse("--chunkflow", *flags.split()).layerwise_tuning_for
    assert tuning("text_encoder", dit_group=False)[:2] == (3, 2)


def test_direct_loading_is_refused_as_under_stock(parse, small_gpu):
    with pytest.raises(ValueError, match="requires a GPU-resident DiT"):
        parse("--chunkflow", "--direct-gpu-weight-loading", "true")


def test_compiler_options_from_the_environment_are_seen(parse, monkeypatch):
    flags = ["--chunkflow", "--enable-torch-compile", "true"]
    monkeypatch.setenv("SGLANG_TORCH_COMPILE_MODE", "reduce-overhead")
    with pytest.raises(SystemExit, match="CUDA graphs"):
        parse(*flags)
    monkeypatch.delenv("SGLANG_TORCH_COMPILE_MODE")
    with inductor.patch(freezing=True), pytest.raises(SystemExit, match="frozen weights"):
        parse(*flags)


def test_no_offload_flag_is_left_out(ServerArgs):
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    pattern = re.compile("^--(?!chunkflow).*(offload|layerwise|residen|fsdp|pin-cpu)")
    covered = " ".join([*REFUSED, *HONOURED]).split()
    assert {f for f in parser._option_string_actions if pattern.match(f)} - {*covered} == set()


def test_compiling_does_not_hand_the_dit_to_a_stock_manager_first(parse, monkeypatch):
    from sglang.multimodal_gen.runtime.pipelines_core.stages import denoising

    class Dit(denoising.LayerwiseOffloadableModuleMixin):
        def configure_layerwise_offload(self, _):
            offloaded.append(self)

    stage, offloaded = object.__new__(denoising.DenoisingStage), []
    monkeypatch.setattr(stage, "_cache_dit_requested", lambda: False, raising=False)
    for ours, expected in ((["--chunkflow"], 0), ([], 1)):
        stage.server_args = parse("--enable-torch-compile", "--warmup-mode", "server", *ours)
        stage._maybe_offload_during_compile(Dit())
        assert len(offloaded) == expected
