"""Carries a round over Flower's Message API."""

import random
import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from logging import INFO
from typing import Any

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

from fedbloom.core import wire
from fedbloom.core.wire import Config, Vector
from fedbloom.errors import ProtocolError, QuorumError
from fedbloom.strategies.quorum import Quorum
from fedbloom.strategies.replies import Reply


class MessageStrategy(FlowerFedAvg):
    """Samples nodes, and turns messages into what `instruct` and `settle` work on."""

    quorum: Quorum
    restart: Callable[[], None]

    def __init__(self, node_timeout: float, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.node_timeout = node_timeout
        self._timeout = float("inf")
        self._sent: list[Message] | None = None
        self._overdue: dict[str, int] = {}  # message id -> the node that is still working on it

    @abstractmethod
    def instruct(
        self, model: Mapping[str, Vector], cohort: Sequence[int], population: int
    ) -> list[Config]:
        """Begin a round: the config for each client of the cohort."""

    @abstractmethod
    def settle(
        self, replies: Sequence[Reply], failures: Mapping[int, str]
    ) -> tuple[dict[str, Vector] | None, Collection[int]]:
        """End a round: the next model, if the round counts, and the accepted clients."""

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
        self.restart()
        self.quorum = Quorum(self.quorum.share)
        self._timeout = timeout or float("inf")
        result = super().start(
            grid, initial_arrays, num_rounds, timeout, train_config, evaluate_config, evaluate_fn
        )
        if self.quorum.failure and not result.arrays:
            raise self.quorum.failure
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._sent = []
        if self.fraction_train == 0.0:
            return []
        cohort, population = self._sample(grid, self.fraction_train, self.min_train_nodes)
        model = {name: array.numpy() for name, array in arrays.items()}
        for node, told in zip(cohort, self.instruct(model, cohort, population), strict=True):
            message = self._message(
                MessageType.TRAIN, node, server_round, arrays, {**config, **told}
            )
            self._sent.append(message)
        return self._sent

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self._sent is None:
            raise ProtocolError(
                "Call configure_train first: replies are checked against its model."
            )
        if self.fraction_train == 0.0:
            return None, None
        current = self._answers(server_round, replies)
        failures = {m.metadata.src_node_id: m.error.reason or "" for m in current if m.has_error()}
        answers = [message for message in current if message.has_content()]
        model, accepted = self.settle([self._read(message) for message in answers], failures)
        if model is None:
            return None, None
        contents = {m.metadata.src_node_id: _for_user(m.content) for m in answers}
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
        return super().aggregate_evaluate(server_round, self._answers(server_round, replies))

    def _sample(self, grid: Grid, fraction: float, minimum: int) -> tuple[list[int], int]:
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
        busy = set(self._overdue.values())
        free = [node for node in nodes if node not in busy]
        size = max(int(len(nodes) * fraction), minimum)
        return random.sample(free, min(size, len(free))), len(nodes)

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

    def _answers(self, server_round: int, replies: Iterable[Message]) -> list[Message]:
        """This round's replies. Notes the nodes that outlasted the timeout."""
        current = [m for m in replies if m.metadata.group_id in ("", str(server_round))]
        replied = {message.metadata.src_node_id for message in current}
        for sent in (message.metadata for message in self._sent or ()):
            if sent.dst_node_id not in replied and time.time() - sent.created_at >= self._timeout:
                self._overdue[sent.message_id] = sent.dst_node_id
        return current

    def _read(self, message: Message) -> Reply:
        content = message.content
        counts = (r.get(self.weighted_by_key) for r in content.metric_records.values())
        return Reply(
            client=message.metadata.src_node_id,
            count=next((count for count in counts if count is not None), None),
            arrays={k: a.data for r in content.array_records.values() for k, a in r.items()},
            notes=content.config_records.get(wire.RECORD, {}),
        )


def _for_user(content: RecordDict) -> RecordDict:
    """A reply without the algorithm's own vectors and notes."""
    if wire.RECORD not in content:
        return content
    records: dict[str, Any] = {**content.metric_records, **content.config_records}
    return RecordDict({name: r for name, r in records.items() if name != wire.RECORD})
