"""Keeps a run from changing what the process shares: for its caller, and for any other run."""

import importlib
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from fedbloom import sources

_TURN = threading.RLock()  # threads share the random generators, so their runs take turns
_IMPORTED: dict[str, tuple[Path, object]] = {}  # users' modules that a run imported, as they were


@contextmanager
def isolated() -> Iterator[None]:
    with _TURN:
        if any(_stamp(file) != stamp for file, stamp in _IMPORTED.values()):
            while _IMPORTED:  # edited since, or another directory's: import them anew
                sys.modules.pop(_IMPORTED.popitem()[0], None)
        importlib.invalidate_caches()
        states = torch.get_rng_state(), np.random.get_state(), random.getstate()  # noqa: NPY002
        threads, path, modules = torch.get_num_threads(), list(sys.path), set(sys.modules)
        try:
            yield
        finally:
            torch.set_rng_state(states[0])
            np.random.set_state(states[1])  # noqa: NPY002
            random.setstate(states[2])
            torch.set_num_threads(threads)
            sys.path[:] = path
            for name in sys.modules.keys() - modules:
                spec = getattr(sys.modules[name], "__spec__", None)
                if spec and sources.is_users(str(spec.origin)):
                    _IMPORTED[name] = Path(spec.origin), _stamp(Path(spec.origin))


def _stamp(file: Path) -> object:
    return Path.cwd(), file.is_file() and file.read_bytes()
