"""The server's optimizers (Reddi et al., ICLR 2021), for any algorithm's step."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedbloom.core.wire import Vector


class Optimizer(NamedTuple):
    rate: float  # the usual server-learning-rate
    beta1: float = 0.0
    variance: Callable[[Vector, Vector, float], Vector] | None = None  # from v, d^2 and beta2


ADAPTIVE_OPTIONS = ("beta1", "beta2", "tau")
OPTIMIZERS = {
    "sgd": Optimizer(1.0),
    "adam": Optimizer(0.01, 0.9, lambda v, square, b: b * v + (1 - b) * square),
    "yogi": Optimizer(0.01, 0.9, lambda v, square, b: v - (1 - b) * square * np.sign(v - square)),
    "adagrad": Optimizer(0.1, 0.0, lambda v, square, _: v + square),
}


def adapted(
    step: Vector, moments: dict[str, Vector], name: str, beta1: float, beta2: float, tau: float
) -> Vector:
    """m / (sqrt(v) + tau), without bias correction. It updates `moments`."""
    if not (variance := OPTIMIZERS[name].variance):
        return step
    moments["m"] = beta1 * moments.get("m", 0.0) + (1 - beta1) * step
    moments["v"] = variance(moments.get("v", np.array(tau**2)), step**2, beta2)
    return np.asarray(moments["m"] / (np.sqrt(moments["v"]) + tau))
