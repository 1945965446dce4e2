"""What the user asked for, from the command line, a config file or the Python API."""

import argparse
import difflib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sglang_chunkflow import exchange_settings
from sglang_chunkflow.errors import ChunkFlowError, parse_as, quoted
from sglang_chunkflow.exchange_settings import TOPOLOGY, V_MAJOR, ExchangeSettings
from sglang_chunkflow.files import parse_path
from sglang_chunkflow.units import KIB, MIB, format_size, parse_share, parse_size, parse_whole

SWITCH = "chunkflow"
MIN_CHUNK_BYTES = 64 * KIB
MAX_CONCURRENCY = 64

_WORDS = {
    **dict.fromkeys(("on", "true", "yes", "1"), True),
    **dict.fromkeys(("off", "false", "no", "0"), False),
}


@dataclass(frozen=True)
class Settings:
    """`None` stands for `auto` in every field."""

    resident: float | None = None
    memory: int | None = None
    chunk_size: int | None = None
    yielding: bool | None = None
    pack: bool | None = None
    lockstep: bool | None = None
    text_cache: bool | None = None
    shard: bool | None = None
    gpu_memory: int | None = None
    slicing: bool | None = None
    host_memory: int | None = None
    cache_dir: Path | None = None
    concurrency: int | None = None


def _parse_switch(text: str) -> bool:
    if text not in _WORDS:
        raise ChunkFlowError("expected on or off")
    return _WORDS[text]


def _parse_chunk_size(text: str) -> int:
    nbytes = parse_size(text)
    if nbytes < MIN_CHUNK_BYTES:
        raise ChunkFlowError(
            f"that is {nbytes} bytes, and the smallest chunk is {format_size(MIN_CHUNK_BYTES)}"
        )
    return nbytes


def _parse_cap(text: str) -> int:
    if (nbytes := parse_size(text)) < MIB:
        raise ChunkFlowError(f"that is only {format_size(nbytes)}; give a unit, as in 16GiB")
    return nbytes


def _parse_concurrency(text: str) -> int:
    if _WORDS.get(text) is False:
        return 1
    try:
        return parse_whole(text, 1, MAX_CONCURRENCY)
    except ChunkFlowError:
        expected = f"auto, or a number of requests from 1 to {MAX_CONCURRENCY}"
        raise ChunkFlowError(f"expected {expected}") from None


def parse_folder(text: str) -> Path:
    folder = parse_path(text).absolute()
    if os.path.isfile(folder):  # noqa: PTH113 (never raises)
        raise ChunkFlowError("expected a folder")
    return folder


@dataclass(frozen=True)
class Option:
    """One `--chunkflow-…` flag, which is also a config key."""

    key: str
    field: str
    parse: Callable[[str], Any]
    metavar: str
    help: str
    # The exchange strategy that it tunes.
    strategy: str | None = None


OPTIONS = (
    Option(
        "chunkflow_resident",
        "resident",
        parse_share,
        "SHARE",
        "share of block weights kept on the GPU: 0.4, 40%% or auto "
        "(default: auto, the least that is nearly as fast as any that fits)",
    ),
    Option(
        "chunkflow_memory",
        "memory",
        parse_size,
        "SIZE",
        "cap on GPU memory for DiT weights, buffers included: 12GiB, 12 GB or 12g "
        "(default: what is free)",
    ),
    Option(
        "chunkflow_gpu_memory",
        "gpu_memory",
        _parse_cap,
        "SIZE",
        "cap on all weights and activations of a rank on its GPU (default: what is free)",
    ),
    Option(
        "chunkflow_host_memory",
        "host_memory",
        _parse_cap,
        "SIZE",
        "cap on host memory for all weights, over this machine's ranks; the rest streams from "
        "disk (default: what is free, less 4GiB)",
    ),
    Option(
        "chunkflow_cache_dir",
        "cache_dir",
        parse_folder,
        "FOLDER",
        "where packed weights go when they exceed host memory (default: ~/.cache/chunkflow)",
    ),
    Option(
        "chunkflow_slice",
        "slicing",
        _parse_switch,
        "{auto,on,off}",
        "run activations in slices (default: auto, where a request would not fit otherwise)",
    ),
    Option(
        "chunkflow_concurrency",
        "concurrency",
        _parse_concurrency,
        "{auto,N}",
        "most requests that share each fetch (default: auto, as many as the link has time for)",
    ),
    Option(
        "chunkflow_chunk_size",
        "chunk_size",
        _parse_chunk_size,
        "SIZE",
        "bytes that a copy moves between gate checks, from 64KiB up (default: auto)",
    ),
    Option(
        "chunkflow_yield",
        "yielding",
        _parse_switch,
        "{auto,on,off}",
        "pause copies for collectives (default: auto, where that is faster)",
    ),
    Option(
        "chunkflow_pack",
        "pack",
        _parse_switch,
        "{auto,on,off}",
        "hold and send weights packed, without loss (default: auto, on if memory allows)",
    ),
    Option(
        "chunkflow_lockstep",
        "lockstep",
        _parse_switch,
        "{auto,on,off}",
        "guidance branches share each fetch (default: auto, where that is safe and faster)",
    ),
    Option(
        "chunkflow_text_cache",
        "text_cache",
        _parse_switch,
        "{auto,on,off}",
        "keep Wan's text keys and values through a request (default: auto, if memory allows)",
    ),
    Option(
        "chunkflow_shard",
        "shard",
        _parse_switch,
        "{auto,on,off}",
        "each of N sequence-parallel ranks fetches 1/N and gathers the rest "
        "(default: auto, which is off, as NCCL may deadlock on the gathers)",
    ),
)

