"""The built-in models: their sizes, their weights, their files and `chunkflow model`."""

import argparse
import errno
import json
import shlex
import shutil
import subprocess
import sys
from types import SimpleNamespace

import diffusers
import pytest
import torch
import transformers
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit
from diffusers.pipelines.wan import pipeline_wan_i2v
from PIL import Image
from safetensors.torch import load_file
from support import ROOT

from sglang_chunkflow.cli import model as command
from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.tools.models import shards, staging
from sglang_chunkflow.tools.models.catalog import MODELS, find_model
from sglang_chunkflow.tools.models.manifest import MANIFEST_FILE, Manifest, read_manifest
from sglang_chunkflow.tools.models.pipelines import build_pipeline
from sglang_chunkflow.tools.models.weights import Weight, generate, stored_name
from sglang_chunkflow.tools.models.write import write_model
from sglang_chunkflow.units import MIB

TINY = [name for name, model in MODELS.items() if model.is_tiny]

# Millions of parameters in the published checkpoints.
PUBLISHED = {
    "wan-5b": {"transformer": 5000, "text_encoder": 5681, "vae": 705},
    "wan-14b": {"transformer": 14288, "text_encoder": 5681, "vae": 127},
    "flux-dev": {"transformer": 11901, "text_encoder": 123, "text_encoder_2": 4762, "vae": 84},
    "hunyuan-video": {
        "transformer": 12821,
        "text_encoder": 7505,
        "text_encoder_2": 123,
        "vae": 246,
    },
    "qwen-image-20b": {"transformer": 20430, "text_encoder": 8292, "vae": 127},
    "z-image-turbo": {"transformer": 6155, "text_encoder": 4022, "vae": 84},
    "wan-a14b": {"transformer": 14288, "transformer_2": 14288, "text_encoder": 5681, "vae": 127},
    "wan-i2v-14b": {"transformer": 16395, "text_encoder": 5681, "image_encoder": 632, "vae": 127},
    "qwen-image-edit-20b": {"transformer": 20430, "text_encoder": 8292, "vae": 127},
}


