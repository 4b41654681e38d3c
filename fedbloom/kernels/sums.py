"""The running sum in one pass. With short clients, NumPy's two take a seventh of a round."""

from typing import Annotated

import numpy as np
from numba import float64

from fedbloom.core.reducers import Sum
from fedbloom.core.wire import Vector
from fedbloom.kernels.compiler import Floats, compiled


class CompiledSum(Sum):
    def add_scaled(self, total: Vector, part: Vector, scale: float) -> None:
        if part.dtype == np.float32 and part.flags.carray and part.shape == total.shape:
            _add_scaled(total, part, scale)
        else:
            super().add_scaled(total, part, scale)


@compiled
def _add_scaled(
    total: Annotated[Vector, float64[::1]], part: Floats, scale: Annotated[float, float64]
) -> None:
    for i in range(len(part)):
        total[i] += scale * part[i]
