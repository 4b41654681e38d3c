"""What a person sees during a run: a bar on a terminal, and else a line a round."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from fedbloom.errors import SettingsError, legible
from fedbloom.runs.folder import Row, title
from fedbloom.runs.scores import column_of, own_metrics
from fedbloom.settings import Settings

# Has one of the keys "account", "start", "row", "note", "summary" and, from elsewhere, "error".
# In a comparison, "of" says whose it is, and "late" that its run has ended meanwhile.
Event: TypeAlias = Mapping[str, Any]
Listener: TypeAlias = Callable[[Event], None]
OnRound: TypeAlias = Callable[[Row], object]


def heading(settings: Settings) -> str:
    data = settings.task or f"{Path(settings.dataset).name} with {settings.model}"
    return legible(f"{settings.algorithm} on {data}, {settings.num_clients:,} clients")


def headline(row: Row, whole: bool = False) -> str:
    """Unless it is `whole`, it leaves room for a bar."""
    side = "client" if row.get("test-loss") is None else "test"
    column = partial(column_of, side)
    scores = [column("loss"), column("accuracy"), *[column("auroc"), "client-accuracy"] * whole]
    if row.get(column("rmse")) is not None:
        scores = [column("rmse"), *[column("mae")] * whole, column("r2")]
    if whole:
        scores += map(column, own_metrics(row, side))
    names = {"train-loss": "loss"} | {column: title(column) for column in (*scores, "epsilon")}
    return "  ".join(
        f"{name} {value:.1%}" if "accuracy" in name else f"{name} {value:.4g}"
        for column, name in names.items()
        if (value := row.get(column)) is not None
    )


class Display:
    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._bar: Progress | None = None
        self._rounds = self._first = 0
        self._started, self._told = 0.0, set[str]()

    def __call__(self, event: Event) -> None:
        if "start" in event:
            self._start(event["done"], event["rounds"], event["start"])
        elif "account" in event:  # the runs of a comparison say much the same
            for line in (line for line in event["account"] if line not in self._told):
                self._told.add(line)
                self._say(line)
        elif "row" in event and "late" not in event:
            self._show(event["row"])
        elif "note" in event:
            self._say(event["note"])
        elif "summary" in event:
            self.close()
            self._say(event["summary"])

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _say(self, text: str) -> None:
        encoding = self._console.encoding
        with suppress(OSError, SystemExit):  # rich exits when a pipe closes, but the run goes on
            self._console.print(legible(text).encode(encoding, "backslashreplace").decode(encoding))

    def _start(self, done: int, rounds: int, text: str) -> None:
        self.close()
        self._say(text)
        self._first, self._rounds, self._started = done, rounds, time.monotonic()
        if self._console.is_terminal:
            # Drawn only between rounds, and with the cursor on, so that a debugger can be used.
            self._bar = Progress(
                TextColumn("round {task.completed}/{task.total}"),
                BarColumn(bar_width=14),
                TextColumn("{task.description}"),
                console=self._console,
                auto_refresh=False,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._task = self._bar.add_task("", total=rounds, completed=done)
            self._bar.start()
            self._console.show_cursor()

    def _show(self, row: Row) -> None:
        done = row["round"]
        left = (time.monotonic() - self._started) / (done - self._first) * (self._rounds - done)
        minutes, seconds = divmod(round(left), 60)
        text = f"{headline(row)}  {minutes}:{seconds:02} left"
        if self._bar:
            self._bar.update(self._task, completed=done, description=text, refresh=True)
        else:
            self._say(f"round {done}/{self._rounds}  {text}")


@contextmanager
def following(shown: bool, on_round: OnRound | None = None) -> Iterator[Listener]:
    if on_round is not None and not callable(on_round):
        raise SettingsError(f"on_round must be a function that takes a row, not {on_round!r}.")

    def listener(event: Event) -> None:
        if shown:
            display(event)
        if on_round is not None and "row" in event:
            on_round({**event["row"], **event.get("of", {})})

    with closing(Display()) as display:
        yield listener


def to_file(path: Path) -> Listener:
    """Pass events on to the process that follows this file."""

    def append(event: Event) -> None:
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")

    return append