@pytest.fixture(autouse=True)
def one_torch_thread():
    """On tensors this small, threads only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def blocks_of(transformer):
    lists = ("blocks", "transformer_blocks", "single_transformer_blocks", "layers")
    return [block for name in lists for block in getattr(transformer, name, [])]


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def tensors(folder):
    return {
        (path.parent.name, name): tensor
        for path in folder.glob("*/*.safetensors")
        for name, tensor in load_file(path).items()
    }


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def chunkflow_model(*argv):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args(argv))


@pytest.mark.parametrize("name", MODELS)
def test_sizes_match_the_catalog_and_the_published_models(name):
    model = MODELS[name]
    networks = build_pipeline(model, model.blocks, small_encoders=False).networks
    blocks = blocks_of(networks["transformer"])
    assert len(blocks) == model.blocks
    assert 2 * sum(map(count, blocks)) / len(blocks) == pytest.approx(model.block_bytes, rel=0.01)
    if not model.is_tiny:
        assert {key: round(count(net) / 1e6) for key, net in networks.items()} == PUBLISHED[name]


@pytest.mark.parametrize("name", PUBLISHED)
def test_small_encoders_leave_the_transformer_and_its_inputs_alone(name):
    full, small = (build_pipeline(MODELS[name], 2, small).networks for small in (False, True))
    for key in {"transformer", "transformer_2"} & full.keys():
        assert small.pop(key).config == full.pop(key).config
    for key, network in small.items():
        assert count(network) < count(full[key]) / 10
        for field in ("hidden_size", "z_dim", "latent_channels", "scale_factor_spatial"):
            assert getattr(network.config, field, None) == getattr(full[key].config, field, None)


@pytest.mark.parametrize(
    ("name", "blocks", "lists"),
    [("wan-14b", 1, (1,)), ("flux-dev", 2, (1, 1)), ("hunyuan-video", 12, (4, 8))],
)
def test_blocks_are_split_in_proportion(name, blocks, lists):
    assert MODELS[name].split(blocks) == lists


@pytest.mark.parametrize(
    ("alias", "name"),
    [
        ("Wan", "wan-tiny"),
        ("WAN_14B", "wan-14b"),
        ("FLUX.1-dev", "flux-dev"),
        ("HunyuanVideo", "hunyuan-video"),
        ("Qwen/Qwen-Image", "qwen-image-tiny"),
        ("ZImage", "z-image-tiny"),
        ("wan2.2-ti2v-5b", "wan-5b"),
        ("Wan-AI/Wan2.1-T2V-14B-Diffusers", "wan-14b"),
    ],
)
def test_aliases(alias, name):
    assert find_model(alias).name == name


@pytest.mark.parametrize("name", TINY)
def test_diffusers_generates_from_every_block_and_the_prompt(name, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", MIB // 32)  # so that every network is sharded
    write_model(name, tmp_path, blocks=3)
    # With this list set, diffusers loads Wan only through accelerate, which SGLang lacks.
    monkeypatch.setattr(diffusers.WanTransformer3DModel, "_keep_in_fp32_modules", None)
    pipe = diffusers.DiffusionPipeline.from_pretrained(tmp_path, torch_dtype=torch.float32)
    stored = tensors(tmp_path)
    for key, network in pipe.components.items():
        if isinstance(network, torch.nn.Module):
            assert list((tmp_path / key).glob("*.index.json"))
            for path, parameter in network.named_parameters():
                assert torch.equal(parameter, stored.pop((key, stored_name(path))).float())
    assert not stored

    takes_image = MODELS[name].family.endswith(("i2v", "edit"))
    inputs = {"image": Image.linear_gradient("L").convert("RGB")} if takes_image else {}
    # It would enlarge the image to a megapixel.
    monkeypatch.setattr(pipeline_qwenimage_edit, "calculate_dimensions", lambda *_: (64, 64, None))
    monkeypatch.setattr(pipeline_wan_i2v, "basic_clean", str)  # It needs ftfy.

    def output(prompt="a cat", output_type="latent"):
        return pipe(
            prompt=prompt,
            height=16,
            width=16,
            num_inference_steps=1,
            guidance_scale=1.0,
            max_sequence_length=256 if "qwen" in name else 16,  # Its template comes first.
            generator=torch.Generator().manual_seed(0),
            output_type=output_type,
            **inputs,
            **({"num_frames": 1} if MODELS[name].is_video else {}),
        )[0]

    assert output(output_type="pt").std() > 0.05
    previous = output()
    assert torch.equal(previous, output())
    assert not torch.equal(previous, output("一只猫"))
    for block in blocks_of(pipe.transformer):
        max(block.parameters(), key=torch.numel).data.neg_()
        current = output()
        assert current.isfinite().all() and not torch.equal(current, previous)
        previous = current


def test_hunyuan_tokenizer_keeps_the_prompt_behind_a_long_template(tmp_path):
    write_model("hunyuan-tiny", tmp_path, blocks=2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    ids = tokenizer("template " * 60 + "a cat", truncation=True, max_length=256).input_ids
    assert tokenizer.decode(ids, skip_special_tokens=True).endswith("a cat")


def test_weights_depend_on_the_seed_and_not_on_sharding(tmp_path, monkeypatch):
    write_model("wan-tiny", tmp_path / "first")
    write_model("wan-tiny", tmp_path / "other", seed=1)
    monkeypatch.setattr(shards, "SHARD_BYTES", MIB)
    write_model("wan-tiny", tmp_path / "again")
    first, other, again = (tensors(tmp_path / name) for name in ("first", "other", "again"))
    assert all(torch.equal(first[key], again[key]) for key in first)
    matrices = [key for key in first if first[key].ndim == 2]
    assert not any(torch.equal(first[key], other[key]) for key in matrices)
    assert len({tuple(first[key].flatten()[:16].tolist()) for key in matrices}) == len(matrices)


def test_a_large_matrix_is_gaussian_and_never_repeats():
    weight = Weight("transformer", "proj.weight", (1025, 2049))
    pieces = [bytes(piece) for piece in generate(weight, seed=0)]
    assert len(set(pieces)) == len(pieces) > 2
    values = torch.frombuffer(bytearray(b"".join(pieces)), dtype=torch.bfloat16)
    unit = values.view(weight.shape).double() * 2049**0.5
    assert [(unit**power).mean() for power in (1, 2, 4)] == pytest.approx([0, 1, 3], abs=0.03)


@pytest.mark.parametrize(
    ("name", "blocks", "message"),
    [
        ("sdxl", None, "choose from wan-tiny"),
        ("wan", 0, "1 to 256 blocks"),
        ("flux", 1, "2 to 256 blocks"),
        ("wan", 10**9, "1 to 256 blocks"),
    ],
)
def test_bad_requests_are_refused(name, blocks, message, tmp_path):
    with pytest.raises(ChunkFlowError, match=message):
        write_model(name, tmp_path / "model", blocks=blocks)
    assert not files(tmp_path)


def test_a_small_disk_is_refused_with_the_size_needed(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=MIB))
    with pytest.raises(ChunkFlowError, match=r"needs 3\d\.\d+MiB.* 1MiB free"):
        write_model("wan-tiny", tmp_path / "new" / "model")
    assert not files(tmp_path)


def test_existing_files_are_never_touched(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write_model("wan-tiny", tmp_path / "model", blocks=1)
    before = files(tmp_path)
    write_model("wan-tiny", tmp_path / "model", blocks=1)
    for folder, message in [
        (tmp_path, "is not empty"),
        (tmp_path / "model", r"already holds wan-tiny \(1 block"),
        (tmp_path / "notes.txt", "is a file"),
        (tmp_path / "notes.txt" / "model", "cannot write"),
    ]:
        with pytest.raises(ChunkFlowError, match=message):
            write_model("wan-tiny", folder)
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "full"), ChunkFlowError)],
)
def test_an_interrupted_write_leaves_nothing(failure, raised, tmp_path, monkeypatch):
    folder = tmp_path / "model"

    def fail(weight, seed):
        # What a kill would leave at this moment.
        assert [path.name for path in folder.iterdir()] == [staging.STAGING]
        raise failure

    monkeypatch.setattr(shards, "generate", fail)
    with pytest.raises(raised):
        write_model("wan-tiny", folder)
    assert not files(tmp_path)


def test_a_killed_write_is_replaced_but_a_running_one_is_not(tmp_path):
    with (
        pytest.raises(ChunkFlowError, match="another process"),
        staging.staged(tmp_path),
    ):
        write_model("wan-tiny", tmp_path)
    (tmp_path / staging.STAGING / "stale").mkdir(parents=True)
    write_model("wan-tiny", tmp_path, blocks=1)
    assert read_manifest(tmp_path).blocks == 1
    assert not list(tmp_path.rglob("stale"))


def test_manifest(tmp_path):
    assert read_manifest(tmp_path) is None
    write_model("wan", tmp_path, seed=7)
    expected = Manifest("wan-tiny", MODELS["wan-tiny"].model_id, 4, 7, True)
    assert read_manifest(tmp_path) == expected
    for text, message in [(json.dumps({"version": 0}), "another version"), ("[", "damaged")]:
        (tmp_path / MANIFEST_FILE).write_text(text)
        with pytest.raises(ChunkFlowError, match=message):
            read_manifest(tmp_path)


def test_a_folder_with_the_first_manifest_is_kept(tmp_path):
    write_model("wan", tmp_path)
    fields = {"name": "wan-tiny", "model_id": "Wan2.1-T2V-1.3B-Diffusers", "blocks": 4, "seed": 0}
    (tmp_path / MANIFEST_FILE).write_text(
        json.dumps({"version": 1, **fields, "small_encoders": True})
    )
    before = files(tmp_path)
    write_model("wan", tmp_path)
    with pytest.raises(ChunkFlowError, match="already holds"):
        write_model("wan", tmp_path, fp32=True)
    assert files(tmp_path) == before


def test_fp32_files_hold_the_same_values(tmp_path):
    write_model("wan", tmp_path / "bf16", blocks=1)
    assert chunkflow_model("wan", str(tmp_path / "fp32"), "--blocks=1", "--fp32") == 0
    narrow, wide = tensors(tmp_path / "bf16"), tensors(tmp_path / "fp32")
    assert narrow.keys() == wide.keys() and {t.dtype for t in wide.values()} == {torch.float32}
    assert all(torch.equal(narrow[key].float(), wide[key]) for key in narrow)


def test_the_command_prints_how_to_serve(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = MODELS["wan-tiny"]
    for argv, folder, flags, opening in [
        ([], model.default_folder, [], "Writing"),
        ([], model.default_folder, [], f"{model.default_folder} already holds"),
        (["my model"], "my model", ["--model-id", model.model_id], "Writing"),
    ]:
        assert chunkflow_model("WAN", *argv, "--blocks", "1") == 0
        out = capsys.readouterr().out
        assert out.startswith(opening) and "weights are random" in out
        serve = ["sglang", "serve", "--model-path", str(tmp_path / folder), *flags, "--chunkflow"]
        assert shlex.split(out.splitlines()[-1]) == serve


def test_the_command_starts_without_torch():
    code = "import sys, sglang_chunkflow.cli.model; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
