"""Checks the config file among SGLang's flags, on which SGLang would end with a traceback."""

import argparse
import json
from collections.abc import Sequence

from sglang_chunkflow.errors import ChunkFlowError, parse_as
from sglang_chunkflow.files import MAX_CONFIG_BYTES, parse_path, read_limited


def check_config(server_flags: Sequence[str]) -> None:
    import yaml  # It comes with SGLang.

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", nargs="?")
    if not (given := parser.parse_known_args(server_flags)[0].config):
        return
    path = parse_as("--config", given, parse_path)
    if path.suffix not in (".json", ".yaml", ".yml"):
        raise ChunkFlowError(f"--config {path}: its name must end in .yaml, .yml or .json.")
    if path.is_fifo():  # It can be read only once.
        return
    try:
        content = read_limited(path, MAX_CONFIG_BYTES)
        config = (json.loads if path.suffix == ".json" else yaml.safe_load)(content)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1}: {vars(error)['problem']}" if mark else str(error)
        raise ChunkFlowError(f"--config {path}: {' '.join(cause.split())}. Correct it.") from None
    if config is not None and not isinstance(config, dict):
        raise ChunkFlowError(f"--config {path}: expected keys with values, as `chunkflow: true`.")
