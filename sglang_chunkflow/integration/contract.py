"""Fingerprints of the SGLang names that ChunkFlow hooks, reads or mirrors.

A name is `module:function`, `module:Class.member`, `module:Class` for its bases alone, or
`module:Class.*` for all of it. Its fingerprint covers the code that defines or assigns it, without
comments, docstrings and layout. Only source files are read, so nothing here imports SGLang.
"""

import ast
import hashlib
import json
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

# `None` stands for a name that a release lacks.
Fingerprints = dict[str, str | None]

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign)


def path_of(release: str) -> Path:
    return Path(__file__).with_name("versions") / f"v{release.replace('.', '_')}.json"


def recorded(release: str) -> Fingerprints:
    return json.loads(path_of(release).read_text())


def differing(release: str, source: "Source") -> list[str]:
    return [name for name, known in recorded(release).items() if source.fingerprint(name) != known]


class Source:
    """The source of one SGLang. `folder` is the one that holds its package."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._modules: dict[str, list[ast.stmt]] = {}

    def fingerprint(self, name: str) -> str | None:
        module, _, qualified = name.partition(":")
        outer, _, member = qualified.partition(".")
        found = self._definitions(module, outer)
        if member != "*":
            found = _members(found, member) if member else list(map(_without_members, found))
        return hashlib.sha256(repr(_plain(found)).encode()).hexdigest()[:12] if found else None

    def _definitions(self, module: str, name: str) -> list[ast.stmt]:
        """They are followed to the module that this one imports them from."""
        found: list[ast.stmt] = []
        for statement in _scope(self._parse(module)):
            if isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
                for alias in statement.names:
                    if (alias.asname or alias.name) == name and statement.module != module:
                        found += self._definitions(statement.module, alias.name)
            elif _defines(statement, name):
                found.append(statement)
        return found

    def _parse(self, module: str) -> list[ast.stmt]:
        if module not in self._modules:
            stem = self._folder.joinpath(*module.split("."))
            paths = (stem / "__init__.py", stem.with_suffix(".py"))
            path = next(filter(Path.is_file, paths), None)
            self._modules[module] = ast.parse(path.read_bytes(), path).body if path else []
        return self._modules[module]


def _scope(nodes: Iterable[ast.AST]) -> Iterator[ast.stmt]:
    """Its statements, with those under `if` and `try`."""
    for node in nodes:
        if isinstance(node, ast.stmt):
            yield node
        if isinstance(node, ast.If | ast.Try | ast.ExceptHandler):
            yield from _scope(ast.iter_child_nodes(node))


def _assigned(statement: ast.AST) -> Iterator[ast.AST]:
    if isinstance(statement, _ASSIGNMENTS):
        for node in ast.walk(statement):
            if isinstance(getattr(node, "ctx", None), ast.Store):
                yield node


def _defines(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
        return statement.name == name
    return any(getattr(target, "id", None) == name for target in _assigned(statement))


def _members(classes: Iterable[ast.stmt], name: str) -> list[ast.stmt]:
    found: list[ast.stmt] = []
    for definition in classes:
        found += (s for s in _scope(getattr(definition, "body", ())) if _defines(s, name))
        found += (node for node, attributes in _assignments(definition) if name in attributes)
    return found


@cache
def _assignments(definition: ast.stmt) -> list[tuple[ast.stmt, set[str | None]]]:
    """Each of a class's, with the attributes that it sets."""
    nodes = (node for node in ast.walk(definition) if isinstance(node, _ASSIGNMENTS))
    return [(node, {getattr(t, "attr", None) for t in _assigned(node)}) for node in nodes]


def _without_members(node: ast.stmt) -> ast.stmt:
    return ast.ClassDef(**{**vars(node), "body": []}) if isinstance(node, ast.ClassDef) else node


def _plain(node: object) -> object:
    """`ast.dump` differs between versions of Python, in empty fields and within f-strings."""
    if isinstance(node, list):
        return [_plain(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return _plain([part for part in node.values if getattr(part, "value", None) != ""])
    if not isinstance(node, ast.AST):
        return node
    fields = ((key, _plain(value)) for key, value in ast.iter_fields(node))
    return type(node).__name__, sorted(field for field in fields if field[1] not in (None, []))


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
