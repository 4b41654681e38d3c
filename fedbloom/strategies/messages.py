"""Carries the round over Flower's Message API."""

import inspect
import random
import time
from collections.abc import Collection, Iterable, Mapping
from logging import INFO
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg as FlowerFedAvg
from flwr.serverapp.strategy import Result

from fedbloom.algorithms import fedavg, feddyn, fednova, fedopt, fedprox, scaffold
from fedbloom.core import cohorts, wire
from fedbloom.core.algorithm import Algorithm
from fedbloom.core.replies import Reply
from fedbloom.errors import QuorumError, SettingsError
from fedbloom.strategies.contract import Contract, sound_evaluations

Sent = list[Message]
_FLOWERS = inspect.signature(FlowerFedAvg).parameters
_INSTEAD = {  # of Flower's methods and options, which count only in an app of the Message API
    "aggregate_train aggregate_fit": "combine_updates(updates, weights) or server_step(mean)",
    "configure_train configure_fit": "instructions()",
    "fraction_train min_train_nodes": "the setting fraction-train",
    "configure_evaluate fraction_evaluate min_evaluate_nodes": "the setting fraction-evaluate",
    "aggregate_evaluate train_metrics_aggr_fn evaluate_metrics_aggr_fn": "Task.metrics",
    "start initialize_parameters weighted_by_key": "Task.model and the settings",
}


class FedAvg(fedavg.FedAvg, FlowerFedAvg):
    """Federated averaging, and the base of your own algorithm.

    Takes the arguments of Flower's `FedAvg`, and these keywords:

    server_optimizer, server_learning_rate, server_momentum, beta1, beta2, tau
        Applied to the step of the trainable parameters. Buffers get the plain mean.
    aggregation, tolerate, mixing
        A robust rule in place of the mean, and how many bad clients it allows for.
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
        FlowerFedAvg.__init__(self, *args, **{k: options.pop(k) for k in _FLOWERS if k in options})
        Algorithm.__init__(self, **options)
        self._timeout = float("inf")
        self._sent: Sent = []
        self._overdue: dict[str, int] = {}  # message id -> the node that is still working on it
        self._contract: Contract | None = None

    def contract(self, anew: bool = False) -> Contract:
        """The run in progress, which either API feeds."""
        if self._contract is None or anew:
            self.state = self._contract.first_state if self._contract else self.state
            self._contract = Contract(self, self.buffers, getattr(self, "clients_apply_mu", False))
        return self._contract

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        """Flower's `start`, from a clean state. Raises if no round at all could be used."""
        quorum, self._timeout = self.contract(anew=True).federation.quorum, timeout or float("inf")
        result = super().start(grid, initial_arrays, num_rounds, timeout, *args, **kwargs)
        if quorum.failure and not result.arrays:
            raise quorum.failure
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self.fraction_train == 0.0:
            return []
        cohort, nodes = self._sample(grid, self.fraction_train, self.min_train_nodes)
        model = {name: array.numpy() for name, array in arrays.items()}
        told = self.contract().instruct(server_round, model, cohort, nodes)
        return self._send("train", server_round, arrays, {n: {**config, **told[n]} for n in cohort})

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
        if self.fraction_evaluate == 0.0:
            return self._send("evaluate", server_round, arrays, {})
        cohort, _ = self._sample(grid, self.fraction_evaluate, self.min_evaluate_nodes)
        return self._send("evaluate", server_round, arrays, dict.fromkeys(cohort, config))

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

    def _send(self, kind: str, round_: int, arrays: ArrayRecord, configs: dict[int, Any]) -> Sent:
        key, self._sent = self.weighted_by_key, []
        more = {"server-round": round_} | ({} if key == "num-examples" else {wire.COUNT_KEY: key})
        for node, config in configs.items():
            told = ConfigRecord({**config, **more})
            content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: told})
            self._sent.append(Message(content, node, kind, group_id=str(round_)))
        return self._sent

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


class FedAdam(fedopt.FedAdam, FedAvg):
    """Adam on the server."""


class FedYogi(fedopt.FedYogi, FedAvg):
    """Yogi on the server."""


class FedAdagrad(fedopt.FedAdagrad, FedAvg):
    """Adagrad on the server."""


class FedDyn(feddyn.FedDyn, FedAvg):
    """FedDyn, with its `alpha`."""


def refuse_flowers_ways(kind: type, own: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """For a place that calls an algorithm's hooks alone. `own` are its attributes or options."""
    for name, instead in ((n, text) for names, text in _INSTEAD.items() for n in names.split()):
        # A fraction of 0, and the minimum of 0 that goes with it, say what is so anyway.
        usual = (_FLOWERS[name].default, settings.get(name, 0)) if name in _FLOWERS else ()
        added = (vars(base) for base in kind.__mro__ if base not in FedAvg.__mro__)
        for value in (attributes.get(name) for attributes in (own, *added)):
            stock = name.endswith("_fn") and getattr(value, "__module__", "").startswith("flwr.")
            if not stock and value not in (None, *usual):
                cause = f"Flower's {name} would have no effect here"
                raise SettingsError(f"{kind.__name__}: {cause}. Use {instead}.")


def _metrics(message: Message) -> dict[str, Any]:
    return {k: v for record in message.content.metric_records.values() for k, v in record.items()}


def _for_user(content: RecordDict) -> RecordDict:
    """A reply without the algorithm's own vectors and notes."""
    if wire.RECORD not in content:
        return content
    records: dict[str, Any] = {**content.metric_records, **content.config_records}
    return RecordDict({name: r for name, r in records.items() if name != wire.RECORD})
