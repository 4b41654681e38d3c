"""Carries the round over Flower's Message API."""

import copy
import inspect
import random
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from logging import INFO
from typing import Any

import numpy as np
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg as FlowerFedAvg
from flwr.serverapp.strategy import Result

from fedbloom.algorithms import fedavg, fednova, fedprox, scaffold
from fedbloom.core import cohorts, wire
from fedbloom.core.algorithm import Algorithm, overrides
from fedbloom.core.replies import Reply
from fedbloom.errors import QuorumError, SettingsError
from fedbloom.strategies.contract import Contract, sound_evaluations

FLOWERS = inspect.signature(FlowerFedAvg).parameters
_INSTEAD = {  # of Flower's methods, which only the matching API of Flower's calls
    ("aggregate_train", "aggregate_fit"): "Override combine_updates(updates, weights), as for a "
    "median, or server_step(mean)",
    ("configure_train", "configure_fit"): "Override instructions(), or set fraction-train",
    ("aggregate_evaluate", "configure_evaluate"): "Use Task.metrics and fraction-evaluate",
    ("start", "initialize_parameters"): "Use Task.model and the settings",
}


class FedAvg(fedavg.FedAvg, FlowerFedAvg):
    """Federated averaging, and the base of your own algorithm.

    Takes the arguments of Flower's `FedAvg`, and these keywords:

    server_learning_rate, server_momentum
        Applied to the step of the trainable parameters. Buffers get the plain mean.
    weighting
        "examples" or "uniform".
    buffers
        Names or positions of the arrays that are not trainable. Needed only when plain clients
        meet a server step other than the mean: fedbloom's clients say it themselves.
    quorum
        The share of a cohort that must give usable replies for the round to count.
    node_timeout
        Seconds to wait for the minimum number of nodes.
    """

    buffers: Collection[str | int] | None = None
    node_timeout: float = 3600.0

    def __init__(self, *args: Any, **options: Any) -> None:
        FlowerFedAvg.__init__(self, *args, **{k: options.pop(k) for k in FLOWERS if k in options})
        Algorithm.__init__(self, **options)
        self._timeout = float("inf")
        self._sent: list[Message] = []
        self._overdue: dict[str, int] = {}  # message id -> the node that is still working on it
        self._run: tuple[Contract, dict[str, Any]] | None = None  # with the state that it began on

    def contract(self, anew: bool = False) -> Contract:
        """The run in progress, which either API feeds."""
        if self._run is None or anew:
            first = self._run[1] if self._run else self.state
            self.state = copy.deepcopy(first)
            self._run = (
                Contract(self, self.buffers, getattr(self, "clients_apply_mu", False)),
                first,
            )
        return self._run[0]

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Flower's `start`, from a clean state. Raises if no round at all could be used."""
        quorum = self.contract(anew=True).federation.quorum
        self._timeout = timeout or float("inf")
        result = super().start(
            grid, initial_arrays, num_rounds, timeout, train_config, evaluate_config, evaluate_fn
        )
        if quorum.failure and not result.arrays:
            raise quorum.failure
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._sent = []
        if self.fraction_train == 0.0:
            return []
        cohort, nodes = self._sample(grid, self.fraction_train, self.min_train_nodes)
        model = {name: array.numpy() for name, array in arrays.items()}
        configs = self.contract().instruct(server_round, model, cohort, nodes)
        self._sent = [
            self._message(MessageType.TRAIN, node, server_round, arrays, {**config, **told})
            for node, told in zip(cohort, configs, strict=True)
        ]
        return self._sent

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self.fraction_train == 0.0:
            return None, None
        current = self._current(server_round, replies)
        failures = {m.metadata.src_node_id: m.error.reason or "" for m in current if m.has_error()}
        current = [message for message in current if message.has_content()]
        model, accepted = self.contract().settle([*map(self._read, current)], failures)
        if model is None:
            return None, None
        contents = {m.metadata.src_node_id: _for_user(m.content) for m in current}
        return (
            ArrayRecord({name: Array(array) for name, array in model.items()}),
            self.train_metrics_aggr_fn([contents[c] for c in accepted], self.weighted_by_key),
        )

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._sent = []
        if self.fraction_evaluate != 0.0:
            cohort, _ = self._sample(grid, self.fraction_evaluate, self.min_evaluate_nodes)
            self._sent = [
                self._message(MessageType.EVALUATE, node, server_round, arrays, config)
                for node in cohort
            ]
        return self._sent

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        current = self._current(server_round, replies)
        failed, full = ([m for m in current if m.has_error() == bad] for bad in (True, False))
        read = [Reply(self._read(message).counts, _metrics(message)) for message in full]
        sound = [full[position] for position in sound_evaluations(read)]
        return super().aggregate_evaluate(server_round, sound + failed)

    def _sample(self, grid: Grid, fraction: float, minimum: int) -> tuple[list[int], list[int]]:
        needed = max(minimum, self.min_available_nodes)
        deadline = time.monotonic() + self.node_timeout
        while len(nodes := list(grid.get_node_ids())) < needed:
            status = f"{len(nodes)} of the {needed} nodes needed are connected: {sorted(nodes)}."
            if time.monotonic() >= deadline:
                raise QuorumError(f"After {self.node_timeout:g} s only {status}")
            log(INFO, "Waiting: %s", status)
            time.sleep(1)
        if self._overdue:
            for late in grid.pull_messages(list(self._overdue)):
                self._overdue.pop(late.metadata.reply_to_message_id, None)
        free = np.array(sorted(set(nodes) - set(self._overdue.values())), np.uint64)
        rng = np.random.default_rng(random.getrandbits(64))  # as in Flower, `random.seed` fixes it
        return cohorts.sample(free, max(int(len(nodes) * fraction), minimum), rng), nodes

    def _message(
        self,
        kind: str,
        node: int,
        server_round: int,
        arrays: ArrayRecord,
        config: Mapping[str, Any],
    ) -> Message:
        told = {**config, "server-round": server_round}
        if self.weighted_by_key != "num-examples":
            told[wire.COUNT_KEY] = self.weighted_by_key
        content = RecordDict(
            {self.arrayrecord_key: arrays, self.configrecord_key: ConfigRecord(told)}
        )
        return Message(content, node, kind, group_id=str(server_round))

    def _current(self, server_round: int, replies: Iterable[Message]) -> list[Message]:
        """This round's replies. Notes the nodes that outlasted the timeout."""
        current = [m for m in replies if m.metadata.group_id in ("", str(server_round))]
        replied = {message.metadata.src_node_id for message in current}
        for sent in (message.metadata for message in self._sent):
            if sent.dst_node_id not in replied and time.time() - sent.created_at >= self._timeout:
                self._overdue[sent.message_id] = sent.dst_node_id
        return current

    def _read(self, message: Message) -> Reply:
        content = message.content
        return Reply(
            {message.metadata.src_node_id: _metrics(message).get(self.weighted_by_key)},
            {k: a.data for r in content.array_records.values() for k, a in r.items()},
            notes=dict(content.config_records.get(wire.RECORD, {})),
        )


class FedProx(fedprox.FedProx, FedAvg):
    """FedProx. Set `clients_apply_mu` if your clients read Flower's mu key and apply it."""

    clients_apply_mu = False


class Scaffold(scaffold.Scaffold, FedAvg):
    """SCAFFOLD."""


class FedNova(fednova.FedNova, FedAvg):
    """FedNova."""


def refuse_flowers_methods(algorithm: Algorithm, where: str) -> None:
    """For a place that calls an algorithm's hooks alone, where these would pass unnoticed."""
    for names, instead in _INSTEAD.items():
        if own := [name for name in names if overrides(algorithm, name, FedAvg)]:
            raise SettingsError(
                f"{type(algorithm).__name__} defines Flower's {own[0]}, which {where} would never "
                f"call. {instead}."
            )


def _metrics(message: Message) -> dict[str, Any]:
    return {k: v for record in message.content.metric_records.values() for k, v in record.items()}


def _for_user(content: RecordDict) -> RecordDict:
    """A reply without the algorithm's own vectors and notes."""
    if wire.RECORD not in content:
        return content
    records: dict[str, Any] = {**content.metric_records, **content.config_records}
    return RecordDict({name: r for name, r in records.items() if name != wire.RECORD})
