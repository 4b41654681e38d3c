"""Names a comparison's folders, so that the same runs are found again and no others are."""

import hashlib
import inspect
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedbloom.data.examples import checksum
from fedbloom.models.tensors import as_numpy
from fedbloom.references import is_instance
from fedbloom.settings import CODE, name_of

_LONGEST = 225  # bytes before the seed: a folder's name may have 255
_DEPTH = 4  # of objects within objects


def default_folder(base: Mapping[str, Any]) -> Path:
    """Named after the shared settings."""
    return Path.cwd() / "runs" / f"compare-{_digest(base)}"


def stem(name: str, own: Mapping[str, Any]) -> str:
    """Up to the seed. `own` is all that the name does not tell, such as a label's settings."""
    safe = re.sub(r"[^\w.=-]+", "_", f"{name} ")
    if not own and len(safe.encode()) <= _LONGEST:
        return safe
    return f"{safe.encode()[:150].decode(errors='ignore')}{_digest({**own, '': name})}_"


def objects_in(values: Mapping[str, Any]) -> dict[str, str]:
    """What each holds. A run's checksums have its code, but not the arguments it was made with."""
    things = {name: values.get(name, "") for name in CODE}
    return {k: repr(_held(thing, _DEPTH)) for k, thing in things.items() if is_instance(thing)}


def _held(thing: Any, depth: int) -> Any:
    if thing is None or isinstance(thing, str | int | float | Path | np.generic):
        return thing
    if isinstance(thing, torch.Tensor):
        plain = thing.layout == torch.strided and not torch.nn.parameter.is_lazy(thing)
        return plain and checksum(as_numpy(thing))
    if isinstance(thing, np.ndarray):
        return thing.dtype.hasobject or checksum(thing)
    if isinstance(thing, torch.nn.Module):
        own = (vars(module).items() for module in thing.modules())
        options = [{k: v for k, v in each if k[0] != "_"} for each in own]
        return repr(thing), _held([*options, *thing.state_dict().values()], 2)
    if isinstance(thing, Mapping | list | tuple) and depth:
        items = thing.items() if isinstance(thing, Mapping) else enumerate(thing)
        return checksum([repr([(k, _held(item, depth - 1)) for k, item in items])])
    if isinstance(thing, type) or not depth:
        return name_of(thing)
    parts = {k: v for k, v in getattr(thing, "__dict__", {}).items() if k != "settings"}
    if isinstance(thing, partial):
        parts |= {"call": thing.func, "with": thing.args, **thing.keywords}
    elif inspect.isfunction(thing):
        parts |= {"defaults": thing.__defaults__, **inspect.getclosurevars(thing).nonlocals}
    return name_of(thing), [(name, _held(part, depth - 1)) for name, part in parts.items()]


def _digest(values: Mapping[str, Any]) -> str:
    texts = (
        (k, name_of(v) if k in CODE and not isinstance(v, str) else str(v))
        for k, v in values.items()
    )
    return hashlib.sha256(repr(sorted(texts)).encode()).hexdigest()[:8]
