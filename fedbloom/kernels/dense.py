"""A linear layer with its ReLU, on an example a row."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fedbloom.core.wire import Vector
from fedbloom.kernels.compiler import LANES, Floats, compiled
from fedbloom.kernels.lanes import aligned, load, splat, total
from fedbloom.kernels.layer import flat
from fedbloom.kernels.products import inner, outer


class Rows(NamedTuple):
    """Where the vectors of a matrix lie."""

    starts: Vector
    vectors: Vector  # in a row
    last: int  # the lanes of the last of them


@lru_cache(256)
def _rows(height: int, width: int) -> Rows:
    return Rows(np.arange(height) * width, np.arange(0, width, LANES), (width - 1) % LANES + 1)


class Product(NamedTuple):
    """A weight's gradient d'x, not multiplied out: writing it would take longer than the step."""

    d: Vector
    x: Vector
    layer: "Dense"

    def add_to(self, c: Vector, factor: float) -> None:
        x, w = self.layer.x, self.layer.w
        outer(self.d * factor, 1, len(w.starts), self.x, *x, c, w.starts, w.vectors, True)

    def is_smaller(self) -> bool:
        """Whether `square` takes less work than multiplying it out."""
        return len(self.d) + len(self.x) < self.layer.weight.size

    def square(self) -> float:
        """|d'x|^2 = sum((d d') * (x x'))"""
        dd, xx = grams = np.zeros((2, len(self.layer.x.starts) ** 2), np.float32)
        for values, rows, gram in zip(
            (self.d, self.x), (self.layer.y, self.layer.x), grams, strict=True
        ):
            inner(values, rows.starts, rows.vectors, values, *rows, gram)
        return dot(dd, xx)


def whole(gradient: Vector | Product) -> Vector:
    if not isinstance(gradient, Product):
        return gradient
    d, x, layer = gradient
    c, w = aligned(layer.weight.size), layer.w
    outer(d, 1, len(w.starts), x, *layer.x, c, w.starts, w.vectors, False)
    return c


class Dense:
    def __init__(self, examples: int, parameters: list[Tensor]) -> None:
        self.parameters, self.relu, (outputs, inputs) = parameters, False, parameters[0].shape
        self.weight, self._bias, *_ = *map(flat, parameters), np.zeros(outputs, np.float32)
        self.x, self.y = _rows(examples, inputs), _rows(examples, outputs)
        self.w = _rows(outputs, inputs)

    def forward(self, x: Vector) -> tuple[Vector, Any]:
        y = np.zeros(len(self.y.starts) * len(self._bias), np.float32)
        inner(x, self.x.starts, self.x.vectors, self.weight, *self.w, y)
        _finish(y, self._bias, self.relu)
        return y, (x, y)

    def backward(self, kept: Any, dy: Vector, onward: bool) -> tuple[Vector, list[Any]]:
        (x, y), dx, dbias = kept, dy, np.zeros(len(self._bias), np.float32)
        _unfinish(y, dy, dbias, self.relu)
        if onward:
            dx = np.empty(len(x), np.float32)
            outer(dy, len(dbias), 1, self.weight, *self.w, dx, self.x.starts, self.x.vectors, False)
        return dx, [Product(dy, x, self), dbias][: len(self.parameters)]


@compiled
def dot(a: Floats, b: Floats) -> float:
    sums, rest = splat(np.float32(0)), 0.0
    for i in range(0, len(a) - LANES + 1, LANES):
        sums = sums + load(a, i) * load(b, i)
    for i in range(len(a) - len(a) % LANES, len(a)):
        rest += a[i] * b[i]
    return float(total(sums)) + rest


@compiled
def _finish(y: Floats, bias: Floats, relu: bool) -> None:
    for start in range(0, len(y), len(bias)):
        row = y[start:]
        for i in range(len(bias)):
            value = row[i] + bias[i]
            row[i] = np.float32(0) if relu and value <= 0 else value


@compiled
def _unfinish(y: Floats, dy: Floats, dbias: Floats, relu: bool) -> None:
    for start in range(0, len(y), len(dbias)):
        row, gradients = y[start:], dy[start:]
        for i in range(len(dbias)):
            gradients[i] = np.float32(0) if relu and row[i] <= 0 else gradients[i]
            dbias[i] += gradients[i]
