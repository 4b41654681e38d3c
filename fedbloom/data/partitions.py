"""Deals examples to clients. Each example goes to exactly one, and no client is left empty."""

import heapq

import numpy as np

from fedbloom import seeds
from fedbloom.core.wire import Vector
from fedbloom.data import hub, splits
from fedbloom.data.groups import Groups
from fedbloom.errors import SettingsError
from fedbloom.settings import Settings


def deal(labels: Vector, groups: Groups, owners: Vector | None, settings: Settings) -> list[Vector]:
    """Each client's examples. Those of one group go to one client."""
    classes = splits.of_groups(splits.strata(labels), groups.numbers)
    if ":" in settings.partition:
        owners = None if owners is None else splits.of_groups(owners, groups.numbers)
        dealt = hub.partition(classes, owners, settings)
        if len(classes) == len(labels):
            return dealt
        rows = members(groups.numbers, len(classes))
        return [np.concatenate([np.arange(0), *(rows[i] for i in part)]) for part in dealt]
    if len(classes) < settings.num_clients <= len(labels):
        raise SettingsError(
            f"num-clients is {settings.num_clients}, but the training rows make only "
            f"{len(classes)} groups: those that share {' or '.join(groups.by) or 'all values'} "
            "stay together. Set fewer, or if they are unrelated set group-column to none."
        )
    return members(partition(classes, settings)[groups.numbers], settings.num_clients)


def partition(labels: Vector, settings: Settings) -> Vector:
    """The client of each example."""
    clients, rng = settings.num_clients, seeds.generator(settings.seed, "partition")
    if clients > len(labels):
        raise SettingsError(
            f"num-clients is {clients}, but there are only {len(labels)} training examples."
        )
    match settings.partition:
        case "natural":
            raise SettingsError(
                "The natural partition needs a client-column, or a folder of tables."
            )
        case "iid":
            return rng.permutation(len(labels)) % clients
        case "dirichlet" | "auto":
            return _fill_empty(_dirichlet(labels, clients, settings.alpha, rng), clients, rng)
        case "quantity":
            shares = rng.dirichlet(np.full(clients, settings.alpha))
            return _fill_empty(_deal(len(labels), shares, rng), clients, rng)
        case _:
            return _few_labels(labels, clients, settings.labels_per_client, rng)


def members(owners: Vector, clients: int) -> list[Vector]:
    """The indices of each client's examples."""
    ends = np.cumsum(np.bincount(owners, minlength=clients))
    return np.split(np.argsort(owners, kind="stable"), ends[:-1])


def _deal(count: int, shares: Vector, rng: np.random.Generator) -> Vector:
    """Give `count` examples, in random order, to the positions of `shares`."""
    ends = np.cumsum(shares) / shares.sum()
    points = (rng.permutation(count) + 0.5) / count
    return np.searchsorted(ends[:-1], points)


def _dirichlet(labels: Vector, clients: int, alpha: float, rng: np.random.Generator) -> Vector:
    """As in NIID-Bench: each label is shared out among the clients still below average size."""
    owners, sizes = np.empty(len(labels), np.int64), np.zeros(clients, np.int64)
    for label in np.unique(labels):
        examples = np.flatnonzero(labels == label)
        below = np.flatnonzero(sizes < len(labels) / clients)
        shares = rng.dirichlet(np.full(len(below), alpha))
        owners[examples] = below[_deal(len(examples), shares, rng)]
        sizes += np.bincount(owners[examples], minlength=clients)
    return owners


def _few_labels(labels: Vector, clients: int, each: int, rng: np.random.Generator) -> Vector:
    present, counts = np.unique(labels, return_counts=True)
    if each > len(present) or clients * each < len(present):
        raise SettingsError(
            f"labels-per-client is {each}; for {clients} clients and {len(present)} labels it "
            f"must be from {-(-len(present) // clients)} to {len(present)}."
        )
    holders: list[list[int]] = [[] for _ in present]
    used = np.zeros(len(present))
    for client in range(clients):
        chosen = np.argsort(used + rng.random(len(present)))[:each]  # the least used, ties by lot
        used[chosen] += 1
        used[used >= counts] = np.inf  # each holder needs an example
        for label in chosen:
            holders[label].append(client)
    owners = np.empty(len(labels), np.int64)
    for label, count, among in zip(present, counts, holders, strict=True):
        if len(among) > count:
            raise SettingsError(
                f"There are too few examples to give {each} labels to each of {clients} clients."
            )
        owners[labels == label] = np.array(among)[rng.permutation(count) % len(among)]
    return owners


def _fill_empty(owners: Vector, clients: int, rng: np.random.Generator) -> Vector:
    """Move an example from the largest client to each empty one. Redrawing might never end."""
    held = [rng.permutation(examples) for examples in members(owners, clients)]
    largest = [(-len(examples), client) for client, examples in enumerate(held)]
    heapq.heapify(largest)
    for empty in (client for client, examples in enumerate(held) if not len(examples)):
        minus_size, donor = largest[0]
        owners[held[donor][-minus_size - 1]] = empty
        heapq.heapreplace(largest, (minus_size + 1, donor))
    return owners
