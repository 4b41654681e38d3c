"""Finds state that the user's objects carry from one batch to the next, outside their tensors."""

import io
import math
import random
from collections import deque
from collections.abc import Iterable
from numbers import Number
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from fedbloom.settings import Settings

_WITHOUT_STATE = (type, ModuleType, FunctionType, torch.Tensor, Settings)
_MOST_OBJECTS = 5000
_FEW = 16  # the items of a longer list are examples, and not parts such as transforms


class Traces:
    """Remembers what every number, list and random generator within reach of some things holds."""

    def __init__(self, things: Iterable[object]) -> None:
        self._held: list[tuple[object, str, object]] = []
        waiting, seen = deque(things), set[int]()
        while waiting and len(seen) < _MOST_OBJECTS:
            owner = waiting.popleft()
            if id(owner) in seen or isinstance(owner, _WITHOUT_STATE):
                continue
            seen.add(id(owner))
            for name, value in list(getattr(owner, "__dict__", {}).items()):
                if name != "training" and (state := _state(value)) is not None:
                    self._held.append((owner, name, state))
                few = isinstance(value, list | tuple) and len(value) <= _FEW
                waiting += [x for x in (value if few else [value]) if hasattr(x, "__dict__")]

    def changed(self) -> list[str]:
        return [
            f"{type(owner).__name__}.{name}"
            for owner, name, then in self._held
            if _state(vars(owner).get(name, ...)) not in (then, None)
        ]


def _state(value: Any) -> object:
    lone = type(value) in (torch.Tensor, np.ndarray) and math.prod(value.shape) == 1
    if value is None or lone or isinstance(value, Number):
        return repr(value)  # NaN equals itself
    if isinstance(value, list):
        return [*map(_state, value)] if len(value) <= _FEW else len(value)
    if isinstance(value, io.TextIOWrapper) and not value.closed and not value.readable():
        return value.tell() if value.seekable() else None  # a log
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState) and value is not np.random.mtrand._rand:
        return repr(value.get_state())
    if isinstance(value, torch.Generator) and value is not torch.default_generator:
        return value.get_state().tolist()
    return value.getstate() if type(value) is random.Random else None
