"""A run folder's files, and the locks that keep a second writer out."""

import csv
import io
import itertools
import json
import os
import re
import shlex
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeAlias

from filelock import FileLock, Timeout

from fedbloom import files
from fedbloom.config import anchored, read_toml
from fedbloom.errors import RunFolderError, legible
from fedbloom.settings import Settings

Row: TypeAlias = dict[str, Any]
_LEFT_OVER = {"checkpoint", "owner.lock", "writer.lock", "config.toml.part", "data.json"}
COLUMNS = ("round", "train-loss", "test-loss", "accuracy", "macro-f1", "clients", "seconds")


def title(column: str) -> str:
    """A column of metrics.csv, as people write it."""
    return re.sub(r"\b(auroc|rmse|mae|r2|f1)\b", lambda name: name[0].upper(), column).replace(
        "-", " "
    )


def as_text(cell: Any) -> Any:
    """Keep a spreadsheet from running a user's text as a formula. Signs or a number make none."""
    risky = isinstance(cell, str) and cell.lstrip()[:1] in tuple("=+-@")
    harmless = r"[+-]+|[+-][\d.]+(e[+-]\d+)?"
    return f"'{cell}" if risky and not re.fullmatch(harmless, cell) else cell


def csv_text(rows: Iterable[Iterable[Any]], for_terminal: bool = False) -> str:
    text = io.StringIO()
    rows = rows if for_terminal else (map(as_text, row) for row in rows)
    csv.writer(text, lineterminator="\n").writerows(rows)
    return legible(text.getvalue())


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    text = csv_text(rows)
    # Excel takes a file for UTF-8 only if it has the mark.
    files.write(path, text, "utf-8" if text.isascii() else "utf-8-sig")


def with_header(rows: Sequence[Row]) -> list[list[Any]]:
    names = [*dict.fromkeys(itertools.chain(*rows))]
    return [names, *([*map(row.get, names)] for row in rows)]


def columns_of(history: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(itertools.chain(COLUMNS, *history)))


def from_text(cell: str) -> str:
    """Undoes `as_text`."""
    return cell[1:] if cell and as_text(cell[1:]) == cell else cell


def _number(cell: str) -> float | None:
    return int(cell) if cell.isdecimal() else float(cell) if cell else None


def quoted(path: Path) -> str:
    """As one word of a shell command."""
    return subprocess.list2cmdline([path]) if os.name == "nt" else shlex.quote(str(path))


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def create(cls, settings: Settings, parent: Path) -> Self:
        """A new folder at `settings.out`, or else under `parent`."""
        name = re.sub(r"\W+", "-", settings.algorithm)
        stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{name}"
        dated = (parent / (stem if i == 1 else f"{stem}-{i}") for i in itertools.count(1))
        for path in [Path(settings.out)] if settings.out else dated:
            cls.check_unused(settings)
            try:
                path.mkdir(parents=True, exist_ok=bool(settings.out))
                (path / "checkpoint").mkdir(exist_ok=True)
                files.sync(path.parent)
            except OSError as error:
                if isinstance(error, FileExistsError) and not settings.out and path.is_dir():
                    continue
                raise RunFolderError(f"Cannot make {path}: {error.strerror}.") from error
            return cls(path)
        raise AssertionError

    @staticmethod
    def check_unused(settings: Settings) -> None:
        """A run that was stopped before it had written its config.toml does not count."""
        path = Path(settings.out)
        inside = {p.name for p in [*path.glob("*"), *path.glob("checkpoint/*")]}
        spare = _LEFT_OVER if "checkpoint" in inside else set()
        if settings.out and (path.is_file() or inside - spare):
            resumable = (path / "config.toml").exists()
            go_on = f", or continue it with: fedbloom resume {quoted(path)}" if resumable else "."
            raise RunFolderError(f"{path} is not empty. Choose another `out`{go_on}")

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint" / "state.npz"

    @property
    def resume_command(self) -> str:
        return f"fedbloom resume {quoted(self.path)}"

    @contextmanager
    def locked(self, role: str, patience: float = 0) -> Iterator[None]:
        """The process that started a run is its "owner"; the ServerApp's is its "writer"."""
        lock = FileLock(self.checkpoint.with_name(f"{role}.lock"), timeout=patience)
        try:
            lock.acquire()
        except Timeout:
            raise RunFolderError(f"Another process is running in {self.path}.") from None
        try:
            yield
        finally:
            lock.release()

    def write(self, name: str, text: str) -> None:
        files.write(self.path / name, text)

    def log(self, text: str) -> None:
        with (self.path / "run.log").open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")

    def inner_runs(self) -> list[Path]:
        """The runs directly below this folder, as in a comparison's."""
        return sorted(path.parent for path in self.path.glob("*/metrics.csv"))

    def check_is_run(self) -> None:
        if not (self.path / "config.toml").is_file():
            runs = self.inner_runs()
            reason = f"it holds runs, such as {runs[0]}" if runs else "it has no config.toml"
            if self.checkpoint.parent.is_dir() and not self.checkpoint.exists():
                reason = "it was stopped before it began, so repeat the command that started it"
            raise RunFolderError(f"{self.path} is not a run folder: {reason}.")

    def settings(self) -> Settings:
        self.check_is_run()
        return Settings.stored(anchored(read_toml(self.path / "config.toml"), self.path))

    def summary(self) -> Mapping[str, Any] | None:
        """How the run ended; None while it has not, or if that must be written again."""
        with suppress(FileNotFoundError, ValueError):
            return dict(json.loads((self.path / "summary.json").read_bytes()))
        return None

    def diverged(self) -> bool:
        return (self.summary() or {}).get("status") == "diverged"

    def history(self) -> list[Row]:
        return self.rows("metrics.csv")

    def rows(self, name: str, key: str = "") -> list[Row]:
        """Of one of its tables, whose column `key` has names."""
        with files.reading(path := self.path / name):
            text = path.read_bytes().decode("utf-8-sig")
            rows = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1], newline=""))
            return [
                {k: (from_text if k == key else _number)(v) for k, v in r.items()} for r in rows
            ]


class MetricsFile:
    """metrics.csv. It starts from the checkpoint's history, so no row is missing or doubled."""

    def __init__(self, folder: RunFolder, history: Sequence[Row]) -> None:
        self._path = folder.path / "metrics.csv"
        self._rewrite(history)

    def add_last(self, history: Sequence[Row]) -> None:
        if not history[-1].keys() <= set(self._columns):
            self._rewrite(history)
            return
        with self._path.open("a", encoding="utf-8", newline="") as file:
            file.write(csv_text([map(history[-1].get, self._columns)]))

    def _rewrite(self, history: Sequence[Row]) -> None:
        self._columns = columns_of(history)
        write_csv(self._path, [self._columns, *(map(row.get, self._columns) for row in history)])
