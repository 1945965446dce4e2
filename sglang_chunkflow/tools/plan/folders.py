"""A model from a pipeline's folder, which may hold only its configs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.simulator import configs
from sglang_chunkflow.simulator.architecture import VALUE_BYTES, Dit
from sglang_chunkflow.simulator.configs import Config
from sglang_chunkflow.simulator.parts import Encoder, Parts
from sglang_chunkflow.simulator.scenario import Job
from sglang_chunkflow.tools.models.manifest import read_manifest
from sglang_chunkflow.tools.models.staging import INDEX_FILE
from sglang_chunkflow.tools.plan import components
from sglang_chunkflow.tools.plan.model import Model, published_bytes
from sglang_chunkflow.tools.plan.other_dit import other_dit
from sglang_chunkflow.tools.plan.presets import EDITS, PRESETS, Preset, find_preset
from sglang_chunkflow.tools.plan.shapes import (
    CONFIG_FILE,
    layout_of,
    read_shapes,
    reading,
    values_of,
    weight_files,
)

_TRANSFORMERS = ("transformer", "transformer_2")
# By `model_type`: the encoders that ChunkFlow streams itself, and the tokens that they take.
_STREAMED = {
    "t5": 512,
    "umt5": 512,
    "llama": 256,
    "qwen3": 512,
    "qwen2_5_vl": 128,
    "clip_text_model": 77,
    "clip_vision_model": 257,
}
_USUAL_TOKENS = 512


def read_folder(path: Path) -> Model:
    """`path` is the folder, its index, or its transformer's folder or config."""
    file = _transformer_config(path)
    is_pipeline = file.parent.name in _TRANSFORMERS
    pipeline = file.parent.parent if is_pipeline else file.parent
    index = _optional_config(pipeline / INDEX_FILE)
    manifest = read_manifest(pipeline) if is_pipeline else None
    flags: tuple[str, ...] = ("--model-path", str(pipeline) if is_pipeline else "MODEL")
    flags += ("--model-id", manifest.model_id) if manifest else ()

    class_name, dit = _read_dit(file, pipeline, index)
    dit = replace(dit, transformers=_count_transformers(pipeline, index))
    if dit.has_fp32_files and (stored := weight_files(file.parent)):
        share = sum(f.stat().st_size for f in stored) / (dit.fixed_bytes + dit.block_bytes)
        dit = replace(dit, has_16_bit_files=share < 1.5)  # FP32 would take twice as much.
    name = manifest.model_id if manifest else pipeline.name
    like = _nearest_preset(class_name, dit, index, name)
    if like:
        dit = replace(dit, **{**like.more, "transformers": dit.transformers})
    folders = _components(pipeline, index or {})
    parts, warnings = _read_parts(folders, dit)
    job = like.job if like else _guessed_job(dit)
    warnings += _of_a_lone_expert(pipeline, dit, index) + _of_another_family(class_name, dit, job)
    if dit.takes_images and not find_preset(name):
        warnings.append(
            "SGLang may take this folder for Wan2.1's 480P model, and scale frames down to the "
            "area of 832x480. For larger ones, serve it with its --model-id."
        )
    files = [weight_files(folder) for folder in {file.parent, *folders}]
    nbytes = sum(file.stat().st_size for found in files for file in found)
    nbytes = nbytes if all(files) else published_bytes(dit, parts)
    return Model(str(path), dit, parts, job, flags, nbytes, tuple(warnings))


def _transformer_config(path: Path) -> Path:
    folder = path if path.is_dir() else path.parent
    places = [folder / "transformer" / CONFIG_FILE, folder / CONFIG_FILE]
    named = [] if path.is_dir() or path.name == INDEX_FILE else [path]
    if file := next((place for place in named or places if place.is_file()), None):
        return file
    raise ChunkFlowError(f"{path} holds neither transformer/config.json nor config.json.")


def _optional_config(file: Path) -> Config | None:
    if not file.is_file():
        return None
    with reading(file) as config:
        return config


def _components(pipeline: Path, index: Config) -> list[Path]:
    """Without an index, its subfolders may be anything, so only the usual names count."""
    folders = sorted(file.parent for file in pipeline.glob(f"*/{CONFIG_FILE}"))
    usual = ("transformer", "text_encoder", "image_encoder", "vae")
    return [f for f in folders if f.name in index or f.name.startswith(usual)]


def _read_dit(file: Path, pipeline: Path, index: Config | None) -> tuple[str, Dit]:
    with reading(file) as config:
        name = config.get("_class_name")
        if not isinstance(name, str):
            raise ChunkFlowError("it has no _class_name; use the transformer's own config.json")
        if name in configs.READERS:
            return name, configs.read_config(name, config)
        quantization = configs.read_quantization(config)
        if (vae := _optional_config(pipeline / "vae" / CONFIG_FILE)) is None:
            raise ChunkFlowError(
                f"{name} is sized from its whole pipeline, and there is no vae/{CONFIG_FILE}; "
                "download every component's config"
            )
        names = name, str((index or {}).get("_class_name"))
        dit = other_dit(config, read_shapes(file.parent, config), vae, names)
        return name, replace(dit, quantization=quantization)


