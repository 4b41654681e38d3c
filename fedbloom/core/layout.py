"""The role of each of a model's tensors, and how they map to the algorithms' flat vectors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from fedbloom.core.wire import Model, Vector, flatten

T = TypeVar("T")


class Role(Enum):
    SHARED = auto()  # a parameter that clients train and the algorithm moves
    BUFFER = auto()  # changes by other means, and gets the plain mean
    FROZEN = auto()  # never changes. It need not travel; where it does, it counts as a buffer
    PERSONAL = auto()  # each client has its own. The server has only its first value


_FLAGS = {Role.SHARED: "1", Role.PERSONAL: "p", Role.BUFFER: "0"}


@dataclass(frozen=True)
class Layout:
    roles: Mapping[str, Role]

    @classmethod
    def from_flags(cls, names: Iterable[str], flags: str) -> Self:
        roles = map({flag: role for role, flag in _FLAGS.items()}.__getitem__, flags)
        return cls(dict(zip(names, roles, strict=True)))

    @property
    def flags(self) -> str:
        """As the wire contract spells it."""
        return "".join(_FLAGS.get(role, "0") for role in self.roles.values())

    def named(self, role: Role) -> list[str]:
        return [name for name, found in self.roles.items() if found is role]

    def shared(self, model: Mapping[str, T]) -> list[T]:
        return [value for name, value in model.items() if self.roles[name] is Role.SHARED]

    def buffers(self, model: Mapping[str, T]) -> list[T]:
        averaged = (Role.BUFFER, Role.FROZEN)
        return [value for name, value in model.items() if self.roles[name] in averaged]

    def with_personal(self, names: Iterable[str]) -> Self:
        return type(self)({**self.roles, **dict.fromkeys(names, Role.PERSONAL)})

    def changes(
        self, before: Model, after: Model, dtype: DTypeLike = np.float64
    ) -> dict[str, Vector]:
        """The parts x - y that stand for a client's trained model `after`."""
        shared = list(zip(self.shared(before), self.shared(after), strict=True))
        rest = update = np.empty(sum(x.size for x, _ in shared), dtype)
        for x, y in shared:
            np.subtract(x, y, out=rest[: x.size].reshape(x.shape), dtype=dtype)
            rest = rest[x.size :]
        x, y = flatten(self.buffers(before)), flatten(self.buffers(after))
        # An unchanged infinity, as in an attention mask, differs by zero.
        return {"update": update, "buffers": np.subtract(x, y, out=np.zeros_like(x), where=x != y)}

    def subtract(self, model: Model, step: Vector, buffers: Vector) -> dict[str, Vector]:
        """Take `step` from the shared arrays and `buffers` from the others, keeping each dtype."""
        rest, moved = {True: step, False: buffers}, {}
        for name, array in model.items():
            if self.roles[name] is Role.PERSONAL:
                moved[name] = array
                continue
            shared = self.roles[name] is Role.SHARED
            change, rest[shared] = np.split(rest[shared], [array.size])
            change = change.reshape(array.shape)
            if array.dtype.kind == "f":
                new = array - change
            else:  # in integers, which float64 cannot hold beyond 2**53
                new = array.astype(np.int64) + np.floor(0.5 - change).astype(np.int64)
            with np.errstate(over="ignore"):  # the caller checks for infinities
                moved[name] = np.asarray(new).astype(array.dtype)
        return moved
