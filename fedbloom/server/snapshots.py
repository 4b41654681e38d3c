"""Moves a strategy's memory into a checkpoint and back."""

import numpy as np

from fedbloom.errors import ProtocolError
from fedbloom.runs.checkpoint import Checkpoint
from fedbloom.strategies import FedAvg
from fedbloom.strategies.layout import Layout


def store(strategy: FedAvg, checkpoint: Checkpoint) -> None:
    ledger = strategy.ledger
    checkpoint.state = {name: np.asarray(value) for name, value in strategy.state.items()}
    if odd := [name for name, value in checkpoint.state.items() if value.dtype.hasobject]:
        raise ProtocolError(f"The algorithm's state[{odd[0]!r}] must be an array or a number.")
    checkpoint.server = {
        "weight-clients": np.fromiter(ledger.weights, np.int64),
        "weights": np.fromiter(ledger.weights.values(), np.float64),
        "version-clients": np.fromiter(ledger.versions, np.int64),
        "versions": np.fromiter(ledger.versions.values(), np.int64),
    }
    if strategy.velocity is not None:
        checkpoint.server["velocity"] = strategy.velocity


def restore(strategy: FedAvg, checkpoint: Checkpoint, layout: Layout) -> None:
    strategy.layout = layout
    if not (server := checkpoint.server):
        return
    strategy.state, strategy.velocity = dict(checkpoint.state), server.get("velocity")
    for name, entries in (
        ("weight", strategy.ledger.weights),
        ("version", strategy.ledger.versions),
    ):
        clients, values = server[f"{name}-clients"].tolist(), server[f"{name}s"].tolist()
        entries.update(zip(clients, values, strict=True))
