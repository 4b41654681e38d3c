"""Who takes part in a round, who straggles, and which node does whose work."""

import heapq
from collections.abc import Mapping

import numpy as np

from fedbloom.core.wire import Vector


def sample(eligible: Vector, size: int, rng: np.random.Generator) -> list[int]:
    return sorted(rng.choice(eligible, min(size, len(eligible)), replace=False).tolist())


def work_shares(cohort: list[int], stragglers: float, rng: np.random.Generator) -> dict[int, float]:
    """The share of its steps that each client takes."""
    slow = rng.choice(cohort, round(stragglers * len(cohort)), replace=False).tolist()
    return dict.fromkeys(cohort, 1.0) | dict(zip(slow, rng.random(len(slow)).tolist(), strict=True))


def balance(costs: Mapping[int, float], nodes: int) -> list[list[int]]:
    """Share clients out so that nodes get about equal work: the largest first, to the idlest."""
    groups: list[list[int]] = [[] for _ in range(nodes)]
    loads = [(0.0, node) for node in range(nodes)]
    for client in sorted(costs, key=lambda client: -costs[client]):
        load, node = loads[0]
        groups[node].append(client)
        heapq.heapreplace(loads, (load + costs[client], node))
    return [sorted(group) for group in groups if group]
