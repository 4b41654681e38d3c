"""Adds the nodes' vectors with Flower's SecAgg+, so that the server sees only their sum."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from flwr.app import Context, Message
from flwr.common import FitIns, FitRes, Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext
from flwr.server.workflow import SecAggPlusWorkflow

from fedbloom import flower_private, jobs
from fedbloom.core.quorum import Quorum
from fedbloom.core.replies import Reply
from fedbloom.core.wire import Config, Model, Vector
from fedbloom.jobs import Job
from fedbloom.privacy.masks import LIMIT
from fedbloom.privacy.quiet import quiet
from fedbloom.server.nodes import Nodes, Work
from fedbloom.settings import Settings

_MASKING_STAGE = 2  # after two stages that exchange keys


def threshold(nodes: int, settings: Settings) -> int:
    """How many nodes must stay. With less than a majority, the server could unmask one."""
    return max(2, nodes // 2 + 1, Quorum(float(settings.quorum)).needed(nodes))


def add(nodes: Nodes, work: Work, model: Model, config: Config, seconds: float) -> Reply:
    """One reply for all the nodes. Its part "sum" is absent if too few of them stayed."""
    needed, total = threshold(len(work), nodes.settings), Reply(summed=True)
    attempt = _Attempt(nodes, dict(work), jobs.pack(model), config, seconds, total)
    while len(attempt.present) >= needed:
        try:
            attempt.run(needed)
            break
        except _EarlyDropoutError:
            continue
    if not total.parts:
        cause = f"secure aggregation needs {needed} of the {len(work)} nodes, and had fewer"
        total.failures = {c: cause for _, job in work for c in job.clients} | total.failures
    return total


class _EarlyDropoutError(Exception):
    """Flower cannot recover from a node that leaves before it has shared its keys."""


@dataclass
class _Attempt:
    """Runs Flower's workflow, to which this is the grid, the strategy and the manager."""

    nodes: Nodes
    present: dict[int, Job]
    packed: Vector
    config: Config
    seconds: float
    total: Reply
    stage: int = 0

    def run(self, needed: int) -> None:
        self.stage, state = 0, flower_private.workflow_state()
        this = cast(Any, self)
        # Every node has weight 1, and one unit is one step: integers are added exactly.
        workflow = SecAggPlusWorkflow(
            num_shares=1.0,
            reconstruction_threshold=needed,
            max_weight=1.0,
            clipping_range=float(LIMIT),
            quantization_range=2 * LIMIT,
            modulus_range=2 * LIMIT << len(self.present).bit_length(),
        )
        with quiet("flwr"):
            workflow(this, LegacyContext(Context(0, 0, {}, state, {}), None, this, this))

    def num_available(self) -> int:
        return len(self.present)

    def configure_fit(self, *_: object) -> list[tuple[Any, FitIns]]:
        model = ndarrays_to_parameters([self.packed])
        told = {n: self.config | {jobs.KEY: jobs.encode(job)} for n, job in self.present.items()}
        return [(SimpleNamespace(node_id=n), FitIns(model, config)) for n, config in told.items()]

    def send_and_receive(self, messages: list[Message], timeout: object) -> list[Message]:
        stage, self.stage = self.stage, self.stage + 1
        replies = []
        answered = self.nodes.exchange(messages, self.seconds)
        for message, reply in zip(messages, answered, strict=True):
            node = message.metadata.dst_node_id
            if reply is not None and reply.has_content() and jobs.KEY not in reply.content:
                replies.append(reply)
            elif stage <= _MASKING_STAGE:  # later, its vector is in the sum all the same
                job = self.present.pop(node)
                self.total.failures |= dict.fromkeys(job.clients, "it left secure aggregation")
                self.total.failures |= self.nodes.read(job, reply).failures
        if len(replies) < len(messages) and stage < _MASKING_STAGE:
            raise _EarlyDropoutError
        return replies

    def aggregate_fit(
        self, _: int, results: list[tuple[Any, FitRes]], __: object
    ) -> tuple[Parameters | None, Config]:
        told = {proxy.node_id: fit.metrics for proxy, fit in results}
        for node in self.present:
            self.total.include(jobs.reply_in(told[node]))
        (mean,) = parameters_to_ndarrays(results[0][1].parameters)
        self.total.parts = {"sum": np.rint(mean * len(results))}
        return None, {}
