"""Draws scores by round: of one run, or of groups of runs as bands."""

import colorsys
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedbloom.errors import printable
from fedbloom.runs import figures
from fedbloom.runs.folder import Row, title
from fedbloom.runs.scores import column_of, series

_SIDES = {
    "train": "training",
    "test": "test set",
    "client": "held out at the clients",
    "worst-client": "worst client",
    "validation": "validation",
}
_WIDTH, _HEIGHT = 4.4, 3.1  # of a panel, in inches
_LEFT, _RIGHT, _BELOW, _ABOVE = 0.85, 0.15, 0.5, 0.12  # its margins
_MARKERS, _DASHES = "osD^vP<X>*h", ("-", "--", "-.", ":")


@dataclass(frozen=True)
class Line:
    name: str
    index: int  # decides its colour, dashes and marks, the same in every panel
    runs: Sequence[Mapping[int, float]]  # it is their mean, in a band of one standard deviation


Panels: TypeAlias = dict[str, list[Line]]  # by the label of their scale


def of_run(history: Sequence[Row]) -> Panels:
    panels: Panels = {}
    for metric in ("accuracy", "rmse", "loss"):
        for index, (side, name) in enumerate(_SIDES.items()):
            if found := series(history, column_of(side, metric)):
                panels.setdefault(title(metric), []).append(Line(name, index, [found]))
    return panels or {"loss": []}


def of_groups(groups: Mapping[str, Sequence[Sequence[Row]]], sides: Sequence[str]) -> Panels:
    """Two panels. Each has the first of these sides that most groups have."""
    panels: Panels = {}
    for metric, among in (
        ("accuracy", sides),
        ("rmse", sides),
        ("loss", sides),
        ("loss", ["train"]),
    ):
        options = {side: _lines(groups, column_of(side, metric)) for side in among}
        side, lines = max(options.items(), key=lambda item: sum(bool(x.runs) for x in item[1]))
        if any(line.runs for line in lines) and len(panels) < 2:
            panels[f"{'held-out' if side == 'client' else side} {title(metric)}"] = lines
    return panels or {"loss": _lines(groups, "train-loss")}


def with_losses(name: str, diverged: int) -> str:
    """The name of a group, some of whose runs are left out."""
    return f"{name} ({diverged} diverged)" if diverged else name


def save(path: Path, panels: Panels, warn: figures.Warn, heading: str = "") -> None:
    with figures.figure(path, (_WIDTH, _HEIGHT), warn, lay_out=False) as drawn:
        draw(drawn, panels, heading)


def pictures(panels: Panels) -> dict[str, bytes]:
    """An SVG for each panel, so that a narrow page can stack them."""
    made = {}
    for label, lines in panels.items():
        with figures.blank((_WIDTH, _HEIGHT)) as (drawn, _):
            draw(drawn, {label: lines})
            made[f"{label} by round"] = figures.as_svg(drawn)
    return made


def _lines(groups: Mapping[str, Sequence[Sequence[Row]]], column: str) -> list[Line]:
    return [
        Line(name, index, [found for history in runs if (found := series(history, column))])
        for index, (name, runs) in enumerate(groups.items())
    ]


def draw(drawn: Figure, panels: Panels, heading: str = "") -> None:
    """The figure grows to hold its legend. Matplotlib's own layout would shrink the panels."""
    width = _WIDTH * len(panels)
    lines = {line.index: line for panel in panels.values() for line in panel}
    heading = textwrap.fill(printable(heading), 42 * len(panels))
    legend, needed = _legend(drawn, [lines[index] for index in sorted(lines)], width)
    width = max(width, needed)
    height = legend + _HEIGHT + (0.1 + 0.2 * len(heading.splitlines())) * bool(heading)
    drawn.set_size_inches(width, height)
    if heading:
        drawn.text(0.5, 1 - 0.1 / height, heading, ha="center", va="top", size="large")
    each = width / len(panels)
    for i, (label, panel) in enumerate(panels.items()):
        box = i * each + _LEFT, legend + _BELOW, each - _LEFT - _RIGHT, _HEIGHT - _BELOW - _ABOVE
        axes = drawn.add_axes((box[0] / width, box[1] / height, box[2] / width, box[3] / height))
        for place, line in enumerate(panel):
            _band(axes, line, place / len(panel))
        axes.set(xlabel="round", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5], integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5]))
        axes.grid(alpha=0.25)
        if "accuracy" in label:
            axes.yaxis.set_major_formatter(PercentFormatter(1))


def _legend(drawn: Figure, lines: list[Line], width: float) -> tuple[float, float]:
    """Below the panels, in as many columns as fit. Returns the inches it needs, up and across."""
    if not lines:
        return 0, 0
    handles = [Line2D([], [], **_style(line.index)) for line in lines]

    def made(columns: int) -> Any:
        look: dict[str, Any] = {"loc": "lower center", "fontsize": 9, "handlelength": 3}
        legend = drawn.legend(handles, ["?"] * len(lines), ncols=columns, **look)
        for text, line in zip(legend.get_texts(), lines, strict=True):
            # Set here, as a legend hides labels that start with "_".
            text.set_text(textwrap.fill(printable(line.name), 48, break_on_hyphens=False))
        return legend

    legend = made(1)
    fitting = int((width - 0.2) / (legend.get_window_extent().width / drawn.dpi + 0.15))
    if min(fitting, len(lines)) > 1:
        legend.remove()
        legend = made(min(fitting, len(lines)))
    box = legend.get_window_extent()
    return box.height / drawn.dpi + 0.12, box.width / drawn.dpi + 0.2


def _band(axes: Any, line: Line, offset: float) -> None:
    """Each line has its marks at other rounds, so that one under another still shows."""
    if not line.runs:
        return
    start = max(map(min, line.runs))
    rounds = sorted({r for run in line.runs for r in run if r >= start})
    # A run that has stopped keeps its last value, so the mean stays that of all.
    columns = [
        np.take([*x.values()], np.searchsorted([*x], rounds, "right") - 1) for x in line.runs
    ]
    values = np.transpose(columns)
    style = _style(line.index)
    mean, step = values.mean(1), max(1, len(rounds) // 4)
    spread = values.std(1, ddof=1) if len(line.runs) > 1 else None
    if spread is not None:
        band = {"color": style["color"], "alpha": 0.15, "lw": 6 * (len(rounds) == 1)}
        axes.fill_between(rounds, mean - spread, mean + spread, **band)
    axes.plot(rounds, mean, markevery=(int(offset * step), step), **style)


def _style(index: int) -> dict[str, Any]:
    hue, shade = (index * 0.618 + 0.12) % 1, (0.28, 0.62, 0.42)[index % 3]
    return {
        "color": f"C{index}" if index < 10 else colorsys.hls_to_rgb(hue, shade, 0.85),
        "linestyle": _DASHES[index % len(_DASHES)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "markerfacecolor": "none",
        "markersize": 5,
        "linewidth": 1.3,
    }
