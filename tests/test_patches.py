"""The optional patches apply to the installed SGLang, and each removes its fault.

The tests run this file as a script twice, against SGLang as installed and against a patched
copy. The script imports SGLang once and forks for each check, because plugin hooks and process
groups can be set up only once in a process.
"""

import contextlib
import importlib
import importlib.util
import io
import json
import multiprocessing
import os
import re
import shutil
import socket
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

PATCHES = sorted((Path(__file__).parents[1] / "patches").glob("*.patch"))
RUNTIME = "sglang.multimodal_gen.runtime"
WIDTH = 32
PLUGIN = f"""
from {RUNTIME}.platforms.plugins import plugin_hook

def register():
    @plugin_hook("{RUNTIME}.server_args.server_args.ServerArgs.add_cli_args")
    def add_flag(parser, *_):
        parser.add_argument("--throwaway-flag")
        return parser
"""

# Check: (what it gives on stock SGLang, what it gives with the patches). A check that raises
# gives the exception's name.
EXPECTED = {
    "0001 generate": (None, "7"),
    "0001 generate --help": (False, True),
    "0001 serve --help": (False, True),
    "0002 released weight": (
        {"shape": [1], "bytes": 2, "placeholder": True, "fuses_gelu": False},
        {"shape": [2 * WIDTH, WIDTH], "bytes": 2, "placeholder": True, "fuses_gelu": True},
    ),
    "0002 cast outside the DiT group stays small": (True, True),
    "0002 LoRA merges, unmerges and commits": ([True, True, False], [True, True, True]),
    "0003 fused QKV": ({"resident": True, "streamed": False}, {"resident": True, "streamed": True}),
    "0004 scale and shift": ("ImportError", True),
    "0004 norm": ("AttributeError", True),
    "0004 residual norm": ("AttributeError", True),
    "0005 offload without a GPU": ("disabled", True),
    "0006 rendezvous": ("DistNetworkError", ["127.0.0.1"]),
}


def installed_sglang():
    spec = importlib.util.find_spec("sglang")
    if spec is None:
        pytest.skip("needs SGLang")
    return Path(spec.origin).parent


def mirror(source, target, copied):
    """Copy the files in `copied` and symlink the rest, which `git apply` never writes through."""
    if source in copied:
        shutil.copyfile(source, target)
    elif any(source in file.parents for file in copied):
        target.mkdir(parents=True)
        for child in source.iterdir():
            if child.name != "__pycache__":
                mirror(child, target / child.name, copied)
    else:
        target.symlink_to(source)


def patched_copy(root, patches):
    """Apply `patches` to a copy of SGLang under `root`; return the folder to import it from."""
    package = installed_sglang()
    text = "".join(patch.read_text() for patch in patches)
    names = re.findall(r"^--- a/python/sglang/(\S+)$", text, re.MULTILINE)
    before = {package / name: (package / name).read_bytes() for name in names}
    mirror(package, root / "python" / "sglang", before)
    # Inside another repository, `git apply` would skip these paths and still succeed.
    env = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    env["GIT_CEILING_DIRECTORIES"] = str(root.parent)
    subprocess.run(["git", "apply", "--whitespace=error", *patches], cwd=root, env=env, check=True)
    for file, content in before.items():
        assert file.read_bytes() == content
        assert (root / "python" / file.relative_to(package.parent)).read_bytes() != content
    return root / "python"


def observe(folder, import_from):
    """Run every check in a new process that imports SGLang from `import_from`."""
    metadata = folder / "throwaway-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: throwaway\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        "[sglang.multimodal_gen.plugins]\nthrowaway = throwaway:register\n"
    )
    (folder / "throwaway.py").write_text(PLUGIN)
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(import_from), str(folder)]),
        "PYTHONDONTWRITEBYTECODE": "1",  # the copy links into the installed package
        "SGLANG_PLUGINS": "throwaway",
        "SGLANG_DIFFUSION_PLATFORM_OVERRIDE": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }
    subprocess.run([sys.executable, __file__], cwd=folder, env=env, check=True, timeout=300)
    return {name: json.loads((folder / f"{name}.json").read_text()) for name in EXPECTED}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return observe(tmp_path_factory.mktemp("stock"), installed_sglang().parent)


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patched")
    return observe(folder, patched_copy(folder, PATCHES))


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.stem)
def test_patch_applies_alone(patch, tmp_path):
    patched_copy(tmp_path, [patch])


def test_every_patch_is_checked_and_listed():
    assert {patch.name[:4] for patch in PATCHES} == {name[:4] for name in EXPECTED}
    readme = (PATCHES[0].parent / "README.md").read_text()
    assert [patch.name for patch in PATCHES if patch.name not in readme] == []


