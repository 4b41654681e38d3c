"""Compiled layers in a row, for one shape of batch: on their own, or under autograd."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fedbloom.core.wire import Vector
from fedbloom.kernels.dense import whole
from fedbloom.kernels.layer import Layer, flat


class Call(NamedTuple):
    """One of PyTorch's functions, with all its arguments but the input."""

    function: Callable[..., Tensor]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x, *self.args, **self.kwargs)


class Tap:
    """A layer that changes nothing. It keeps a list: its input, then a gradient to add to that."""

    def __init__(self) -> None:
        self.parameters: list[Tensor] = []

    def forward(self, x: Vector) -> tuple[Vector, Any]:
        return x, [x]

    def backward(self, kept: Any, dy: Vector, onward: bool) -> tuple[Vector, Any]:
        return sum(kept[1:], dy), []


@dataclass(eq=False)
class Chain:
    layers: list[Layer]
    shape: tuple[int, ...]  # of the output
    calls: list[Call]  # the same in PyTorch
    ending: list[Call]  # what PyTorch then does to the output
    scores: bool  # whether the output is logits, from which the ending makes only log-probabilities

    @cached_property
    def parameters(self) -> list[Tensor]:
        return [parameter for layer in self.layers for parameter in layer.parameters]

    def forward(self, inputs: Tensor) -> tuple[Vector, list[Any]]:
        x, kept = flat(inputs.contiguous()), []
        for layer in self.layers:
            x, needed = layer.forward(x)
            kept.append(needed)
        return x, kept

    def backward(self, kept: list[Any], dy: Vector, first: int) -> tuple[Vector, list[Any]]:
        """Back to the layer `first`; to the input if that is -1. The gradients come by layer."""
        gradients: list[Any] = []
        for i in range(len(self.layers) - 1, max(first, 0) - 1, -1):
            dy, found = self.layers[i].backward(kept[i], dy, i > first)
            gradients.insert(0, found)
        return dy, gradients

    def tapped(self, kept: list[Any]) -> list[Vector]:
        """What its `Tap` has kept."""
        return next(k for k, layer in zip(kept, self.layers, strict=True) if type(layer) is Tap)  # type: ignore[no-any-return]

    @cached_property
    def first_with_parameters(self) -> int:
        return next(i for i, layer in enumerate(self.layers) if layer.parameters)

    def ended(self, output: Tensor) -> Tensor:
        return _through(self.ending, output)

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.ended(_Chained.apply(self, inputs, *self.parameters))


def _through(calls: list[Call], x: Tensor) -> Tensor:
    for call in calls:
        x = call(x)
    return x


class _Chained(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Chain, inputs: Tensor, *parameters: Tensor) -> Tensor:
        ctx.chain, ctx.random = chain, torch.get_rng_state()
        y, ctx.kept = chain.forward(inputs)
        ctx.save_for_backward(inputs, *parameters)  # so that autograd notices a change to them
        return torch.from_numpy(y.reshape(chain.shape).copy())  # the last layer may have kept y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        chain, given = ctx.chain, ctx.saved_tensors
        if torch.is_grad_enabled():
            return None, *_differentiable(chain.calls, given, dy, ctx.random)
        trained = ([p.requires_grad for p in layer.parameters] for layer in chain.layers)
        first = -1 if given[0].requires_grad else [*map(any, trained)].index(True)
        own = flat(dy.clone(memory_format=torch.contiguous_format))
        dx, by_layer = chain.backward(ctx.kept, own, first)
        gradients = [gradient for each in by_layer for gradient in whole(each)]
        skipped = [None] * (len(given) - 1 - len(gradients))
        return None, *map(_as_gradient, [dx, *skipped, *gradients], given)


def _differentiable(
    calls: list[Call], given: Sequence[Tensor], dy: Tensor, random: Tensor
) -> list[Tensor | None]:
    """For gradients of gradients, PyTorch does it all again. Views keep out the input's history."""
    views = {id(tensor): tensor.view_as(tensor) for tensor in given if tensor.requires_grad}
    x, calls = tree_map_only(Tensor, lambda t: views.get(id(t), t), (given[0], calls))
    with torch.random.fork_rng([]):
        torch.set_rng_state(random)
        output = _through(calls, x.clone())
    gradients = torch.autograd.grad(output, [*views.values()], dy, create_graph=True)
    found = dict(zip(views, gradients, strict=True))
    return [found.pop(id(tensor), None) for tensor in given]


def _as_gradient(array: Any, of: Tensor) -> Tensor | None:
    return torch.from_numpy(array.reshape(of.shape)) if of.requires_grad else None
