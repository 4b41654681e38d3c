"""The life of one of a pool's workers."""

import bdb
import os
import pickle
import shutil
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch

_state: list[Any] = []  # in a worker, its one state


def reading_positions() -> dict[int, int]:
    """In each file that is open to be read. psutil would leave out temporary ones."""
    found = {}
    for link in Path("/proc/self/fd").iterdir():
        if int(link.name) > 2 and link.is_file() and link.lstat().st_mode & stat.S_IRUSR:
            found[int(link.name)] = os.lseek(int(link.name), 0, os.SEEK_CUR)
    return found


def _part_from_parent(positions: dict[int, int]) -> None:
    """A fork opens its files anew, or all processes would move one position in each."""
    import fcntl

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    for shared in positions.keys() & reading_positions():
        mode = fcntl.fcntl(shared, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
        os.lseek(own := os.open(f"/proc/self/fd/{shared}", mode), positions[shared], os.SEEK_SET)
        os.dup2(own, shared)
        os.close(own)


def unpickled(make_state: Path) -> Any:
    return _read(make_state)()


def begin(
    caller: int, folder: Path, make_state: Callable[[], Any], positions: dict[int, int] | None
) -> None:
    """A fork is given its parent's `reading_positions`."""
    if positions is not None:
        _part_from_parent(positions)  # before a thread opens other files
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the caller's to handle
    for ending in {"SIGTERM", "SIGHUP"} & signal.Signals.__members__.keys():
        signal.signal(signal.Signals[ending], lambda *_: _end(folder))
    sys.breakpointhook = _hand_back
    threading.Thread(target=_end_with, args=(caller, folder), daemon=True).start()
    try:
        _state[:] = [make_state()]
    except Exception:  # noqa: BLE001
        os._exit(1)  # without a traceback: the caller goes on alone


def call(common: Path, item: Any, result: Path) -> None:
    function, given = _read_once(common)
    try:
        put(result, function(_state[0], given, item))
    finally:
        sys.stdout.flush()


def put(path: Path, thing: Any) -> None:
    with path.open("wb") as file:
        pickle.dump(thing, file, pickle.HIGHEST_PROTOCOL)


def take(path: Path) -> Any:
    thing = _read(path)
    path.unlink()
    return thing


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


_read_once = lru_cache(1)(_read)


def _hand_back(*_: Any, **__: Any) -> NoReturn:
    """The caller then repeats the call, and stops at the breakpoint with its terminal."""
    raise bdb.BdbQuit


def _end_with(caller: int, folder: Path) -> None:
    """Even if it is killed."""
    with suppress(psutil.Error):
        process = psutil.Process(caller)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)
    _end(folder)


def _end(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
