"""Whether a model's `forward` only calls PyTorch, so that one recording can stand for every call.

It must store nothing, and name nothing that could count, print or draw a random number.
"""

import builtins
import dis
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias

from torch import Tensor, nn

Reader: TypeAlias = Callable[[], Any]
_ENTRIES = ("forward", "__call__", "__getattr__", "__getattribute__", "__getitem__", "__iter__")
_PLAIN = (int, float, str, type(None), Tensor, nn.Module)  # what a tensor is used for is recorded
_BUILT_INS = (len, range, super, enumerate, zip, reversed, isinstance, int, float, min, max, tuple)
_EFFECTS = ("STORE_", "DELETE_", "IMPORT_")


def dependencies(model: nn.Module) -> list[Reader] | None:
    """What it reads besides its modules' own attributes. None if it may do more than read."""
    modules = list(model.modules())
    classes = {kind for module in modules for kind in type(module).__mro__ if not _trusted(kind)}
    readers: list[Reader] = []
    seen: set[object] = set()

    def attributes(names: tuple[str, ...]) -> bool:
        found: list[Any] = [(vars(k), name) for k in classes for name in names if name in vars(k)]
        readers.extend(partial(scope.get, name) for scope, name in found)
        found += [(vars(m), name) for m in modules for name in names if name in vars(m)]
        return all(harmless(scope[name]) for scope, name in found)

    def harmless(value: Any) -> bool:
        if isinstance(value, tuple):
            return all(map(harmless, value))
        if isinstance(value, _PLAIN) or _trusted(value) or any(value is b for b in _BUILT_INS):
            return True
        if not isinstance(value, FunctionType):
            return isinstance(value, type) and value in classes
        if value in seen:
            return True
        seen.add(value)
        if (found := _names(value.__code__)) is None:
            return False
        scopes = [
            (value.__globals__ if n in value.__globals__ else vars(builtins), n) for n in found[0]
        ]
        own = [partial(scope.get, name) for scope, name in scopes]
        own += [partial(_content, cell) for cell in value.__closure__ or ()]
        readers.extend(own)
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        return all(harmless(read()) for read in own) and harmless(defaults) and attributes(found[1])

    return readers if attributes(_ENTRIES) else None


def _content(cell: CellType) -> Any:
    with suppress(ValueError):  # a variable that was never assigned
        return cell.cell_contents
    return None


def _trusted(thing: Any) -> bool:
    """A module, class or function of PyTorch's or of `math`. A decorated function is neither."""
    if isinstance(thing, ModuleType):
        return thing.__name__.partition(".")[0] in ("torch", "math")
    home = str(getattr(thing, "__module__", "")).partition(".")[0]
    return thing is object or (callable(thing) and home in ("torch", "math"))


@lru_cache(256)
def _names(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    """The globals and the attributes that it reads. None if it writes to more than its locals."""
    steps = list(_instructions(code))
    if any(s.opname.startswith(_EFFECTS) and "FAST" not in s.opname for s in steps):
        return None
    named = [(s.opname == "LOAD_GLOBAL", s.argval) for s in steps if s.opcode in dis.hasname]
    return tuple(n for wide, n in named if wide), tuple(n for wide, n in named if not wide)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
