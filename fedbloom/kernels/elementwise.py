"""Layers that treat each value alone, and keep 0 at 0. PyTorch computes them, in any layout."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedbloom.core.wire import Vector
from fedbloom.kernels.chain import Call
from fedbloom.kernels.layer import flat


@dataclass
class Dropout:
    """The mask comes from the random numbers that PyTorch would have used anyway."""

    draw: Callable[[], Tensor]
    arrange: Callable[[Vector], Vector] = lambda rows: rows  # as the layer before has its output
    parameters: list[Tensor] = field(default_factory=list)

    def forward(self, x: Vector) -> tuple[Vector, Tensor]:
        mask = torch.from_numpy(self.arrange(flat(self.draw())))
        return (torch.from_numpy(x) * mask).numpy(), mask

    def backward(self, kept: Tensor, dy: Vector, onward: bool) -> tuple[Vector, list[Any]]:
        return torch.from_numpy(dy).mul_(kept).numpy(), []


@dataclass
class Activation:
    call: Call
    inplace: bool
    parameters: list[Tensor] = field(default_factory=list)

    def forward(self, x: Vector) -> tuple[Vector, Any]:
        with torch.enable_grad():
            leaf = torch.from_numpy(x).requires_grad_()
            y = self.call(leaf.clone() if self.inplace else leaf)
        return y.detach().numpy(), (y, leaf)

    def backward(self, kept: Any, dy: Vector, onward: bool) -> tuple[Vector, list[Any]]:
        (dx,) = torch.autograd.grad(kept[0], kept[1], torch.from_numpy(dy), retain_graph=True)
        return dx.numpy(), []
