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
from fedbloom.kernels.dense import Factors, dot, whole
from fedbloom.kernels.layer import flat, placement
from fedbloom.kernels.updates import descend, descend_stack

_OPTIONS = ("momentum", "nesterov", "dampening", "maximize")


class Descent:
    """It keeps its momentum in the optimizer, which can therefore take any of the steps.

    The correction's tensors must be laid out just as the parameters.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        parameters: Sequence[Tensor],
        groups: Mapping[int, Mapping[str, Any]],  # the optimizer's, by a parameter's position
        correction: Correction,
    ) -> None:
        self._optimizer, self._parameters, self._groups = optimizer, parameters, groups
        self._data, self._pull = [parameter.data for parameter in parameters], correction.pull
        self._tensors: list[list[Tensor | None]] = []  # kept, for their addresses
        for i, p in enumerate(parameters):
            velocity = None
            if groups[i]["momentum"]:  # zeros give what PyTorch's first step does
                state = optimizer.state[p]
                velocity = state["momentum_buffer"] = state.get(
                    "momentum_buffer", torch.zeros_like(p)
                )
            lists = correction.anchor, correction.shift, correction.gradient_sum
            self._tensors.append([p, velocity, *(each[i] if each else None for each in lists)])
        self._addresses = np.array(
            [[0 if t is None else t.data_ptr() for t in row] for row in self._tensors]
        )
        self._placed, self._plans = self._placements(), dict[Chain, list[Vector]]()
        self.read_rates()

    def read_rates(self) -> None:
        rows = [
            (g["lr"], g["momentum"], g["weight_decay"], self._pull) for g in self._groups.values()
        ]
        self._numbers = np.array([float(n) for row in rows for n in row], np.float32)

    def is_current(self) -> bool:
        return self._placements() == self._placed

    def undo(self) -> None:
        """What a loss did to the parameters, so that PyTorch can take the step from its start."""
        for parameter, data in zip(self._parameters, self._data, strict=True):
            parameter.data, parameter.grad = data, None

    def takes(self, chain: Chain) -> bool:
        """Each trained parameter must be used once, and no other."""
        if chain not in self._plans:
            positions = {id(parameter): i for i, parameter in enumerate(self._parameters)}
            fits = sorted(map(id, chain.parameters)) == sorted(positions)
            layers = chain.layers[chain.first_with_parameters :] if fits else []
            plan = ([positions[id(p)] for p in layer.parameters] for layer in layers)
            self._plans[chain] = [np.array(each, np.int64) for each in plan]
        return bool(self._plans[chain])

    def step(self, chain: Chain, kept: list[Any], dy: Vector, bound: float) -> None:
        """After `chain.forward`, from the loss's gradient by the output."""
        _, by_layer = chain.backward(kept, dy, chain.first_with_parameters)
        if any(parameter.grad is not None for parameter in self._parameters):
            by_layer = self._with_own_gradients(chain, by_layer)
        scale = 1.0
        if bound:
            by_layer = [
                g if isinstance(g, Factors) and g.stack.has_small_factors else whole(g)
                for g in by_layer
            ]
            if (norm := math.sqrt(abs(sum(map(_square, by_layer))))) > bound:
                scale = bound / norm if norm < math.inf else math.nan
        for positions, gradients in zip(self._plans[chain], by_layer, strict=True):
            if isinstance(gradients, Factors):
                descend_stack(gradients, scale, positions, self._addresses, self._numbers)
                continue
            for i, gradient in zip(positions.tolist(), gradients, strict=True):
                descend(gradient, scale, 0, i, self._addresses, self._numbers)

    def _with_own_gradients(self, chain: Chain, by_layer: list[Any]) -> list[Any]:
        """Those of parameters that the loss has read, as a penalty does."""
        by_layer = [*map(whole, by_layer)]
        gradients = (gradient for each in by_layer for gradient in each)
        for parameter, gradient in zip(chain.parameters, gradients, strict=True):
            if parameter.grad is not None:
                gradient += flat(parameter.grad.to_dense().contiguous())
        return by_layer

    def _placements(self) -> list[object]:
        kinds = ([bool(g[option]) for option in _OPTIONS] for g in self._optimizer.param_groups)
        return [*map(placement, self._parameters), *kinds]


def _square(gradients: list[Vector] | Factors) -> float:
    return (
        gradients.square() if isinstance(gradients, Factors) else sum(dot(g, g) for g in gradients)
    )
