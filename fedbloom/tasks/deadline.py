"""Gives up on a client that takes too long, without giving up on the process that hosts it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


class OverdueError(Exception):
    """The work is left running, so whatever it can change must not be used again."""


def within(seconds: float, work: Callable[[threading.Event], T]) -> T:
    """Run `work`; 0 seconds is no limit. It should end soon after its event is set."""
    abandoned = threading.Event()
    if not seconds:
        return work(abandoned)
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work(abandoned))
        except BaseException as error:  # noqa: BLE001
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        finished = wait([outcome], seconds).done
    finally:
        abandoned.set()
    if not finished:
        thread.join(1)  # a step that ends soon must not draw the next client's random numbers
        raise OverdueError(f"it took longer than the round-timeout of {seconds:g} s")
    return outcome.result()
