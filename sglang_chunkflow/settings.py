"""What the user asked for, from the command line, a config file or the Python API."""

import argparse
import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.units import KIB, format_size, parse_size

SWITCH = "chunkflow"
MIN_CHUNK_BYTES = 64 * KIB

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


def _parse_switch(text: str) -> bool:
    if text not in _WORDS:
        raise ChunkFlowError("expected on or off")
    return _WORDS[text]


def _parse_share(text: str) -> float:
    try:
        number = float(text.removesuffix("%").replace(",", "."))
    except ValueError:
        raise ChunkFlowError("expected a share from 0 to 1, such as 0.4 or 40%") from None
    share = number / 100 if text.endswith("%") else number
    if not 0 <= share <= 1:
        hint = f"; for a percentage write {text}%" if 1 < number <= 100 else ""
        raise ChunkFlowError(f"the share must be from 0 to 1{hint}")
    return share


def _parse_chunk_size(text: str) -> int:
    nbytes = parse_size(text)
    if nbytes < MIN_CHUNK_BYTES:
        raise ChunkFlowError(
            f"that is {nbytes} bytes, and the smallest chunk is {format_size(MIN_CHUNK_BYTES)}"
        )
    return nbytes


@dataclass(frozen=True)
class Option:
    key: str
    field: str
    parse: Callable[[str], Any]
    metavar: str
    help: str


OPTIONS = (
    Option(
        "chunkflow_resident",
        "resident",
        _parse_share,
        "SHARE",
        "share of block weights kept on the GPU: 0.4, 40%% or auto (default: as much as fits)",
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
    for option in OPTIONS:
        group.add_argument(
            flag_of(option.key), action=action, metavar=option.metavar, help=option.help
        )


def _canonical(key: object) -> str:
    return str(key).strip().lstrip("-").lower().replace("-", "_")


def is_our_key(key: object) -> bool:
    return _canonical(key).startswith(SWITCH)


def _parse(key: str, value: object, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(str(value).strip().lower())
    except ChunkFlowError as error:
        raise ChunkFlowError(f"{flag_of(key)} {value!r}: {error}.") from None


def read_settings(arguments: Mapping[str, object]) -> Settings | None:
    """The settings among a server's arguments, or `None` where ChunkFlow is off."""
    given = {_canonical(k): v for k, v in arguments.items() if is_our_key(k) and v is not None}
    known = [SWITCH, *(option.key for option in OPTIONS)]
    for key in sorted(given.keys() - known):
        nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
        raise ChunkFlowError(
            f"There is no option {key!r}. The nearest is {nearest}; `chunkflow flags` lists all."
        )
    fields = {
        option.field: _parse(option.key, given[option.key], option.parse)
        for option in OPTIONS
        if str(given.get(option.key, "auto")).strip().lower() != "auto"
    }
    if SWITCH in given:
        return Settings(**fields) if _parse(SWITCH, given[SWITCH], _parse_switch) else None
    if given:
        raise ChunkFlowError(f"{flag_of(min(given))} has no effect alone: add --chunkflow.")
    return None
