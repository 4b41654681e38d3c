"""Talks to the nodes: waits for them, never sends to a busy one, and reads replies in order."""

import math
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedbloom import jobs
from fedbloom.core.wire import Vector
from fedbloom.errors import DivergedError, EngineError, FedbloomError, QuorumError, one_line
from fedbloom.jobs import Job, Report
from fedbloom.server import cohorts
from fedbloom.settings import Settings

_YEAR = 365 * 24 * 3600.0


@dataclass
class Answer:
    """A node's reply; or, in `failure`, why there is none."""

    node: int
    report: Report = field(default_factory=Report)
    arrays: dict[str, Vector] = field(default_factory=dict)
    failure: str = ""


class Nodes:
    """Simulated nodes, any of which can host any client."""

    poll_interval = 0.002
    grace = 30.0  # seconds that a node may need besides its clients' time
    expiry = _YEAR  # how long after its deadline a node can still be working

    def __init__(self, grid: Grid, settings: Settings, folder: str) -> None:
        self.grid, self.settings, self.folder = grid, settings, folder
        self._working: dict[str, int] = {}  # an unanswered message's id -> its node

    def job(self, **fields: object) -> Job:
        known = {
            "settings": self.settings.values(),
            "folder": self.folder,
            "import_path": [*map(str, sys.path)],
        }
        return Job.model_validate(known | fields)

    def greet(self) -> list[Report]:
        """Have the nodes load the task, so that what they lack is known before round 1."""
        content = jobs.content(self.job(kind="query"), {})
        nodes = self.idle()[: self.settings.num_clients]
        answers = list(self.ask("query", dict.fromkeys(nodes, content), self.settings.node_timeout))
        if silent := [f"node {a.node}: {a.failure}" for a in answers if a.failure]:
            raise QuorumError(f"Not all nodes could start within node-timeout; {silent[0]}.")
        return [answer.report for answer in answers]

    def assign(self, costs: Mapping[int, float]) -> dict[int, list[int]]:
        """The clients of each node. A client that is not among them has no node now."""
        nodes = self.idle()
        return dict(zip(nodes, cohorts.balance(costs, len(nodes)), strict=False))

    def time_for(self, assigned: Mapping[int, list[int]]) -> float:
        """A node runs its clients in turn, and each has the whole round-timeout."""
        # Ray may have fewer workers than nodes, so all clients may come one after the other.
        clients, each = sum(map(len, assigned.values())), self.settings.round_timeout
        return (each + 1) * clients + self.grace if each else math.inf

    def idle(self) -> list[int]:
        """The connected nodes that are not working. Waits until there is one."""
        deadline = time.monotonic() + self.settings.node_timeout
        while not (nodes := self.idle_now()):
            if time.monotonic() > deadline:
                busy = sorted(set(self._working.values()))
                state = f"the nodes {busy} are still working" if busy else "no node is connected"
                raise QuorumError(f"After {self.settings.node_timeout:g} s, {state}.")
            time.sleep(0.05)
        return nodes

    def idle_now(self) -> list[int]:
        if self._working:
            for late in self.grid.pull_messages(list(self._working)):
                self._working.pop(late.metadata.reply_to_message_id, None)
        return sorted(set(self.grid.get_node_ids()) - set(self._working.values()))

    def ask(
        self, kind: str, contents: Mapping[int, RecordDict], seconds: float
    ) -> Iterator[Answer]:
        """An answer for each node, one at a time and in the order of `contents`."""
        messages = [Message(content, node, kind) for node, content in contents.items()]
        for node, reply in zip(contents, self.exchange(messages, seconds), strict=True):
            yield self.read(node, reply)

    def exchange(self, messages: list[Message], seconds: float) -> Iterator[Message | None]:
        if not messages:
            return
        started = time.monotonic()
        for message in messages:  # once it has expired, Flower answers for a node that forgot it
            message.metadata.ttl = min(seconds, _YEAR) + self.expiry
        sent = list(self.grid.push_messages(messages))
        if len(sent) != len(messages) or not all(sent):
            raise EngineError("Flower did not take a message. The model may be too large for it.")
        self._working |= {i: m.metadata.dst_node_id for i, m in zip(sent, messages, strict=True)}
        for message_id in sent:
            while True:
                pulled = self.grid.pull_messages([message_id])
                replies = [m for m in pulled if m.metadata.reply_to_message_id == message_id]
                if replies or (waited := time.monotonic() - started) > seconds:
                    break
                # Less often in a long round, since polls take CPU from the workers.
                time.sleep(max(self.poll_interval, min(waited / 100, 0.5)))
            if replies:
                del self._working[message_id]
            yield replies.pop() if replies else None

    def on_error(self, reason: str) -> str:
        """Hosts catch their clients' errors, so this one is the worker's own."""
        if self.settings.debug and "ClientAppException" in reason:
            raise FedbloomError(f"A client failed: {reason}")
        # Flower keeps a dead worker in its pool, where it would fail most later messages.
        raise EngineError(f"One of the engine's workers died: {' '.join(reason.split())[:300]}")

    def on_fatal(self, report: Report) -> str:
        raise FedbloomError(f"A node cannot go on: {report.fatal}")

    def name(self, client: int) -> str:
        return str(client)

    def read(self, node: int, reply: Message | None) -> Answer:
        if reply is None:
            return Answer(node, failure="its node did not reply in time")
        if reply.has_error():
            return Answer(node, failure=self.on_error(reply.error.reason or ""))
        content = reply.content
        try:
            report = Report.model_validate_json(str(content.config_records[jobs.KEY][jobs.KEY]))
            record = content.array_records["arrays"]
            arrays = {name: record.pop(name).numpy() for name in list(record)}
        except Exception as error:  # noqa: BLE001
            return Answer(node, failure=f"its reply cannot be read ({one_line(error)[:100]})")
        if report.out_of_range:
            raise DivergedError(report.fatal)
        if report.fatal:
            return Answer(node, failure=self.on_fatal(report))
        return Answer(node, report, arrays)
