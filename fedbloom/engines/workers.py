"""A pool's worker processes, as the process that started them sees them."""

import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import cloudpickle
import loky
import psutil

from fedbloom.engines import pooled


class Workers:
    """A thread waits for each call. Until one has taken it up, it can be cancelled.

    `make_state` runs in each worker. A fork has it already, and a new process gets it pickled.
    With `ahead`, one more call is queued: no worker then waits, but the work is shared less evenly.
    """

    def __init__(self, size: int, make_state: Callable[[], Any], fork: bool, ahead: bool) -> None:
        self.size, self._names = size, count()
        with ExitStack() as stack:
            self._folder = Path(tempfile.mkdtemp(prefix="fedbloom-"))  # pipes are slow for arrays
            stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
            self._common = self._folder / "none"
            if fork:
                context = multiprocessing.get_context("fork")
            else:  # unlike the standard library's, loky's new processes run no script again
                context = loky.backend.get_context("loky")
                (recipe := self._folder / "recipe").write_bytes(cloudpickle.dumps(make_state))
                make_state = partial(pooled.unpickled, recipe)
            given = (
                os.getpid(),
                self._folder,
                make_state,
                pooled.reading_positions() if fork else None,
            )
            self._pool = ProcessPoolExecutor(size, context, pooled.begin, given)
            stack.callback(self._kill)
            ready, *_ = [self._pool.submit(int) for _ in range(size)]
            self._threads = ThreadPoolExecutor(size + ahead, initializer=ready.exception)
            self._ending = stack.pop_all()

    def offer(
        self, function: Callable[..., Any], common: Any, items: Mapping[int, Any]
    ) -> dict[int, Future[Path]]:
        """For each item, the file with its result."""
        self._common.unlink(missing_ok=True)
        self._common = path = self._folder / str(next(self._names))
        with suppress(OSError):  # a full disk
            if items:
                pooled.put(path, (function, common))
            return {i: self._threads.submit(self._call, path, i, items[i]) for i in items}
        return {}

    def end(self) -> None:
        self._ending.close()
        self._threads.shutdown(cancel_futures=True)

    def _call(self, common: Path, index: int, item: Any) -> Path:
        result = common.with_suffix(f".{index}")
        self._pool.submit(pooled.call, common, item, result).result()
        return result

    def _kill(self) -> None:
        for process in self._pool._processes.values():  # `kill_workers` comes with Python 3.14
            with suppress(psutil.NoSuchProcess):
                if process.is_alive():
                    psutil.Process(process.pid).kill()
        self._pool.shutdown(cancel_futures=True)
