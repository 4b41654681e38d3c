"""Runs a command for as long as its caller lives, then ends every process that it started.

    python -m fedbloom.engines.guard SCRATCH FAREWELL COMMAND...

The caller holds this process's standard input. That closes even if the caller is killed, which
is why this is a process of its own. The folder SCRATCH, unless empty text, is then removed.
The command has FAREWELL seconds to end by itself before it is killed.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil


@contextlib.contextmanager
def guarded(
    command: Sequence[str],
    env: Mapping[str, str],
    log: Path,
    scratch: str = "",
    farewell: float = 0,
) -> Iterator[subprocess.Popen[bytes]]:
    """Start `command` under a guard, which ends when the command does."""
    with log.open("ab") as output:
        guard = subprocess.Popen(
            [sys.executable, "-P", __file__, scratch, str(farewell), *command],
            env=env,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is the caller's to handle
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
    with guard:  # closes its input, and waits
        yield guard


def _main(scratch: str, farewell: float, command: list[str]) -> None:
    released = threading.Event()

    def wait_for_caller() -> None:
        os.read(sys.stdin.fileno(), 1)
        released.set()

    threading.Thread(target=wait_for_caller, daemon=True).start()
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    # Gathered all along, since a process whose parent dies is no longer found as a descendant.
    family: set[psutil.Process] = set()
    while child.poll() is None and not released.wait(1):
        family = {p for p in family if p.is_running()} | {
            *psutil.Process().children(recursive=True)
        }
    if farewell:
        family.update(psutil.Process().children(recursive=True))
        child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(farewell)
    while living := [p for p in {*family, *psutil.Process().children(recursive=True)} if _lives(p)]:
        family.update(living)
        for process in living:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.02)
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
    sys.exit(child.wait())


def _lives(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    _main(sys.argv[1], float(sys.argv[2]), sys.argv[3:])
