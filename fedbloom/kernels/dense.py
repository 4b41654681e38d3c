"""Linear layers in a row, each with its ReLU, on an example a row.

At small batches a layer takes less time than a few lines of Python, so each pass over the whole
stack is one call. It finds the parameters by their addresses.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fedbloom.core.wire import Vector
from fedbloom.kernels.compiler import LANES, Floats, Offsets, Table, compiled
from fedbloom.kernels.lanes import aligned, floats_at, load, splat, total
from fedbloom.kernels.products import inner, outer
from fedbloom.kernels.tiles import ROWS

# The columns of a stack's table. Row 0 is its input, and row i the output of its layer i.
WIDTH, PLACE, WEIGHT, BIAS, RELU, VECTORS, LAST = range(7)


class Linear:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters, self.relu = parameters, False


class Stack:
    """All layers' outputs lie in one array, and all gradients by them in another like it.

    After an output comes one more row, which in the second array is the bias's gradient.
    """

    def __init__(self, examples: int, layers: list[Linear]) -> None:
        self.examples, self.layers = examples, layers
        self.parameters = [parameter for layer in layers for parameter in layer.parameters]
        self._alive = [parameter.data for parameter in self.parameters]  # for the addresses
        rows, self.size = [[layers[0].parameters[0].shape[1], 0, 0, 0, 0]], 0
        for layer in layers:
            width, (weight, bias, *_) = (
                len(layer.parameters[0]),
                [*map(Tensor.data_ptr, layer.parameters), 0],
            )
            rows.append([width, self.size, weight, bias, layer.relu])
            self.size += -(-(examples + 1) * width // LANES) * LANES
        table = np.array([[*row, -(-row[0] // LANES), (row[0] - 1) % LANES + 1] for row in rows])
        widths = table[:, WIDTH]
        starts = np.outer(widths, np.arange(max(examples, *widths[1:])))  # of rows of each width
        self.form = examples, table, starts, np.arange(0, widths.max(), LANES)
        self.weights = int(widths[1:] @ widths[:-1])
        self.has_small_factors = examples * (widths[1:] + widths[:-1]).sum() < self.weights
        widest = int(widths[:-1].max())
        self._block = ROWS * min(8, 1 + examples * widest // 2**14) * widest
        self._output = slice(rows[-1][PLACE], rows[-1][PLACE] + examples * rows[-1][WIDTH])

    def block(self) -> Vector:
        """Room for some rows of any weight: more for a large input, which each block reads."""
        return np.empty(self._block, np.float32)

    def forward(self, x: Vector) -> tuple[Vector, Any]:
        _forward(x, outputs := np.zeros(self.size, np.float32), *self.form)
        return outputs[self._output], (x, outputs)

    def backward(self, kept: Any, dy: Vector, onward: bool) -> tuple[Vector, "Factors"]:
        (x, outputs), deltas = kept, np.zeros(self.size, np.float32)
        deltas[self._output], dx = dy, np.empty(len(x) * onward, np.float32)
        _backward(dx, outputs, deltas, *self.form)
        return dx, Factors(x, outputs, deltas, self)


class Factors(NamedTuple):
    """The weights' gradients d'x, not multiplied out: writing them takes longer than the step."""

    x: Vector
    outputs: Vector
    deltas: Vector
    stack: Stack

    def square(self) -> float:
        """Of all the gradients' values."""
        grams = np.empty(2 * self.stack.examples**2, np.float32)
        return _square(self.x, self.outputs, self.deltas, grams, *self.stack.form)

    def multiplied(self) -> list[Vector]:
        """The gradient of each parameter."""
        examples, table, starts, vectors = self.stack.form
        found, x = [], self.x
        for i, layer in enumerate(self.stack.layers, 1):
            (width, place), below = table[i, :2].tolist(), table[i - 1].tolist()
            c, d, row = (
                aligned(width * below[WIDTH]),
                self.deltas[place:],
                vectors[: below[VECTORS]],
            )
            rows = starts[i - 1]
            outer(d, 1, width, x, rows[:examples], row, below[LAST], c, rows[:width], row, False)
            found += [c, d[examples * width :][:width].copy()][: len(layer.parameters)]
            x = self.outputs[place:]
        return found


def whole(gradients: list[Vector] | Factors) -> list[Vector]:
    return gradients.multiplied() if isinstance(gradients, Factors) else gradients


@compiled
def dot(a: Floats, b: Floats) -> float:
    sums, rest = splat(np.float32(0)), 0.0
    for i in range(0, len(a) - LANES + 1, LANES):
        sums = sums + load(a, i) * load(b, i)
    for i in range(len(a) - len(a) % LANES, len(a)):
        rest += a[i] * b[i]
    return float(total(sums)) + rest


@compiled
def _forward(
    x: Floats, outputs: Floats, examples: int, table: Table, starts: Table, vectors: Offsets
) -> None:
    for i in range(1, len(table)):
        below, width, y = table[i - 1], table[i, WIDTH], outputs[table[i, PLACE] :]
        weight, bias = (
            floats_at(table[i, WEIGHT], width * below[WIDTH]),
            floats_at(table[i, BIAS], width),
        )
        rows, row = starts[i - 1], vectors[: below[VECTORS]]
        inner(x, rows[:examples], row, weight, rows[:width], row, below[LAST], y)
        for start in starts[i, :examples]:
            values = y[start:]
            for j in range(len(bias)):
                values[j] += bias[j]
        for j in range(examples * width * table[i, RELU]):
            y[j] = np.float32(0) if y[j] <= 0 else y[j]
        x = y


@compiled
def _backward(
    dx: Floats, outputs: Floats, deltas: Floats, examples: int, table: Table, starts: Table,
    vectors: Offsets,
) -> None:  # fmt: skip
    """If `dx` is empty, it stops at the first layer."""
    for i in range(len(table) - 1, 0, -1):
        below, width = table[i - 1], table[i, WIDTH]
        y, d = outputs[table[i, PLACE] :], deltas[table[i, PLACE] :]
        for j in range(examples * width * table[i, RELU]):
            d[j] = np.float32(0) if y[j] <= 0 else d[j]
        for start in starts[i, :examples]:
            values, dbias = d[start:], d[examples * width :]
            for j in range(width):
                dbias[j] += values[j]
        if len(c := deltas[below[PLACE] :] if i > 1 else dx):
            weight = floats_at(table[i, WEIGHT], width * below[WIDTH])
            rows, row = starts[i - 1], vectors[: below[VECTORS]]
            outer(
                d, width, 1, weight, rows[:width], row, below[LAST], c, rows[:examples], row, False
            )


@compiled
def _square(
    x: Floats, outputs: Floats, deltas: Floats, grams: Floats, examples: int, table: Table,
    starts: Table, vectors: Offsets,
) -> float:  # fmt: skip
    """|d'x|^2 + |d'1|^2 = sum((d d') * (x x' + 1))"""
    square, xx, dd = 0.0, grams[: examples**2], grams[examples**2 :]
    for i in range(1, len(table)):
        xx[:], dd[:] = table[i, BIAS] != 0, 0
        for j, values, gram in ((i - 1, x, xx), (i, deltas[table[i, PLACE] :], dd)):
            rows, row = starts[j, :examples], vectors[: table[j, VECTORS]]
            inner(values, rows, row, values, rows, row, table[j, LAST], gram)
        square, x = square + dot(dd, xx), outputs[table[i, PLACE] :]
    return square
