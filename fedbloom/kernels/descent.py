"""Steps of SGD on a chain, without autograd and without the optimizer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedbloom.algorithms.rule import Correction
from fedbloom.core.wire import Vector
from fedbloom.kernels.chain import Chain
from fedbloom.kernels.compiler import Floats, Offsets, compiled
from fedbloom.kernels.dense import Product, dot, whole
from fedbloom.kernels.lanes import aligned
from fedbloom.kernels.layer import flat, placement
from fedbloom.kernels.products import outer
from fedbloom.kernels.tiles import ROWS

_ABSENT = np.zeros(0, np.float32)
_OPTIONS = ("momentum", "nesterov", "dampening", "maximize")


class Descent:
    """It keeps its momentum in the optimizer, which can therefore take any of the steps."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        parameters: Sequence[Tensor],
        groups: Mapping[int, Mapping[str, Any]],  # the optimizer's, by a parameter's position
        correction: Correction,
    ) -> None:
        self._updates: dict[int, _Update] = {}
        for i, p in enumerate(parameters):
            velocity, group = None, groups[i]
            if group["momentum"]:  # zeros give what PyTorch's first step does
                velocity = optimizer.state[p].setdefault("momentum_buffer", torch.zeros_like(p))
            lists = correction.anchor, correction.shift, correction.gradient_sum
            tensors = p, velocity, *(each[i] if each else None for each in lists)
            self._updates[id(p)] = _Update(tensors, group, correction.pull)
        self._plans: dict[Chain, list[_Update]] = {}
        self._parameters, self._optimizer = parameters, optimizer
        self._placed = self._placements()
        self._data = [parameter.data for parameter in parameters]

    def is_current(self) -> bool:
        return self._placements() == self._placed

    def _placements(self) -> list[object]:
        kinds = ([bool(g[option]) for option in _OPTIONS] for g in self._optimizer.param_groups)
        return [*map(placement, self._parameters), *kinds]

    def undo(self) -> None:
        """What a loss did to the parameters, so that PyTorch can take the step from its start."""
        for parameter, data in zip(self._parameters, self._data, strict=True):
            parameter.data, parameter.grad = data, None

    def takes(self, chain: Chain) -> bool:
        """Each trained parameter must be used once, and no other."""
        if chain not in self._plans:
            used = [*map(id, chain.parameters)]
            fits = sorted(used) == sorted(self._updates)
            self._plans[chain] = [self._updates[i] for i in used] if fits else []
        return bool(self._plans[chain])

    def step(self, chain: Chain, kept: list[Any], dy: Vector, bound: float) -> None:
        """After `chain.forward`, from the loss's gradient by the output."""
        _, gradients = chain.backward(kept, dy, chain.first_with_parameters)
        for i, parameter in enumerate(chain.parameters):
            if parameter.grad is not None:  # the loss has read it, as a penalty does
                gradients[i] = whole(gradients[i]) + flat(parameter.grad.to_dense().contiguous())
            elif bound and isinstance(gradients[i], Product) and not gradients[i].is_smaller():
                gradients[i] = whole(gradients[i])
        scale = 1.0
        if bound:
            squares = (g.square() if isinstance(g, Product) else dot(g, g) for g in gradients)
            if (norm := math.sqrt(abs(sum(squares)))) > bound:
                scale = bound / norm if norm < math.inf else math.nan
        for update, gradient in zip(self._plans[chain], gradients, strict=True):
            update.take(gradient, scale)


class _Update:
    def __init__(
        self, tensors: Sequence[Tensor | None], group: Mapping[str, Any], pull: float
    ) -> None:
        y, velocity, anchor, shift, total = (_ABSENT if t is None else flat(t) for t in tensors)
        self._arrays = y, velocity, anchor, shift, total
        self._group, self._pull, self._block = group, float(pull), _ABSENT
        self._alone = not any(map(len, self._arrays[1:]))

    def take(self, gradient: Any, scale: float) -> None:
        group = self._group
        rate, decay = float(group["lr"]), float(group["weight_decay"])
        momentum = float(group["momentum"]) if len(self._arrays[1]) else 0.0
        if not isinstance(gradient, Product):
            _descend(gradient, scale, 0, *self._arrays, rate, momentum, decay, self._pull)
        elif self._alone and not decay:
            gradient.add_to(self._arrays[0], -scale * rate)
        else:
            x, w = gradient.layer.x, gradient.layer.w
            if not len(self._block):  # more rows at a time for a large x, which each reads again
                rows = ROWS * min(8, 1 + len(gradient.x) // 2**14)
                self._block = aligned(rows * len(self._arrays[0]) // len(w.starts))
            given = gradient.d, gradient.x, *x, w.starts, self._block, scale
            _descend_rows(*given, *self._arrays, rate, momentum, decay, self._pull)


@compiled
def _descend(
    g: Floats, scale: float, start: int, y: Floats, velocity: Floats, anchor: Floats, shift: Floats,
    gradient_sum: Floats, rate: float, momentum: float, decay: float, pull: float,
) -> None:  # fmt: skip
    """A step for the values from `start` on. Each loop is simple, so that LLVM vectorises it."""
    y, velocity, anchor = y[start:], velocity[start:], anchor[start:]
    shift, gradient_sum = shift[start:], gradient_sum[start:]
    for i in range(len(g) if scale != 1 else 0):
        g[i] *= scale
    for i in range(min(len(g), len(gradient_sum))):
        gradient_sum[i] += g[i]
    for i in range(min(len(g), len(anchor))):
        g[i] += pull * (y[i] - anchor[i])
    for i in range(min(len(g), len(shift))):
        g[i] += shift[i]
    for i in range(len(g) if decay else 0):
        g[i] += decay * y[i]
    if momentum:
        for i in range(len(g)):
            velocity[i] = momentum * velocity[i] + g[i]
            y[i] -= rate * velocity[i]
    else:
        for i in range(len(g)):
            y[i] -= rate * g[i]


@compiled
def _descend_rows(
    d: Floats, x: Floats, examples: Offsets, vectors: Offsets, last: int, rows: Offsets,
    block: Floats, scale: float, y: Floats, velocity: Floats, anchor: Floats, shift: Floats,
    gradient_sum: Floats, rate: float, momentum: float, decay: float, pull: float,
) -> None:  # fmt: skip
    """The gradient d'x exists only a `block` at a time, which never leaves the cache."""
    width = len(y) // len(rows)
    for row in range(0, len(rows), len(block) // width):
        count = min(len(block) // width, len(rows) - row)
        outer(
            d[row:], 1, len(rows), x, examples, vectors, last, block, rows[:count], vectors, False
        )
        _descend(
            block[: count * width], scale, row * width, y, velocity, anchor, shift, gradient_sum,
            rate, momentum, decay, pull,
        )  # fmt: skip
