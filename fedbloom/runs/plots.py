"""The plots of a run, and of several."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedbloom.core.wire import Vector
from fedbloom.errors import legible
from fedbloom.files import replacing
from fedbloom.runs import folder
from fedbloom.runs.folder import Row

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a label is text, whatever dollar signs it has
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_NAMED_CLASSES = 20
Warn = Callable[[str], None]


@contextmanager
def figure(path: Path, size: tuple[float, float], warn: Warn) -> Iterator[Figure]:
    """A figure that is saved on exit. `warn` hears of characters that the font lacks."""
    with mpl.rc_context(_STYLE), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        FigureCanvasAgg(drawn := Figure(size, dpi=130, layout="constrained"))
        yield drawn
        ConstrainedLayoutEngine().execute(drawn)  # left to `savefig`, all is drawn twice
        drawn.set_layout_engine(None)
        with replacing(path) as file:
            drawn.savefig(file, format=path.suffix.removeprefix(".") or "png")
    codes = re.findall(r"Glyph (\d+) ", " ".join(str(warning.message) for warning in caught))
    if missing := "".join(dict.fromkeys(chr(int(code)) for code in codes)):
        warn(
            f"The font lacks {missing[:10]!r}, so {path.name} shows boxes there. Name a font that "
            "has them as font.family in your matplotlibrc."
        )


def series(history: Sequence[Row], column: str) -> tuple[list[int], list[float]]:
    rows = [row for row in history if row.get(column) is not None]
    return [row["round"] for row in rows], [row[column] for row in rows]


def _name(column: str) -> str:
    return "test " * (column in ("accuracy", "rmse", "mae")) + folder.title(column)


def _frame(axes: Any, label: str) -> None:
    axes.set(xlabel="round", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.25)
    if "accuracy" in label:
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def curves(path: Path, history: Sequence[Row], title: str, warn: Warn) -> None:
    panels = {
        "loss": ("train-loss", "test-loss", "client-loss"),
        "accuracy": ("accuracy", "client-accuracy", "worst-client-accuracy"),
        "error": ("rmse", "client-rmse", "mae", "client-mae"),
    }
    lines = {
        label: {c: points for c in columns if (points := series(history, c))[0]}
        for label, columns in panels.items()
    }
    lines = {label: found for label, found in lines.items() if found or label == "loss"}
    with figure(path, (5 * len(lines), 3.8), warn) as drawn:
        drawn.suptitle(title)
        row = drawn.subplots(1, len(lines), squeeze=False)[0]
        for axes, (label, found) in zip(row, lines.items(), strict=True):
            for column, (rounds, values) in found.items():
                name = _name(column)
                axes.plot(rounds, values, marker="." if len(rounds) <= 30 else "", label=name)
            _frame(axes, label)
            if found:
                axes.legend()


def partition(
    path: Path, sizes: Vector, labels: Sequence[Vector] | None, classes: Sequence[str], warn: Warn
) -> None:
    shown = len(labels) if labels else min(len(sizes), 100)
    with figure(path, (8, 4), warn) as drawn:
        axes = drawn.subplots()
        if labels:
            present = np.unique(np.concatenate(labels))
            codes = [np.searchsorted(present, held) for held in labels]
            counts = np.array([np.bincount(c, minlength=len(present)) for c in codes])
            if len(present) <= _NAMED_CLASSES:
                names = [classes[i] if 0 <= i < len(classes) else str(i) for i in present]
                _stacked(drawn, axes, counts, names)
            else:
                image = axes.imshow(counts.T, aspect="auto", cmap="Blues", interpolation="nearest")
                drawn.colorbar(image, label="examples")
                axes.set_ylabel("class")
        else:
            axes.bar(range(shown), sizes[:shown].clip(0))
            axes.set_ylabel("examples")
        some = f" (the first {shown} of {len(sizes):,})" if shown < len(sizes) else ""
        axes.set(xlabel="client", title=f"{'Labels' if labels else 'Examples'} by client{some}")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _stacked(drawn: Figure, axes: Any, counts: Vector, names: Sequence[str]) -> None:
    colours = mpl.colormaps["tab10" if len(names) <= 10 else "tab20"]
    bottoms = counts.cumsum(1) - counts
    bars = [
        axes.bar(range(len(counts)), counts[:, i], bottom=bottoms[:, i], color=colours(i))
        for i in range(len(names))
    ]
    axes.set(ylabel="examples", ylim=(0, 1.04 * counts.sum(1).max()))
    legend = drawn.legend(bars, ["?"] * len(bars), loc="outside right center", fontsize="small")
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(_short(name))  # set here, as a legend hides labels that start with "_"


def confusion(path: Path, counts: Vector, classes: Sequence[str], warn: Warn) -> None:
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    with figure(path, (6.6, 5.6), warn) as drawn:
        axes = drawn.subplots()
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
        drawn.colorbar(image, label="share of the true class")
        axes.set(xlabel="predicted", ylabel="true", title="Confusion matrix")
        if len(classes) <= _NAMED_CLASSES:
            names = [_short(name) for name in classes]
            tilt = 45 if max(map(len, names)) > 3 else 0
            axes.set_xticks(
                range(len(names)), names, rotation=tilt, ha="right" if tilt else "center"
            )
            axes.set_yticks(range(len(names)), names)
            for i, j in zip(*np.nonzero(counts), strict=True):
                colour = "white" if shares[i, j] > 0.5 else "black"
                axes.text(j, i, f"{counts[i, j]:.0f}", ha="center", va="center", c=colour, size=7)


def overlay(path: Path, groups: Mapping[str, Sequence[Sequence[Row]]], warn: Warn) -> None:
    """A line for each group of runs: their mean, in a band of one standard deviation."""
    runs = [history for histories in groups.values() for history in histories]
    choices = [("accuracy", "client-accuracy", "rmse", "client-rmse"), ("test-loss", "client-loss")]
    choices.append(("train-loss",))
    measured = [[c for c in options if any(series(h, c)[0] for h in runs)] for options in choices]
    columns = [found[0] for found in measured if found][:2] or ["train-loss"]
    with figure(path, (5 * len(columns) + 1.5, 3.9), warn) as drawn:
        row = drawn.subplots(1, len(columns), squeeze=False)[0]
        for axes, column in zip(row, columns, strict=True):
            lines = [_band(axes, i, group, column) for i, group in enumerate(groups.values())]
            _frame(axes, _name(column))
        legend = drawn.legend(lines, ["?"] * len(lines), loc="outside right center")
        for text, name in zip(legend.get_texts(), groups, strict=True):
            text.set_text(legible(name))


def _band(axes: Any, index: int, histories: Sequence[Sequence[Row]], column: str) -> Any:
    by_round = [dict(zip(*series(history, column), strict=True)) for history in histories]
    rounds = sorted(set.intersection(*map(set, by_round))) if by_round else []
    values = np.array([[run[r] for run in by_round] for r in rounds]).reshape(
        len(rounds), len(by_round)
    )
    mean, colour = values.sum(1) / max(len(by_round), 1), f"C{index % 10}"
    if len(by_round) > 1:
        spread = values.std(1, ddof=1)
        axes.fill_between(rounds, mean - spread, mean + spread, color=colour, alpha=0.15, lw=0)
    style = ("-", "--", "-.", ":")[index % 4]  # so that a line under another still shows
    return axes.plot(rounds, mean, color=colour, ls=style, marker="." * (len(rounds) <= 10))[0]


def _short(name: str) -> str:
    return name if len(name) <= 24 else name[:23] + "…"
