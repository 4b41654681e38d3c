"""Dropout, with a ReLU that follows it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedbloom.core.wire import Vector
from fedbloom.kernels.layer import flat


@dataclass
class Dropout:
    """PyTorch draws the mask, from the random numbers that it would have used anyway."""

    draw: Callable[[], Tensor]
    arrange: Callable[[Vector], Vector] = lambda rows: rows  # as the layer before has its output
    parameters: list[Tensor] = field(default_factory=list)
    relu: bool = False

    def forward(self, x: Vector) -> tuple[Vector, Any]:
        mask = torch.from_numpy(self.arrange(flat(self.draw())))
        y = torch.from_numpy(x) * mask
        return (y.relu_() if self.relu else y).numpy(), (mask, y)

    def backward(self, kept: Any, dy: Vector, onward: bool) -> tuple[Vector, list[Any]]:
        (mask, y), gradient = kept, torch.from_numpy(dy)
        if self.relu:
            gradient = torch.ops.aten.threshold_backward(gradient, y, 0)
        return gradient.mul_(mask).numpy(), []
