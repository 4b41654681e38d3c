"""What a client keeps for itself alone: its personal tensors, and a rule's `kept`.

The server sums nothing of it, so no other client's loss of state, and no reset, touches it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedbloom.clients.state import StateStore
from fedbloom.errors import ProtocolError


@dataclass
class Kept:
    """In fedbloom's own runs it has versions, so that a round can be repeated to the bit."""

    store: StateStore | None
    version: int | None = None  # 0 before its first round. None in a user's app: the latest
    lost: bool = False

    @cached_property
    def values(self) -> dict[str, Any]:
        """Arrays, and dicts of arrays."""
        found = {} if self.version == 0 else self._own.load(self.version or 1)
        self.lost, values = found is None and self.version is not None, dict[str, Any]()
        for key, array in (found or {}).items():
            name, _, inner = key.partition("/")
            values[name] = {**values.get(name, {}), inner: array} if inner else array
        return values

    def save(self, version: int = 1) -> None:
        if "values" not in vars(self) and not (self.version and self._own.load(self.version)):
            return
        flat = {}
        for name, value in self.values.items():
            for inner, item in value.items() if isinstance(value, Mapping) else [("", value)]:
                array = flat[f"{name}/{inner}"] = np.asarray(item)
                if array.dtype.hasobject or "/" in name or not isinstance(inner, str):
                    raise ProtocolError(
                        f"kept[{name!r}] must be an array, a number or a dict of those. Its name "
                        "may have no slash, and a dict's keys must be text."
                    )
        self._own.save(version, flat, keep=self.version or 0)

    @property
    def _own(self) -> StateStore:
        if self.store is None:
            raise ProtocolError(
                "Personal tensors and `kept` last between rounds: pass Flower's context."
            )
        return self.store.own()
