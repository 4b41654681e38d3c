"""The life of one of a pool's workers."""

import bdb
import os
import pickle
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch

_state: list[Any] = []  # in a worker, its one state


def reading_positions() -> dict[int, int]:
    return {f.fd: f.position for f in psutil.Process().open_files() if f.mode in ("r", "r+")}


def inherited(make_state: Callable[[], Any], positions: dict[int, int]) -> Any:
    """In a fork. It opens its files anew, or all processes would move one position in each."""
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    for file in psutil.Process().open_files():
        if file.fd in positions:
            os.lseek(own := os.open(file.path, file.flags), positions[file.fd], os.SEEK_SET)
            os.dup2(own, file.fd)
            os.close(own)
    return make_state()


def unpickled(make_state: Path) -> Any:
    return _read(make_state)()


def begin(folder: Path, make_state: Callable[[], Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the caller's to handle
    sys.breakpointhook = _hand_back
    threading.Thread(
        target=_end_with, args=(psutil.Process().parent(), folder), daemon=True
    ).start()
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


def _end_with(parent: psutil.Process | None, folder: Path) -> None:
    """Even if it is killed."""
    try:
        while parent and parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)
