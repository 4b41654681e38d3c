"""Cross-entropy against class numbers, with its gradient."""

import math

import numpy as np
import torch
from torch import Tensor

from fedbloom.core.wire import Vector
from fedbloom.kernels.chain import Chain
from fedbloom.kernels.compiler import Floats, Offsets, compiled


def cross_entropy(chain: Chain, output: Vector, targets: object) -> tuple[float, Vector] | None:
    """The mean loss and its gradient by the output. None unless each example has a class."""
    if not (chain.scores and len(chain.shape) == 2 and type(targets) is Tensor):
        return None
    if (targets.dtype, targets.shape, targets.is_cpu) != (torch.int64, chain.shape[:1], True):
        return None
    labels, gradient = np.ascontiguousarray(targets.numpy()), np.empty_like(output)
    loss = _cross_entropy(output, labels, gradient)
    return None if loss < 0 else (loss, gradient)


@compiled
def _cross_entropy(scores: Floats, labels: Offsets, gradient: Floats) -> float:
    """-1 if a label is no class."""
    loss, classes = 0.0, len(scores) // len(labels)
    for example, label in enumerate(labels):
        if not 0 <= label < classes:
            return -1.0
        z, d = scores[example * classes :], gradient[example * classes :]
        top, total = z[0], np.float32(0)
        for i in range(classes):
            top = max(top, z[i])
        for i in range(classes):
            d[i] = math.exp(z[i] - top)
            total += d[i]
        loss += math.log(total) - (z[label] - top)
        for i in range(classes):
            d[i] = (d[i] / total - (i == label)) / len(labels)
    return loss / len(labels)
