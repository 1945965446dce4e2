"""The shapes of a component's weights: from its files' headers, or else from its config."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import msgspec

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.files import MAX_CONFIG_BYTES, read_json
from sglang_chunkflow.simulator.configs import MAX_DEPTH, Config
from sglang_chunkflow.units import MIB

Shapes = dict[str, tuple[int, ...]]

CONFIG_FILE = "config.json"
_MAX_HEADER_BYTES = 100 * MIB
_SHARD = re.compile(r"-\d+-of-(\d+)")
_BLOCK = re.compile(r"(.+?)\.(\d+)\.(.+)")
# A numbered list with less of the weights than this is some small MLP's.
_LEAST_LIST_SHARE = 0.05


class _Tensor(msgspec.Struct):
    """An entry of a safetensors header."""

    shape: tuple[int, ...] = ()


class Layout(NamedTuple):
    """A network's lists of blocks, and the number of values outside them."""

    lists: list[list[Shapes]]
    outer_values: int


@contextmanager
def reading(file: Path) -> Iterator[Config]:
    """An error in the file, or in what the block makes of it, names the file."""
    try:
        yield read_json(file, MAX_CONFIG_BYTES)
    except OSError as error:
        raise ChunkFlowError(f"Cannot read {file}: {error.strerror}.") from None
    except ValueError as error:
        raise ChunkFlowError(f"Cannot plan from {file}: {error}.") from None


def values_of(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def weight_files(folder: Path) -> list[Path]:
    """None, unless every shard is there."""
    files = sorted(file for file in folder.glob("*.safetensors") if file.is_file())
    counts = [int(match[1]) for file in files if (match := _SHARD.search(file.name))]
    return files if len(files) >= max(counts, default=0) else []


def _header(file: Path) -> Shapes:
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        try:
            entries = json.loads(stream.read(length if length <= _MAX_HEADER_BYTES else 0))
            entries.pop("__metadata__", None)
            tensors = msgspec.convert(entries, dict[str, _Tensor])
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise ChunkFlowError(f"{file.name} is damaged; download it again") from None
    return {name: tensor.shape for name, tensor in tensors.items()}


def _check_depths(config: Config) -> None:
    """Or a mistyped count would be built for hours."""
    for key, value in config.items():
        if isinstance(value, dict):
            _check_depths(value)
        elif re.search("layers|depth|blocks", key) and isinstance(value, int) and value > MAX_DEPTH:
            raise ChunkFlowError(f"{key} must be at most {MAX_DEPTH}, not {value}")


def read_shapes(folder: Path, config: Config) -> Shapes:
    if files := weight_files(folder):
        return {name: shape for file in files for name, shape in _header(file).items()}
    if not all(map(find_spec, ("torch", "diffusers", "transformers"))):
        raise ChunkFlowError("sizing it takes its safetensors files, or diffusers and transformers")
    _check_depths(config)
    from sglang_chunkflow.tools.plan.meta_device import build_shapes

    return build_shapes(config)


def layout_of(shapes: Shapes) -> Layout:
    numbered: dict[str, dict[int, Shapes]] = defaultdict(lambda: defaultdict(dict))
    for name, shape in shapes.items():
        if match := _BLOCK.fullmatch(name):
            numbered[match[1]][int(match[2])][match[3]] = shape
    total = values_of(shapes)
    lists = [[blocks[n] for n in sorted(blocks)] for blocks in numbered.values()]
    lists = [
        blocks
        for blocks in lists
        if sum(map(values_of, blocks)) >= _LEAST_LIST_SHARE * total and len(blocks[0]) > 2
    ]
    return Layout(lists, total - sum(values_of(block) for blocks in lists for block in blocks))
