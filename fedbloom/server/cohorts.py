"""Who takes part in a round, who straggles, and which node does whose work."""

import heapq
from collections.abc import Mapping

from fedbloom import seeds
from fedbloom.core.wire import Vector
from fedbloom.settings import Settings, cohort_size


def sample(eligible: Vector, fraction: float, seed: int, purpose: str, round_: int) -> list[int]:
    size = min(len(eligible), cohort_size(fraction, len(eligible)))
    chosen = seeds.generator(seed, purpose, round_).choice(eligible, size, replace=False)
    return sorted(chosen.tolist())


def work_shares(cohort: list[int], settings: Settings, round_: int) -> dict[int, float]:
    """The share of its steps that each client takes."""
    rng = seeds.generator(settings.seed, "stragglers", round_)
    slow = rng.choice(cohort, round(settings.stragglers * len(cohort)), replace=False).tolist()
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
