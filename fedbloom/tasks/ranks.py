"""The area under the ROC curve, from whole numbers that clients can add up and mask.

For each class, the log-odds that the model gives it are counted in fine bins: apart for the
examples of that class and for the rest. Each bin also sums where in it they lie, and the squares
of that, which ranks those that share one. Two classes need only one such histogram.
"""

from typing import Any

import numpy as np
import torch

from fedbloom.core.wire import Vector

_BINS, _ALL_BINS = 2**14, 2**16  # for one class, and for all together
_STEPS = 2**12  # within a bin
_SIDES: tuple[Any, Any] = ("left", "right")  # a tie counts half
_FINE, _FAR = 0.1, 100.0  # log-odds from chance: up to the first, bins are even; then they grow


def shape(classes: int) -> tuple[int, ...]:
    """(power of the place, class, rest or own, bin)"""
    scored = 1 if classes == 2 else classes
    return 3, scored, 2, min(_BINS, max(_ALL_BINS // scored, 128))


def sums(scores: Vector, true: Vector) -> Vector:
    """`scores` are logits, a row for each example."""
    classes = scores.shape[1]
    _, scored, _, bins = form = shape(classes)
    odds = _log_odds(scores)[:, -scored:]
    where = np.arcsinh((odds + np.log(classes - 1)) / _FINE) / np.arcsinh(_FAR / _FINE)
    steps = ((where + 1) * (bins * _STEPS / 2)).clip(0, bins * _STEPS - 1).astype(np.int64)
    bin_, place = np.divmod(steps, _STEPS)
    own = true[:, None] == np.arange(classes)[-scored:]
    cells = ((2 * np.arange(scored) + own) * bins + bin_).ravel()
    totals = [np.bincount(cells, place.ravel() ** power, 2 * scored * bins) for power in range(3)]
    return np.array(totals, np.int64).reshape(form)


def auroc(total: Vector) -> float | None:
    """The mean over the classes that occur, each against the rest. None if only one does."""
    rest, own = total[0, :, 0], total[0, :, 1]
    pairs = own.sum(1) * rest.sum(1).astype(np.float64)
    won = (own * (rest.cumsum(1) - rest)).sum(1).astype(np.float64)
    classes, bins = np.nonzero(own * rest)
    count, places, squares = total.transpose(0, 2, 1, 3)[:, :, classes, bins]
    mean = places / count  # within a bin, both sides are taken to be normal
    spread = np.sqrt(abs(squares / count - mean**2).sum(0)) + 1e-9
    share = torch.special.ndtr(torch.from_numpy((mean[1] - mean[0]) / spread)).numpy()
    np.add.at(won, classes, count.prod(0) * share)
    return float((won[pairs > 0] / pairs[pairs > 0]).mean()) if pairs.any() else None


def exact_auroc(scores: Vector, true: Vector) -> float | None:
    """Where all the scores are at hand."""
    odds, areas = _log_odds(scores).round(12), []
    for label in np.unique(true):
        own, rest = odds[true == label, label], np.sort(odds[true != label, label])
        below = sum(np.searchsorted(rest, own, side).sum() for side in _SIDES) / 2
        areas += [below / (len(own) * len(rest))] if len(rest) else []
    return float(np.mean(areas)) if areas else None


def _log_odds(scores: Vector) -> Vector:
    """log(p / (1 - p)), also where p is too near 1 for a float."""
    scores = np.nan_to_num(scores.astype(np.float64)).clip(-1e30, 1e30)
    rows, best = np.arange(len(scores)), scores.argmax(1)
    shifted = scores - scores[rows, best][:, None]
    powers = np.exp(shifted)
    powers[rows, best] = 0
    others = powers.sum(1, keepdims=True) - powers + 1
    others[rows, best] = powers.sum(1)
    return np.asarray(shifted - np.log(np.maximum(others, 1e-300)))
