"""What a compiled layer is. Its arrays are flat, and share their memory with the parameters."""

from typing import Any, Protocol

from torch import Tensor

from fedbloom.core.wire import Vector


class Layer(Protocol):
    parameters: list[Tensor]

    def forward(self, x: Vector) -> tuple[Vector, Any]:
        """The output, and what `backward` needs."""

    def backward(self, kept: Any, dy: Vector, onward: bool) -> tuple[Vector, Any]:
        """The gradient of the input, if `onward`, and of each parameter. It may overwrite `dy`."""


def flat(tensor: Tensor) -> Vector:
    """Of a contiguous tensor, so that this is no copy."""
    return tensor.detach().numpy().reshape(-1)


def placement(parameter: Tensor) -> tuple[Any, ...]:
    """An array that was taken from it is good for as long as this stays the same."""
    return parameter.data_ptr(), parameter.shape, parameter.is_contiguous(), parameter.requires_grad
