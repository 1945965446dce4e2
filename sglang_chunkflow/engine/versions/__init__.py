"""The releases of SGLang that ChunkFlow supports: its two newest, with one module for each.

Importing this package imports neither SGLang nor a release's module.
"""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any, Protocol

from sglang_chunkflow.errors import ChunkFlowError

SUPPORTED = ("0.5.23", "1.0.1")
INSTALL = f"pip install 'sglang[diffusion]>={SUPPORTED[0]},<={SUPPORTED[-1]}'"


class Release(Protocol):
    """What a release's module provides."""

    # Its own rows for the tables of these names in `targets.py`.
    SERVER: Mapping[str, str]
    STREAMING: Mapping[str, str]
    EXCHANGE: Mapping[str, str]
    RANKS: Mapping[str, str]
    CPU: Mapping[str, str]

    def check_arguments(self, server_args: Any) -> None:
        """Refuses those of its own features that ChunkFlow cannot serve."""

    def available_host_bytes(self, pool_bytes: int) -> int:
        """What may still be allocated, while the ranks' shared pool holds `pool_bytes`."""

    def may_fuse_qkv(self) -> bool:
        """Whether Wan may project Q, K and V in one GEMM for the running request."""

    def was_cancelled(self, outcome: object) -> bool:
        """`outcome` is what a request returned or raised."""

    def check_exchange(self) -> None:
        """Refuses the running request if it wants an exchange that a strategy has replaced."""


def module_of(version: str) -> Release:
    return import_module(f"{__name__}.v{version.replace('.', '_')}")


@cache
def installed() -> str:
    """The supported release that the installed SGLang is."""
    from sglang.version import __version__

    if (version := __version__.partition("+")[0]) in SUPPORTED:
        return version
    raise ChunkFlowError(
        f"ChunkFlow supports SGLang {', '.join(SUPPORTED)}, and this is {__version__}. "
        f"Run {INSTALL}, or leave out --chunkflow."
    )


@cache
def current() -> Release:
    return module_of(installed())