@pytest.mark.parametrize("check", EXPECTED)
def test_stock(check, stock):
    assert stock[check]["result"] == EXPECTED[check][0], stock[check]["traceback"]


@pytest.mark.parametrize("check", EXPECTED)
def test_patched(check, patched):
    assert patched[check]["result"] == EXPECTED[check][1], patched[check]["traceback"]


# Everything below runs in the script, so that pytest's own process never imports SGLang.


def runtime(module):
    return importlib.import_module(f"{RUNTIME}.{module}")


def layerwise():
    return runtime("managers.memory_managers.layerwise_offload")


def sglang_command(*arguments):
    from sglang.cli.main import main

    sys.argv = ["sglang", *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main()
    return output.getvalue()


def help_lists_flag(command):
    text = sglang_command(command, "--help")
    assert "--dit-layerwise-offload" in text
    return "--throwaway-flag" in text


def generate_parses_flag():
    Path("model").mkdir()
    Path("model/model_index.json").write_text(
        json.dumps({"_class_name": "WanPipeline", "_diffusers_version": "0.37.0"})
    )
    with mock.patch.object(runtime("entrypoints.cli.generate"), "generate_cmd") as generate:
        sglang_command("generate", "--model-path", "model", "--throwaway-flag", "7")
    return getattr(generate.call_args.args[0], "throwaway_flag", None)


def wan_model(dit_group=True):
    """Three small Wan blocks with random weights, resident."""
    import torch

    runtime("server_args").set_global_server_args(
        mock.Mock(attention_backend=None, attention_backend_config=None, kv_gather_degree=1)
    )
    runtime("distributed").maybe_init_distributed_environment_and_model_parallel(
        tp_size=1, sp_size=1, distributed_init_method=f"file://{Path.cwd()}/store-{os.getpid()}"
    )

    class Model(torch.nn.Module, layerwise().LayerwiseOffloadableModuleMixin):
        layer_names = ("blocks",)
        layerwise_offload_dit_group_enabled = dit_group

    model = Model()
    make_block = partial(
        runtime("models.dits.wanvideo").WanTransformerBlock,
        cross_attn_norm=True,
        supported_attention_backends={runtime("platforms").AttentionBackendEnum.TORCH_SDPA},
    )
    model.blocks = torch.nn.ModuleList(make_block(WIDTH, 2 * WIDTH, 2) for _ in range(3))
    for parameter in model.to(torch.bfloat16).parameters():
        parameter.requires_grad_(False).normal_()
    for block in model.blocks:
        block.fuse_qkv_weights()
    return model


def offload(model):
    """Offload `model` with torch.cpu posing as the accelerator, which stock SGLang accepts."""
    import torch

    torch.get_device_module = lambda device=None: torch.cpu
    torch.cpu.current_device = lambda: None  # with an index, `.to(device)` copies every tensor
    manager = layerwise().LayerwiseOffloadManager(
        model, layers_attr_str="blocks", num_layers=3, enabled=True, pin_cpu_memory=False
    )
    model.layerwise_offload_managers = [manager]
    manager.release_all()
    return manager


def released_weight():
    from sglang.kernels.ops.diffusion.sites.fused_linear_gelu_site import can_use_linear_gelu_static

    model = wan_model()
    linear = model.blocks[1].ffn.fc_in
    assert can_use_linear_gelu_static(linear)
    assert not layerwise().is_offload_placeholder(linear.weight)
    offload(model)
    return {
        "shape": linear.weight.shape,
        "bytes": linear.weight.untyped_storage().nbytes(),
        "placeholder": layerwise().is_offload_placeholder(linear.weight),
        "fuses_gelu": can_use_linear_gelu_static(linear),
    }


def cast_stays_small():
    model = wan_model(dit_group=False)
    offload(model)
    return all(weight.untyped_storage().nbytes() == 4 for weight in model.float().parameters())


def lora_on_released_weight():
    import torch

    model = wan_model()
    linear = model.blocks[1].to_q
    base = linear.weight.clone()
    manager = offload(model)
    lora = runtime("layers.lora.linear").wrap_with_lora_layer(linear, lora_rank=1, lora_alpha=1)
    weights = dict(layerwise().iter_materialized_weights(model))
    pipeline = runtime("pipelines_core.lora.pipeline").LoRAPipeline
    pipeline._bind_lora_offload_view(None, model, "blocks.1.to_q", lora, weights)

    def loads_as(expected):
        manager.prefetch_layer(1)
        equal = torch.equal(linear.weight, expected)
        manager.release_all()
        return equal

    merge = partial(lora.set_lora_weights, torch.ones(1, WIDTH), torch.ones(WIDTH, 1))
    merge()
    merged = loads_as(base + 1)
    lora.unmerge_lora_weights()
    unmerged = loads_as(base)
    merge(clear_existing=True)
    lora.commit_merged_as_base()
    return [merged, unmerged, torch.equal(lora.cpu_weight, base + 1)]


def fused_qkv():
    import torch

    model = wan_model()
    block = model.blocks[1]
    layers = (block.to_q, block.to_k, block.to_v)
    expected = [
        torch.cat([getattr(layer, part) for layer in layers]) for part in ("weight", "bias")
    ]

    def fuses():
        fused = block._fused_qkv(block.to_q.weight.device)
        return fused is not None and all(map(torch.equal, fused, expected))

    resident = fuses()
    manager = offload(model)
    assert not fuses()
    manager.prefetch_layer(1)
    return {"resident": resident, "streamed": fuses()}


def cpu_kernel_is_right(kernel):
    import torch

    norms = runtime("layers.layernorm")
    torch.manual_seed(0)
    x, residual = torch.randn(2, 2, 4, WIDTH)
    gate, shift, scale = torch.randn(3, 2, 1, WIDTH)
    normalize = partial(torch.nn.functional.layer_norm, normalized_shape=[WIDTH], eps=1e-6)
    if kernel == "scale and shift":
        output, unscaled = norms.fuse_scale_shift_kernel(x, scale, shift), x
    elif kernel == "norm":
        output, unscaled = norms.LayerNormScaleShift(WIDTH)(x, shift, scale), normalize(x)
    else:
        output, _ = norms.ScaleResidualLayerNormScaleShift(WIDTH)(residual, x, gate, shift, scale)
        unscaled = normalize(residual + x * gate)
    return torch.allclose(output, unscaled * (1 + scale) + shift, atol=1e-5)


def offload_without_gpu():
    import torch

    class Model(torch.nn.Module, layerwise().LayerwiseOffloadableModuleMixin):
        layer_names = ("blocks",)

    model = Model()
    model.blocks = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(3)))
    x = torch.randn(2, WIDTH)
    expected = model.blocks(x)
    server_args = SimpleNamespace(
        performance_mode="manual",
        pin_cpu_memory=True,
        layerwise_tuning_for=lambda *_, **__: (1, 0, "leading", "forward"),
    )
    model.configure_layerwise_offload(server_args)
    if not layerwise().is_layerwise_offloaded_module(model):
        return "disabled"
    assert layerwise().is_offload_placeholder(model.blocks[2].weight)
    return all(torch.equal(model.blocks(x), expected) for _ in range(2))


