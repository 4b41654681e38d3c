"""Finds state that the user's objects carry from one batch to the next, outside their tensors."""

import inspect
import io
import math
import random
import sys
from collections import ChainMap, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Number
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from fedbloom import sources
from fedbloom.settings import Settings

_WITHOUT_STATE = (ModuleType, torch.Tensor, Settings)
_TORCHS = {*vars(torch.nn.Module())}  # what every module has: its mode, tensors and hooks
_MOST_OBJECTS = 5000
_MOST_TALLIES = 256
_FEW = 16  # the items of a longer list are examples, and not parts such as transforms


class Traces:
    """Remembers what every number, list and random generator within reach of some things holds."""

    def __init__(self, things: Iterable[object]) -> None:
        self._held: list[tuple[str, Mapping[str, Any], str, object]] = []
        waiting, seen = deque(things), set[int]()
        while waiting and len(seen) < _MOST_OBJECTS:
            owner = waiting.popleft()
            if id(owner) in seen or isinstance(owner, _WITHOUT_STATE):
                continue
            seen.add(id(owner))
            prefix, space, names = _reach(owner)
            waiting += type(owner).__mro__
            for name in names:
                value = space[name]
                if (state := _state(value)) is not None:
                    self._held.append((prefix + name, space, name, state))
                few = isinstance(value, list | tuple) and len(value) <= _FEW
                waiting += [x for x in (value if few else [value]) if hasattr(x, "__dict__")]

    def changed(self) -> list[str]:
        return [
            label
            for label, space, name, then in self._held
            if _state(space.get(name, ...)) not in (then, None)
        ]


def _reach(owner: Any) -> tuple[str, Mapping[str, Any], list[str]]:
    """An object's attributes, or the variables that a function of the user's takes from outside."""
    if isinstance(owner, FunctionType):
        with suppress(ValueError):  # one of them has no value yet
            if _is_users(owner):
                used = inspect.getclosurevars(owner)
                outside = ChainMap(dict(used.nonlocals), owner.__globals__)
                return "", outside, [*used.nonlocals, *used.globals]
        return "", {}, []
    space, kind = getattr(owner, "__dict__", {}), owner if isinstance(owner, type) else type(owner)
    names = [name for name in space if name not in _TORCHS]
    if not _is_users(kind):  # a library's dicts are caches and flags
        names = [name for name in names if owner is not kind and not isinstance(space[name], dict)]
    return f"{kind.__name__}.", space, names


def _is_users(code: type | FunctionType) -> bool:
    file = getattr(sys.modules.get(code.__module__), "__file__", None) or ""
    return code.__module__ == "__main__" or sources.is_users(file)


def _state(value: Any) -> object:
    lone = type(value) in (torch.Tensor, np.ndarray) and math.prod(value.shape) == 1
    if value is None or lone or isinstance(value, Number):
        return repr(value)  # NaN equals itself
    if isinstance(value, list):
        return [*map(_state, value)] if len(value) <= _FEW else len(value)
    if isinstance(value, dict) and len(value) <= _MOST_TALLIES:  # a cache of examples has none
        return {key: state for key, item in value.items() if (state := _tally(item))}
    if isinstance(value, io.TextIOWrapper) and not value.closed and not value.readable():
        return value.tell() if value.seekable() else None  # a log
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState) and value is not np.random.mtrand._rand:
        return repr(value.get_state())
    if isinstance(value, torch.Generator) and value is not torch.default_generator:
        return value.get_state().tolist()
    return value.getstate() if type(value) is random.Random else None


def _tally(item: Any) -> object:
    return _state(item) if isinstance(item, Number | list) else None
