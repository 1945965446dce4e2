"""The pool's files that one rank uses, in a memory file that the other ranks read.

The file is a log of changes, so a block costs its readers the same however many there are. Its
header is two numbers: the descriptor of the newest file that the rank made, and how often the log
has been written afresh. Each line after that sets or ends the use of one file.
"""

import os
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from sglang_chunkflow.store.memfd import Label, open_named

_NUMBER = struct.Struct("q")
_NEWEST_AT, _GENERATION_AT, _LINES_AT = 0, _NUMBER.size, 2 * _NUMBER.size
_NO_DESCRIPTOR = -1
# The log is written afresh once it has this many lines for each use.
_MOST_LINES_PER_USE = 4


class Use(NamedTuple):
    """A file that a rank has a lease on, its descriptor in that rank, and its content."""

    label: Label
    descriptor: int
    digest: str


# By the file's token. `None` ends a use.
Changes = Mapping[str, Use | None]

_encoder, _decoder = msgspec.json.Encoder(), msgspec.json.Decoder(tuple[str, Use | None])


class UsesWriter:
    """This rank's own log, in the empty file behind `descriptor`."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._uses: dict[str, Use] = {}
        self._generation = self._lines = 0
        self._end = _LINES_AT
        self.set_newest(_NO_DESCRIPTOR)
        self._start_afresh()

    def set_newest(self, descriptor: int) -> None:
        os.pwrite(self._descriptor, _NUMBER.pack(descriptor), _NEWEST_AT)

    def post(self, changes: Changes) -> None:
        """Under the lock that its readers take."""
        changes = {token: use for token, use in changes.items() if use != self._uses.get(token)}
        for token, use in changes.items():
            if use:
                self._uses[token] = use
            else:
                del self._uses[token]
        if self._lines + len(changes) > _MOST_LINES_PER_USE * len(self._uses):
            self._start_afresh()
        else:
            self._append(changes)

    def _start_afresh(self) -> None:
        self._generation, self._lines, self._end = self._generation + 1, 0, _LINES_AT
        os.pwrite(self._descriptor, _NUMBER.pack(self._generation), _GENERATION_AT)
        self._append(self._uses)
        os.ftruncate(self._descriptor, self._end)

    def _append(self, changes: Changes) -> None:
        self._end += os.pwrite(self._descriptor, _encoder.encode_lines(changes.items()), self._end)
        self._lines += len(changes)


class UsesReader:
    """What one rank uses, as of the last `refresh`. `link` leads to its log, which has `name`."""

    def __init__(self, link: Path, name: str) -> None:
        self._link, self._name = link, name
        self._uses: dict[str, Use] = {}
        self._tokens_by_digest: dict[str, set[str]] = {}
        self._generation, self._end = 0, _LINES_AT

    def __contains__(self, token: str) -> bool:
        return token in self._uses

    def refresh(self) -> bool:
        """Under the lock that its writer takes. False if there is no telling, as when it ended."""
        if (log := open_named(self._link, self._name)) is None:
            self._forget(generation=0)
            return False
        with log:
            (generation,) = _NUMBER.unpack(os.pread(log.fileno(), _NUMBER.size, _GENERATION_AT))
            if generation != self._generation:
                self._forget(generation)
            log.seek(self._end)
            lines = log.read()
        for token, use in _decoder.decode_lines(lines):
            self._set(token, use)
        self._end += len(lines)
        return True

    def files_with(self, digest: str) -> Iterator[tuple[Label, Path]]:
        """Each file with this content, and a link to it."""
        for token in self._tokens_by_digest.get(digest, ()):
            use = self._uses[token]
            yield use.label, self._link_to(use.descriptor)

    def newest_file(self) -> Path | None:
        """A link to the last file that the rank made, if it still has it. It takes no lock."""
        if (log := open_named(self._link, self._name)) is None:
            return None
        with log:
            (descriptor,) = _NUMBER.unpack(os.pread(log.fileno(), _NUMBER.size, _NEWEST_AT))
        return None if descriptor == _NO_DESCRIPTOR else self._link_to(descriptor)

    def _link_to(self, descriptor: int) -> Path:
        return self._link.with_name(str(descriptor))

    def _forget(self, generation: int) -> None:
        self._uses, self._tokens_by_digest = {}, {}
        self._generation, self._end = generation, _LINES_AT

    def _set(self, token: str, use: Use | None) -> None:
        if old := self._uses.pop(token, None):
            self._tokens_by_digest[old.digest].remove(token)
        if use:
            self._uses[token] = use
            self._tokens_by_digest.setdefault(use.digest, set()).add(token)
