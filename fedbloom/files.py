"""Writes files so that a kill or a power cut leaves either the old one or the new one."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from fedbloom.errors import RunFolderError, explained


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    draft = path.with_name(path.name + ".part")
    try:
        with draft.open("wb") as file:
            yield file
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def write(path: Path, text: str, encoding: str = "utf-8") -> None:
    with replacing(path) as file:
        file.write(text.encode(encoding, "backslashreplace"))


def reading(path: Path, advice: str = "Restore it from a copy.") -> AbstractContextManager[None]:
    return explained(RunFolderError, f"{path} is missing or damaged", advice)


def sync(*paths: Path) -> None:
    """Wait until they are on the disk. A new name is safe only once its folder is."""
    for path in paths:
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
            continue
        with suppress(OSError), ExitStack() as stack:  # Windows cannot sync a folder
            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            os.fsync(descriptor)