def _count_transformers(pipeline: Path, index: Config | None) -> int:
    # Wan2.2 5B lists a second one too, as [null, null].
    listed = (index or {}).get(_TRANSFORMERS[1])
    has_folder = (pipeline / _TRANSFORMERS[1] / CONFIG_FILE).is_file()
    return 2 if has_folder or (isinstance(listed, list) and any(listed)) else 1


def _nearest_preset(class_name: str, dit: Dit, index: Config | None, name: str) -> Preset | None:
    """Its default request is the folder's too. SGLang also goes by the folder's name."""
    family = [preset for preset in PRESETS.values() if preset.class_name == class_name]
    if (named := PRESETS.get(find_preset(name) or "")) in family:
        return named
    edit = EDITS.get(str((index or {}).get("_class_name")), {})

    def likeness(preset: Preset) -> tuple[bool, ...]:
        other = preset.dit
        is_same_edit = edit.items() <= preset.more.items() and bool(edit) == bool(
            other.input_tokens
        )
        fields = ("side", "takes_images", "image_tokens", "transformers")
        return is_same_edit, *(getattr(other, field) == getattr(dit, field) for field in fields)

    if (nearest := max(family, key=likeness, default=None)) is None:
        return None
    # `--model-id` may lift it, and a plan for smaller frames would then not hold.
    return replace(nearest, more={k: v for k, v in nearest.more.items() if k != "max_frame_pixels"})


def _guessed_job(dit: Dit) -> Job:
    job = Job(832, 480, dit.frames(dit.latent_frames(81))) if dit.is_video else Job(1024, 1024)
    return replace(job, branches=1 + dit.is_guided)


def _encoders(folder: Path, config: Config, *, is_fp16: bool) -> Iterator[Encoder]:
    """One for each list of layers, such as a language model's and a vision tower's."""
    kind = str(config.get("model_type"))
    lists, outer_values = layout_of(read_shapes(folder, config))
    # One without any list still has its weights.
    for layers in lists or [[{}]]:
        yield Encoder(
            len(layers),
            sum(map(values_of, layers)) // len(layers),
            outer_values,
            _STREAMED.get(kind, _USUAL_TOKENS),
            is_outer_on_host=kind == "umt5",
            is_streamed_by_us=kind in _STREAMED and bool(lists),
            is_fp16=is_fp16,
        )
        outer_values = 0


def _sized_parts(folders: list[Path], dit: Dit, usual: Parts | None) -> Parts:
    encoders: list[Encoder] = []
    vae, other_bytes = usual.vae if usual else components.FLUX_VAE, 0
    # SGLang sets the precision by the family, whatever the files hold.
    is_fp16 = usual is not None and usual.encoders[0].is_fp16
    for folder in folders:
        with reading(folder / CONFIG_FILE) as config:
            if "encoder" in folder.name:
                encoders += _encoders(folder, config, is_fp16=is_fp16)
            elif folder.name != "vae":
                other_bytes += VALUE_BYTES * values_of(read_shapes(folder, config))
            elif usual is None:
                like = components.HUNYUAN_VAE if dit.is_video else components.FLUX_VAE
                nbytes = VALUE_BYTES * values_of(read_shapes(folder, config))
                vae = components.VAES.get(str(config.get("_class_name")), like)
                vae = replace(vae, weight_bytes=nbytes, cache=None)
    return replace(usual or Parts(), encoders=tuple(encoders), vae=vae, other_bytes=other_bytes)


def _read_parts(folders: list[Path], dit: Dit) -> tuple[Parts, list[str]]:
    folders = [folder for folder in folders if folder.name not in _TRANSFORMERS]
    has_encoder = any("encoder" in folder.name for folder in folders)
    if dit.family == "other":
        lacking = ["The folder has no text encoder's config, so none is counted."]
        return _sized_parts(folders, dit, None), lacking * (not has_encoder)
    usual, why = components.usual_parts(dit), "The folder has no text encoder's config."
    if has_encoder:
        try:
            return _sized_parts(folders, dit, usual), []
        except ChunkFlowError as error:
            why = str(error)
    return usual, [f"{why} The encoders are taken to be the family's usual ones."]


def _of_a_lone_expert(pipeline: Path, dit: Dit, index: Config | None) -> list[str]:
    is_that_size = dit.blocks == PRESETS["wan-14b"].dit.blocks
    return [
        "All of this counts one transformer, as Wan2.1 has. Wan2.2 A14B has two of this size, "
        f"which may not fit. To count both, put its {INDEX_FILE} in {pipeline}."
    ] * (is_that_size and index is None and dit.transformers == 1)


def _of_another_family(class_name: str, dit: Dit, job: Job) -> list[str]:
    guidance = "with" if job.branches > 1 else "no"
    return [
        f"{class_name} has no cost model of its own. Its weights are counted, but its work and "
        f"activations are rough guesses, as is its default request ({job}, {job.steps} steps, "
        f"{guidance} guidance). Give --size, --steps and --guidance, and check with `chunkflow ab`."
    ] * (dit.family == "other")
