"""Talks to the nodes: waits for them, never sends to a busy one, and reads replies in order."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from flwr.app import Message
from flwr.serverapp import Grid

from fedbloom import jobs
from fedbloom.core import cohorts
from fedbloom.core.replies import Reply
from fedbloom.core.wire import Config, Model
from fedbloom.errors import (
    DivergedError,
    EngineError,
    FedbloomError,
    QuorumError,
    SettingsError,
    one_line,
)
from fedbloom.jobs import Job
from fedbloom.server.past_sums import PastSums
from fedbloom.settings import Settings
from fedbloom.tasks.workload import Workload

_YEAR = 365 * 24 * 3600.0
_NOTED_CLIENTS = 20  # a line each; beyond that, a line for the rest
Work: TypeAlias = list[tuple[int, Job]]  # each with the node that it is for


class Nodes:
    """Simulated nodes, any of which can host any client."""

    signed = False  # whether they sign what they send in secure aggregation
    past_sums: PastSums | None = None
    poll_interval = 0.002
    grace = 30.0  # seconds that a node may need besides its clients' time
    expiry = _YEAR  # how long after its deadline a node can still be working

    def __init__(self, grid: Grid, settings: Settings, folder: str) -> None:
        self.grid, self.settings, self.folder = grid, settings, folder
        self.owns: Mapping[int, int] = {}  # as in the ledger
        self._working: dict[str, int] = {}  # an unanswered message's id -> its node

    def job(self, **fields: object) -> Job:
        known = {"settings": self.settings.values(), "folder": self.folder}
        job = Job.model_validate(known | {"import_path": [*map(str, sys.path)]} | fields)
        job.owns = {client: self.owns[client] for client in job.clients if client in self.owns}
        return job

    def greet(self, model_checksum: int) -> None:
        """Have the nodes load the task, so that what they lack is known before round 1."""
        nodes = self.idle()
        if self.settings.secure_aggregation and len(nodes) < 2:
            raise SettingsError("secure-aggregation needs two or more nodes: set num-supernodes.")
        job = self.job(kind="query", clients=[0])
        work = [(node, job) for node in nodes[: self.settings.num_clients]]
        for reply in self.ask(work, {}, {}, self.settings.node_timeout):
            if reply.failures:
                raise QuorumError(f"A node did not start within node-timeout: {reply.failures[0]}.")
            if reply.notes["model"] != model_checksum:
                raise SettingsError("A node builds another model: other layers or frozen values.")

    def assign(
        self, kind: str, round_: int, costs: Mapping[int, float], apart: bool = False
    ) -> Work:
        """A job for each node or, `apart`, for each client. One without a node now is in none."""
        groups = list(self.hosts(costs).items())
        if apart:
            groups = sorted(((n, [c]) for n, group in groups for c in group), key=lambda x: x[1])
        return [(node, self.job(kind=kind, round=round_, clients=group)) for node, group in groups]

    def hosts(self, costs: Mapping[int, float]) -> dict[int, list[int]]:
        nodes = self.idle()
        return dict(zip(nodes, cohorts.balance(costs, len(nodes)), strict=False))

    def time_for(self, work: Work) -> float:
        """A node runs its clients in turn, and each has the whole round-timeout."""
        # Ray may have fewer workers than nodes, so all clients may come one after the other.
        clients, each = sum(len(job.clients) for _, job in work), self.settings.round_timeout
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

    def ask(self, work: Work, model: Model, config: Config, seconds: float) -> Iterator[Reply]:
        """A reply for each job, one at a time and in their order."""
        messages = []
        contents = jobs.contents((job for _, job in work), model, config)
        for (node, job), content in zip(work, contents, strict=True):
            kind = job.kind if job.kind in ("train", "evaluate") else "query"
            messages.append(Message(content, node, kind))
        return map(self.read, (job for _, job in work), self.exchange(messages, seconds))

    def party(self, node: int, position: int) -> int:
        """A node's number in secure aggregation."""
        return position

    def finish(self, model: Model, note: Callable[[str], None]) -> None:
        """The run has ended with this model."""

    def waiting(self) -> None:
        """Called again and again while a reply is due."""

    def share(
        self, function: Callable[..., Any], workload: Workload, common: Any, items: Sequence[Any]
    ) -> Iterator[Any]:
        """function(workload, common, item) for each item: the server's own work."""
        return (function(workload, common, item) for item in items)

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
                self.waiting()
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

    def on_fatal(self, cause: str) -> str:
        raise FedbloomError(f"A node cannot go on: {cause}")

    def name(self, client: int) -> str:
        return str(client)

    def read(self, job: Job, message: Message | None) -> Reply:
        """Where there is no reply, one that says why for each of the job's clients."""
        if message is None:
            cause = "its node did not reply in time"
        elif message.has_error():
            cause = self.on_error(message.error.reason or "")
        else:
            try:
                reply = jobs.reply_in(message.content.config_records[jobs.KEY])
                record = message.content.array_records["arrays"]
                reply.parts = {name: record.pop(name).numpy() for name in list(record)}
            except Exception as error:  # noqa: BLE001
                cause = f"its reply cannot be read ({one_line(error)[:100]})"
            else:
                return self.accept(job, reply)
        return Reply(failures=dict.fromkeys(job.clients, cause))

    def accept(self, job: Job, reply: Reply) -> Reply:
        if "out-of-range" in reply.notes:
            raise DivergedError(reply.notes["out-of-range"])
        if "fatal" in reply.notes:
            cause = self.on_fatal(str(reply.notes["fatal"]))
            return Reply(failures=dict.fromkeys(job.clients, cause), notes=reply.notes)
        reply.summed = len(job.clients) > 1
        return reply

    def report(self, round_: int, failures: Mapping[int, str], note: Callable[[str], None]) -> None:
        lines = [
            f"round {round_}: client {self.name(c)} is left out: {why}"
            for c, why in failures.items()
        ]
        if self.settings.debug and lines:
            raise FedbloomError(lines[0])
        for line in lines[:_NOTED_CLIENTS]:
            note(line)
        if rest := list(failures)[_NOTED_CLIENTS:]:
            kinds = "; ".join(list(dict.fromkeys(failures[client] for client in rest))[:3])
            note(f"round {round_}: so are the clients {rest}: {kinds}")
