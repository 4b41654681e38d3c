"""Shares calls between this process and workers, which start only once they are worth it.

This process never waits for a worker to start, and repeats any call that one did not finish. So
workers change how soon the results come, and nothing else.
"""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from fedbloom.engines import machine, pooled
from fedbloom.engines.workers import Workers

StateT = TypeVar("StateT")
ResultT = TypeVar("ResultT")
_WORTH_A_FORK, _WORTH_A_NEW_PROCESS = 0.3, 6.0  # seconds of work that are still to come
_SHORTEST_CALL = 0.002  # seconds; handing one over takes about half of that
_QUICK_CALL = 0.1  # seconds; such calls are queued ahead
_IMPORTS = 2.0  # seconds that are not taken for work, in a call that loaded libraries


class Pool(Generic[StateT]):
    """Calls get `state`. A worker inherits it if it can be forked, and else runs the `recipe`.

    `recipe()` gives a function that makes the state. If either fails, there are no workers.
    """

    def __init__(
        self, processes: int, state: StateT, recipe: Callable[[], Callable[[], StateT]]
    ) -> None:
        self.processes = processes  # at most, with this one
        self.may_fork = True  # a fork computes on one thread
        self._state, self._recipe = state, recipe
        self._workers: Workers | None = None

    def map(
        self,
        function: Callable[[StateT, Any, Any], ResultT],
        common: Any,
        items: Sequence[Any],
        repeats: int = 0,
        sound: Callable[[ResultT], bool] = lambda _: True,
    ) -> Iterator[ResultT]:
        """function(state, common, item) for each item, in order. Put the longest first.

        `repeats` is how many such maps will follow. A worker's result counts only if `sound`.
        """
        offered: dict[int, Future[Path]] | None = None
        done: dict[int, ResultT] = {}
        for i, item in enumerate(items):
            if self._workers and offered is None:
                offered = self._workers.offer(function, common, dict([*enumerate(items)][i + 1 :]))
            if offered and (future := offered.pop(i, None)) and not future.cancel():
                for later in offered:  # in place of waiting
                    if not future.done() and later not in done and offered[later].cancel():
                        done[later] = function(self._state, common, items[later])
                done.update((i, result) for result in self._result(future) if sound(result))
            if i not in done:
                started, modules = time.perf_counter(), len(sys.modules)
                done[i] = function(self._state, common, item)
                seconds = time.perf_counter() - started - _IMPORTS * (len(sys.modules) > modules)
                if offered is None:
                    self._consider(seconds, len(items) - i - 1, len(items), repeats)
            yield done.pop(i)

    def close(self) -> None:
        if workers := self._workers:
            self._workers = None
            workers.end()

    def _result(self, future: Future[Path]) -> list[Any]:
        """The worker's result, or nothing."""
        if isinstance(error := future.exception(), BrokenExecutor) and self._workers:
            self.processes = (self._workers.size + 1) // 2  # it may have run out of memory
            self.close()
        with suppress(OSError):  # it went with the workers
            return [] if error else [pooled.take(future.result())]
        return []

    def _consider(self, seconds: float, left: int, calls: int, repeats: int) -> None:
        """Start workers if they will pay, after a call that took those seconds."""
        wanted = min(self.processes, calls if repeats else left) - 1
        coming = seconds * (left + repeats * calls)
        if wanted < 1 or seconds < _SHORTEST_CALL or coming < _WORTH_A_FORK:
            return
        fork = self.may_fork and machine.can_fork()
        if not fork and coming < _WORTH_A_NEW_PROCESS:
            return
        self.processes = 1
        with suppress(Exception):  # from pickling a user's object, or a limit on processes
            if size := min(wanted, machine.room_for_copies()):
                make_state = (lambda: self._state) if fork else self._recipe()
                self._workers = Workers(size, make_state, fork, ahead=seconds < _QUICK_CALL)
                self.processes = size + 1
