"""Noise, and client-level privacy (McMahan et al., ICLR 2018). docs/privacy.md has the claim."""

import math
import os
from dataclasses import replace

import numpy as np

from fedbloom.core.layout import Layout, Role
from fedbloom.core.reducers import Sum
from fedbloom.core.replies import Reply
from fedbloom.core.wire import Vector
from fedbloom.errors import SettingsError


def uniform(count: int) -> Vector:
    """In (0, 1], from the operating system: whoever knew a seed could take the noise away."""
    return ((np.frombuffer(os.urandom(8 * count), np.uint64) >> 11) + 1) / 2**53


def gaussian(count: int) -> Vector:
    """By Box and Muller."""
    radius, angle = (
        np.sqrt(-2 * np.log(uniform(half := -(-count // 2)))),
        2 * math.pi * uniform(half),
    )
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:count]


def poisson_sample(rate: float, eligible: Vector) -> list[int]:
    return [*map(int, eligible[uniform(len(eligible)) <= rate])]


def clip(norm: float, reply: Reply) -> Reply:
    """A stage: bounds a client's update, and keeps its loss back."""
    update = reply.parts["update"].astype(np.float64)
    bound = norm * (1 - 1e-12)  # so that rounding cannot pass it
    update *= bound / max(bound, math.sqrt(np.square(update).sum()))
    return replace(reply, parts=reply.parts | {"update": update}, loss_sum=0.0)


class NoisySum(Sum):
    """Adds Gaussian noise, and divides by the expected cohort, whoever came."""

    secret_cohort = True
    added = 0.0  # the share of the noise's variance that the nodes have added, under their masks

    def __init__(self, deviation: float, expected: float, values: int) -> None:
        super().__init__()
        self.deviation, self.expected, self.values = deviation, expected, values

    def reduce(self, weight: float) -> tuple[dict[str, Vector], float]:
        rest = self.deviation * math.sqrt(1 - self.added)
        self.add({"update": gaussian(self.values), "buffers": np.zeros(0)}, rest)
        return super().reduce(self.expected)


def check_layout(layout: Layout) -> None:
    if buffers := layout.named(Role.BUFFER):
        raise SettingsError(
            f"Differential privacy cannot cover the buffer {buffers[0]}, which would escape "
            "clipping. Use GroupNorm in place of BatchNorm, or freeze the model."
        )
