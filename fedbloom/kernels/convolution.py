"""A convolution, max pooling and ReLU as one layer, of which any part may be absent."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fedbloom.core.wire import Vector
from fedbloom.kernels.compiler import LANES, Floats, Offsets, compiled
from fedbloom.kernels.lanes import aligned, first, load, splat, store, total, where
from fedbloom.kernels.layer import flat
from fedbloom.kernels.maps import Maps, Sides
from fedbloom.kernels.products import inner, outer


class Window(NamedTuple):
    size: Sides
    stride: Sides
    dilation: Sides

    @classmethod
    def of_one_cell(cls, dimensions: int) -> "Window":
        return cls(*[(1,) * dimensions] * 3)

    def places(self, sides: Sides) -> Sides:
        each = zip(sides, *self, strict=True)
        return tuple((side - gap * (size - 1) - 1) // step + 1 for side, size, step, gap in each)


class _Tables(NamedTuple):
    middle: Maps  # after the convolution
    taps: Vector  # of a patch, in the source
    patches: Vector  # their corners
    planes: Vector  # of the middle
    cells: Vector
    pooling: tuple[Vector, Vector, Vector, Vector, Vector]


@lru_cache(256)
def _tables(source: Maps, kernel: Window | None, pool: Window, target: Maps) -> _Tables:
    middle, taps, patches = source, source.planes(), source.planes()
    if kernel:
        middle = Maps(target.channels, kernel.places(source.padded), (0,) * len(source.sides))
        taps = source.across(source.grid(kernel.size, kernel.dilation))
        patches = source.grid(middle.sides, kernel.stride)
    corners, window = middle.grid(target.sides, pool.stride), middle.grid(pool.size, pool.dilation)
    pooling = middle.planes(), corners, window, target.planes(), target.cells()
    return _Tables(middle, taps, patches, middle.planes(), middle.cells(), pooling)


@dataclass
class Block:
    examples: int
    source: Maps
    parameters: list[Tensor]  # the weight, and the bias if there is one
    kernel: Window | None
    pool: Window
    target: Maps
    relu: bool = False

    def forward(self, x: Vector) -> tuple[Vector, Any]:
        t = _tables(self.source, self.kernel, self.pool, self.target)
        (weight, bias), taps = self._values(), len(t.taps)
        y, (z,) = self.target.new(len(x)), t.middle.new(1)
        winners = aligned(*y.shape)
        for i, group in enumerate(x):
            if self.kernel:
                outer(weight, taps, 1, group, t.taps, t.patches, LANES, z, t.planes, t.cells, False)
            left = self.examples - i * LANES
            _pool(z if self.kernel else group, *t.pooling, bias, self.relu, left, y[i], winners[i])
        return y, (x, winners, weight)

    def backward(self, kept: Any, dy: Vector, onward: bool) -> tuple[Vector, list[Any]]:
        t, (x, winners, weight) = _tables(self.source, self.kernel, self.pool, self.target), kept
        dweight, dbias = np.zeros_like(weight), np.zeros(len(t.planes), np.float32)
        dx, (dz,), taps = aligned(*x.shape), t.middle.new(1), len(t.taps)
        for i, group in enumerate(dx):
            _unpool(dz if self.kernel else group, *t.pooling, dbias, dy[i], winners[i])
            if self.kernel:
                inner(dz, t.planes, t.cells, x[i], t.taps, t.patches, LANES, dweight)
            if self.kernel and onward:
                group.fill(0)
                outer(weight, 1, taps, dz, t.planes, t.cells, LANES, group, t.taps, t.patches, True)
        return dx, [dweight, dbias][: len(self.parameters)]

    def _values(self) -> list[Vector]:
        absent = np.zeros(self.target.channels, np.float32)
        return [*map(flat, self.parameters), absent, absent][:2]


@compiled
def _pool(
    z: Floats, planes: Offsets, corners: Offsets, window: Offsets, y_planes: Offsets,
    y_cells: Offsets, bias: Floats, relu: bool, examples: int, y: Floats, winners: Floats,
) -> None:  # fmt: skip
    """As in PyTorch, the first of equals wins, and so does NaN. A winner of -1 is no cell."""
    zero, none, real = splat(np.float32(0)), splat(np.float32(-1)), first(min(examples, LANES))
    for channel in range(len(planes)):
        shift = splat(bias[channel])
        for i in range(len(corners)):
            corner = planes[channel] + corners[i]
            best, winner = load(z, corner) + shift, zero
            for k in range(1, len(window)):
                value = load(z, corner + window[k]) + shift
                wins = (value > best) | (value != value)
                best, winner = where(wins, value, best), where(wins, splat(np.float32(k)), winner)
            if relu:
                best, winner = where(best <= zero, zero, best), where(best <= zero, none, winner)
            store(y, y_planes[channel] + y_cells[i], where(real, best, zero))
            store(winners, y_planes[channel] + y_cells[i], where(real, winner, none))


@compiled
def _unpool(
    dz: Floats, planes: Offsets, corners: Offsets, window: Offsets, y_planes: Offsets,
    y_cells: Offsets, dbias: Floats, dy: Floats, winners: Floats,
) -> None:  # fmt: skip
    zero, plane = splat(np.float32(0)), len(dz) // len(planes)
    for channel in range(len(planes)):
        passed = zero
        for cell in range(planes[channel], planes[channel] + plane, LANES):
            store(dz, cell, zero)
        for i in range(len(corners)):
            gradient = load(dy, y_planes[channel] + y_cells[i])
            winner = load(winners, y_planes[channel] + y_cells[i])
            passed = passed + where(zero <= winner, gradient, zero)
            for k in range(len(window)):
                cell = planes[channel] + corners[i] + window[k]
                share = where(winner != splat(np.float32(k)), zero, gradient)
                store(dz, cell, load(dz, cell) + share)
        dbias[channel] += total(passed)
