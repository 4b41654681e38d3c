"""A checksum of the user's own code, so that a run never goes on with code that has changed."""

import ast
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

_INSTALLED = (sysconfig.get_path("stdlib"), f"{Path(__file__).parent}{os.sep}")


def is_users(file: str | None) -> bool:
    installed = file and (file.startswith(_INSTALLED) or re.search(r"(site|dist)-packages", file))
    return bool(file and file.endswith(".py") and not installed)


def checksum(module: str, things: Iterable[Any]) -> int:
    """Of that module, those that define these things, and all that they import."""
    texts: dict[str, str] = {}
    _add_module(module.replace("__main__", ""), texts)
    for thing in things:
        kind = thing if hasattr(thing, "__qualname__") else type(thing)
        for owner in getattr(kind, "__mro__", [kind]):
            if owner.__module__ == "__main__":
                _add(f"__main__:{owner.__qualname__}", _in_script(owner), "", texts)
            else:
                _add_module(str(owner.__module__), texts)
    # Without quotes, which each version of Python chooses in its own way.
    return zlib.crc32(re.sub(r"[\"'\\]", "", ascii(sorted(texts.items()))).encode())


def _add_module(name: str, texts: dict[str, str]) -> None:
    top, *inner = name.split(".")
    with suppress(ImportError, ValueError, OSError, SyntaxError):  # a part that cannot be imported
        spec = importlib.util.find_spec(top)  # of a top-level name, this imports nothing
        folders = [*((spec and spec.submodule_search_locations) or ())]
        stems = [Path(folder, *inner) for folder in folders]
        found = [p for stem in stems for p in (stem / "__init__.py", Path(f"{stem}.py"))]
        for path in found or [Path(spec.origin or "")] * (not inner) if spec else ():
            if name not in texts and is_users(str(path)) and path.is_file():
                package = name if path.name == "__init__.py" else name.rpartition(".")[0]
                text = importlib.util.decode_source(path.read_bytes())
                _add(name, "\n".join(code for _, code in _statements(text)), package, texts)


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


def _statements(text: str) -> list[tuple[ast.stmt, str]]:
    """With their code, but without comments and the block that runs only as a script."""
    found = [(node, ast.unparse(node)) for node in ast.parse(text).body]
    return [(node, code) for node, code in found if not code.startswith("if __name__ ==")]


def _in_script(owner: Any) -> str:
    """A script also starts the run, and is edited to resume it: take only what `owner` needs."""
    text, rest = _source(owner), []
    with suppress(OSError, TypeError, SyntaxError):  # a notebook has no file
        rest = _statements(inspect.getsource(sys.modules["__main__"]))
    rest = [(node, code) for node, code in rest if "simulate(" not in code]
    while used := [pair for pair in rest if _binds(pair[0]) & set(re.findall(r"\w+", text))]:
        text += "".join(f"\n{code}" for _, code in used)
        rest = [pair for pair in rest if pair not in used]
    return text


def _source(owner: Any) -> str:
    if owner.__name__ == "<lambda>":  # its line is often the one that starts the run
        return repr(owner.__code__.co_names)
    with suppress(OSError, TypeError, SyntaxError):
        return ast.unparse(ast.parse(f"if 1:\n{textwrap.indent(inspect.getsource(owner), ' ')}"))
    return "\n".join(
        _source(member) for member in vars(owner).values() if inspect.isfunction(member)
    )


def _binds(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    aliases = (n.asname or n.name for n in ast.walk(node) if isinstance(n, ast.alias))
    stored = (n for n in ast.walk(node) if isinstance(getattr(n, "ctx", None), ast.Store))
    return {re.split(r"\W", name)[0] for name in (*aliases, *map(ast.unparse, stored))}
