"""Checksums of the user's own code, so that a run never goes on with code that has changed."""

import ast
import hashlib
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
import textwrap
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedbloom.settings import CODE, Settings

_INSTALLED = (sysconfig.get_path("stdlib"), f"{Path(__file__).parent}{os.sep}")


class _WholeFiles(dict[str, str]):
    """Texts by module that leave nothing out, not even what seems to be a `__main__` block."""


def is_users(file: str) -> bool:
    installed = file.startswith(_INSTALLED) or re.search(r"(site|dist)-packages", file)
    return file.endswith(".py") and not installed


def checksums(modules: Iterable[str], things: Iterable[Any]) -> dict[str, int]:
    """Of these modules, those that define these things, and all that they import."""
    texts: dict[str, str] = {}
    kinds = (thing if hasattr(thing, "__qualname__") else type(thing) for thing in things)
    owners = {owner for kind in kinds for owner in getattr(kind, "__mro__", [kind])}
    for module in {*modules, *(str(owner.__module__) for owner in owners)} - {"__main__"}:
        _add_module(module, texts)
    for owner in (owner for owner in owners if owner.__module__ == "__main__"):
        _add(owner.__qualname__, _in_script(owner), "", texts)
    # Without quotes, which each version of Python chooses in its own way.
    return {f"code of {k}": zlib.crc32(re.sub("[\"']", "", t).encode()) for k, t in texts.items()}


def of_settings(settings: Settings) -> dict[str, str]:
    """Of the modules that a run names and all that they import, by SHA-256. None is imported."""
    texts = _WholeFiles()
    for reference in (getattr(settings, name) for name in CODE):
        if ":" in reference:
            _add_module(reference.partition(":")[0], texts)
    alike = {name: text.replace('"', "'").encode() for name, text in texts.items()}
    return {name: hashlib.sha256(text).hexdigest() for name, text in alike.items()}


def _add_module(name: str, texts: dict[str, str]) -> None:
    (top, *inner), parent = name.split("."), name.rpartition(".")[0]
    with suppress(ImportError, ValueError, OSError, SyntaxError):  # a part that cannot be imported
        if not (spec := importlib.util.find_spec(top)):  # of a top-level name, this imports nothing
            return
        stems = [Path(folder, *inner) for folder in spec.submodule_search_locations or ()]
        paths = [path for stem in stems for path in (stem / "__init__.py", Path(f"{stem}.py"))]
        for path in paths if inner else [Path(spec.origin or "")]:
            if name not in texts and is_users(str(path)) and path.is_file():
                source, whole = path.read_bytes(), isinstance(texts, _WholeFiles)
                code = map(
                    ast.unparse, ast.parse(source).body if whole else _statements(source, False)
                )
                _add(name, "\n".join(code), name if path.stem == "__init__" else parent, texts)
                _add_module(parent, texts)


def _add(name: str, text: str, package: str, texts: dict[str, str]) -> None:
    texts[name] = text
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [alias.name for alias in node.names]
            if isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names = [base, *(f"{base}.{name}" for name in names)]
            for imported in names:
                _add_module(imported, texts)


def _statements(source: str | bytes, as_script: bool) -> list[ast.stmt]:
    found: list[ast.stmt] = []
    for node in ast.parse(source).body:
        guard = isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
        found += vars(node)["body"] * as_script if guard else [node]
    return found


def _in_script(owner: Any) -> str:
    """A script also starts the run, and is edited to resume it: take only what `owner` needs."""
    text, rest, script = _source(owner), [], sys.modules["__main__"]
    with suppress(OSError, TypeError, SyntaxError):  # a notebook has no file
        rest = _statements(inspect.getsource(script), as_script=True)
    rest = [node for node in rest if "simulate(" not in ast.unparse(node)]
    modules = {name for name, value in vars(script).items() if inspect.ismodule(value)}
    needed = _reads(ast.parse(text))
    while used := [node for node in rest if _changes(node, modules) & needed]:
        text += "".join(f"\n{ast.unparse(node)}" for node in used)
        needed, rest = needed.union(*map(_reads, used)), [node for node in rest if node not in used]
    return text


def _source(owner: Any) -> str:
    if owner.__name__ == "<lambda>":  # its line is often the one that starts the run
        return "\n".join(owner.__code__.co_names)
    with suppress(OSError, TypeError, SyntaxError):
        return ast.unparse(ast.parse(f"if 1:\n{textwrap.indent(inspect.getsource(owner), ' ')}"))
    return "\n".join(map(_source, filter(inspect.isfunction, vars(owner).values())))


def _reads(node: ast.AST) -> set[str]:
    names = [n for n in ast.walk(node) if isinstance(n, ast.Name)]
    local = {n.id for n in names if isinstance(n.ctx, ast.Store)}
    return {n.id for n in names} - local - {n.arg for n in ast.walk(node) if isinstance(n, ast.arg)}


def _changes(node: ast.stmt, modules: set[str]) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Expr):  # as in options.update(...)
        return set(re.findall(r"^(\w+)[.\[]", ast.unparse(node))) - modules
    aliases = (n.asname or n.name for n in ast.walk(node) if isinstance(n, ast.alias))
    stored = (n for n in ast.walk(node) if isinstance(getattr(n, "ctx", None), ast.Store))
    return {re.split(r"\W", name)[0] for name in (*aliases, *map(ast.unparse, stored))}
