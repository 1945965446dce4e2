"""The optional patches apply to the newest SGLang, and each removes its fault.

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
from support import ROOT, script_path
from support.releases import only_on

pytestmark = [only_on("1.0.1"), pytest.mark.xdist_group("patches")]

PATCHES = sorted((ROOT / "patches").glob("*.patch"))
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
    "0003 fused QKV": ({"resident": True, "streamed": False}, {"resident": True, "streamed": True}),
    "0005 offload without a GPU": ("disabled", True),
    "0006 rendezvous": ("DistNetworkError", ["127.0.0.1"]),
    "0006 one rank needs none": (1, 1),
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
        "PYTHONPATH": os.pathsep.join([str(import_from), str(folder), script_path()]),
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


def wan_model():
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


def ranks_without_rendezvous():
    runtime("distributed").init_distributed_environment(distributed_init_method=None)
    return runtime("distributed").get_world_size()


CHECKS = {
    "0001 generate": generate_parses_flag,
    "0001 generate --help": partial(help_lists_flag, "generate"),
    "0001 serve --help": partial(help_lists_flag, "serve"),
    "0003 fused QKV": fused_qkv,
    "0005 offload without a GPU": offload_without_gpu,
    "0006 rendezvous": rendezvous_addresses,
    "0006 one rank needs none": ranks_without_rendezvous,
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