def rendezvous_addresses():
    """Where the store listens, while this process holds its port on a second loopback address.

    A store that asks for every interface collides with that socket and fails, so the fault shows
    without opening a port to the network.
    """
    import psutil

    with socket.socket() as blocker:
        blocker.bind(("127.0.0.2", 0))
        port = blocker.getsockname()[1]
        runtime("distributed").init_distributed_environment(
            distributed_init_method=f"tcp://127.0.0.1:{port}", timeout=30
        )
        return [
            connection.laddr.ip
            for connection in psutil.Process().net_connections()
            if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port
        ]


CHECKS = {
    "0001 generate": generate_parses_flag,
    "0001 generate --help": partial(help_lists_flag, "generate"),
    "0001 serve --help": partial(help_lists_flag, "serve"),
    "0002 released weight": released_weight,
    "0002 cast outside the DiT group stays small": cast_stays_small,
    "0002 LoRA merges, unmerges and commits": lora_on_released_weight,
    "0003 fused QKV": fused_qkv,
    "0004 scale and shift": partial(cpu_kernel_is_right, "scale and shift"),
    "0004 norm": partial(cpu_kernel_is_right, "norm"),
    "0004 residual norm": partial(cpu_kernel_is_right, "residual norm"),
    "0005 offload without a GPU": offload_without_gpu,
    "0006 rendezvous": rendezvous_addresses,
}


def record(name):
    try:
        report = {"result": CHECKS[name](), "traceback": None}
    except Exception as error:
        report = {"result": type(error).__name__, "traceback": traceback.format_exc()}
    Path(f"{name}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    for module in ("entrypoints.cli.generate", "entrypoints.cli.serve", "models.dits.wanvideo"):
        runtime(module)
    for name in CHECKS:
        process = multiprocessing.get_context("fork").Process(target=record, args=[name])
        process.start()
        process.join()