# These need no --chunkflow. Their fields are those of `ExchangeSettings`.
EXCHANGE_OPTIONS = (
    Option(
        "chunkflow_exchange",
        "strategies",
        exchange_settings.parse_strategies,
        "LIST",
        "how Ulysses ranks exchange Q, K and V, with or without --chunkflow: any of v-first, "
        "topology and v-major, which is lossy (default: none)",
    ),
    Option(
        "chunkflow_topology_groups",
        "groups",
        exchange_settings.parse_groups,
        "GROUPS",
        "Ulysses ranks that fast links join: 0,1/2,3, 0-3/4-7 or a group size "
        "(default: auto, from the machine)",
        TOPOLOGY,
    ),
    Option(
        "chunkflow_v_major_skip",
        "skip",
        exchange_settings.parse_skip,
        "SHARE[..SHARE]",
        "share of tokens not sent, or its first and last value; 0 is exact (default: 0..1)",
        V_MAJOR,
    ),
    Option(
        "chunkflow_v_major_warmup",
        "warmup",
        exchange_settings.parse_warmup,
        "STEPS",
        "first steps that send every token: 5, or a share such as 10%% (default: 10%%)",
        V_MAJOR,
    ),
    Option(
        "chunkflow_v_major_refresh",
        "refresh",
        exchange_settings.parse_refresh,
        "STEPS",
        "send every token once in this many steps, or never (default: 10)",
        V_MAJOR,
    ),
)


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def add_flags(
    parser: argparse.ArgumentParser, action: str | type[argparse.Action] = "store"
) -> None:
    """Add the flags. Only those that the user gives appear in the parsed namespace."""
    group = parser.add_argument_group("ChunkFlow", argument_default=argparse.SUPPRESS)
    group.add_argument(
        flag_of(SWITCH),
        action=action,
        nargs="?",
        const=True,
        metavar="{on,off}",
        help="stream the DiT's weights with ChunkFlow; no other flag is needed",
    )
    for option in (*OPTIONS, *EXCHANGE_OPTIONS):
        group.add_argument(
            flag_of(option.key), action=action, metavar=option.metavar, help=option.help
        )


def _canonical(key: object) -> str:
    return str(key).strip().lstrip("-").lower().replace("-", "_")


def is_our_key(key: object) -> bool:
    """Misspelt ones too: SGLang ignores a key that it does not know, so we must refuse them."""
    if str(key).startswith(("_", "x-", "#", "//")):  # How configs hold comments and anchors.
        return False
    letters = re.sub(r"[^a-z]", "", str(key).lower())
    start = letters[: len(SWITCH)]
    return SWITCH in letters or bool(difflib.get_close_matches(start, [SWITCH], cutoff=0.85))


def from_config(config: Mapping[str, object]) -> dict[str, object]:
    """`chunkflow:` alone reads as `None`, which would pass for not having asked."""
    unset = {key for key, value in config.items() if value is None and _canonical(key) == SWITCH}
    return {**config, **dict.fromkeys(unset, "")}


def _parse(key: str, value: object, parse: Callable[[str], Any]) -> Any:
    keeps_case = parse is parse_folder
    return parse_as(
        flag_of(key), value, lambda text: parse((text if keeps_case else text.lower()).strip())
    )


def _given(arguments: Mapping[str, object]) -> dict[str, object]:
    given = {_canonical(key): value for key, value in arguments.items() if is_our_key(key)}
    known = [SWITCH, *(option.key for option in (*OPTIONS, *EXCHANGE_OPTIONS))]
    for key in sorted(given.keys() - known):
        nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
        raise ChunkFlowError(
            f"There is no option {quoted(key)}. The nearest is {nearest}; `chunkflow flags` "
            "lists all."
        )
    if given.get(SWITCH) == "":
        raise ChunkFlowError(
            f"{SWITCH} has no value. Write `{SWITCH}: true` in a config file, or --{SWITCH} alone."
        )
    return {key: value for key, value in given.items() if value is not None}


def _fields(given: Mapping[str, object], options: Sequence[Option]) -> dict[str, Any]:
    return {
        option.field: _parse(option.key, given[option.key], option.parse)
        for option in options
        if str(given.get(option.key, "auto")).strip().lower() != "auto"
    }


def read_exchange(arguments: Mapping[str, object]) -> ExchangeSettings | None:
    """The exchange's settings among a server's arguments, or `None` where it is SGLang's own."""
    given = _given(arguments)
    fields = _fields(given, EXCHANGE_OPTIONS)
    exchange = ExchangeSettings(**fields)
    if not exchange.strategies and "strategies" in fields:  # It turns a config file's off.
        return None
    for option in EXCHANGE_OPTIONS:
        if option.field in fields and option.strategy not in (None, *exchange.strategies):
            raise ChunkFlowError(
                f"{flag_of(option.key)} has no effect without {option.strategy} in "
                "--chunkflow-exchange. Add that, or leave it out."
            )
    return exchange if exchange.strategies else None


def read_settings(arguments: Mapping[str, object]) -> Settings | None:
    """The offload's settings among a server's arguments, or `None` where it is off."""
    given = _given(arguments)
    read_exchange(given)  # So that every caller refuses the same mistakes.
    fields = _fields(given, OPTIONS)
    if SWITCH in given:
        return Settings(**fields) if _parse(SWITCH, given[SWITCH], _parse_switch) else None
    if alone := given.keys() & {option.key for option in OPTIONS}:
        raise ChunkFlowError(f"{flag_of(min(alone))} has no effect alone: add --chunkflow.")
    return None
