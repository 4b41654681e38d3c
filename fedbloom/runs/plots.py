"""The pictures of a run's data and of its mistakes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedbloom.core.wire import Vector
from fedbloom.runs.figures import Warn, figure

_NAMED_CLASSES = 20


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


def _short(name: str) -> str:
    return name if len(name) <= 24 else name[:23] + "…"
