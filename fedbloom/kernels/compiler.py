"""Compiles functions for this CPU with Numba, and keeps the code in the user's cache folder."""

import hashlib
import inspect
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar, cast

import numba
from numba import config, float32, int64, types
from numba.core.caching import UserWideCacheLocator
from numba.core.codegen import get_host_cpu_features

from fedbloom.core.wire import Vector

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_HAS = set(_FEATURES.split(","))
LANES = 16 if "+avx512f" in _HAS else 8 if "+avx" in _HAS else 4  # float32s in a register
REGISTERS = 32 if _HAS & {"+avx512f", "+neon"} else 16

Floats: TypeAlias = Annotated[Vector, float32[::1]]
Offsets: TypeAlias = Annotated[Vector, int64[::1]]
Table: TypeAlias = Annotated[Vector, int64[:, ::1]]
_SCALARS = {int: int64, float: float32, bool: types.boolean}
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

# Without `_nrt=False`, counting references to arrays takes longer than the arithmetic.
_jit = partial(numba.njit, nogil=True, error_model="numpy", _nrt=False, no_cfunc_wrapper=True)
_SOURCES = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
_STAMP = hashlib.sha256(_SOURCES + f"{config.CPU_NAME}{_FEATURES}".encode()).hexdigest()[:16]


class Locator(UserWideCacheLocator):  # type: ignore[misc]
    """By what the sources say. Numba's own goes by their path, which `flwr run` changes, and
    misses an edit to a function that another file calls."""

    def get_cache_path(self) -> str:
        return str(Path(config.CACHE_DIR or Path(self._cache_path).parent, f"fedbloom-{_STAMP}"))


def compiled(function: FunctionT) -> FunctionT:
    """For the types that it is annotated with. Nothing checks its indices."""
    kinds = (p.annotation for p in inspect.signature(function).parameters.values())
    signature = tuple(_SCALARS.get(kind) or kind.__metadata__[0] for kind in kinds)
    usual, config.CACHE_LOCATOR_CLASSES = config.CACHE_LOCATOR_CLASSES, f"{__name__}.Locator"
    try:
        return cast(FunctionT, _jit([signature], cache=True)(function))
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):  # unwritable, or damaged
        return cast(FunctionT, _jit([signature])(function))
    finally:
        config.CACHE_LOCATOR_CLASSES = usual
