"""Adds the nodes' vectors with Flower's SecAgg+, so that the server sees only their sum."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.common import FitIns, FitRes, Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key

from fedbloom import jobs
from fedbloom.core.wire import Config, Vector
from fedbloom.jobs import Job
from fedbloom.privacy.fixed_point import LIMIT
from fedbloom.server.nodes import Answer, Nodes
from fedbloom.server.quiet import quiet
from fedbloom.strategies.quorum import Quorum

_MASKING_STAGE = 2  # after two stages that exchange keys


@dataclass
class SecureSum:
    answers: dict[int, Answer] = field(default_factory=dict)  # none holds arrays
    total: Vector | None = None  # over the nodes whose answer has no failure


def threshold(nodes: int, quorum: float) -> int:
    """How many nodes must stay. With less than a majority, the server could unmask one."""
    return max(2, nodes // 2 + 1, Quorum(quorum).needed(nodes))


def add(
    nodes: Nodes, work: Mapping[int, Job], packed: Vector, config: Config, seconds: float
) -> SecureSum:
    result, needed = SecureSum(), threshold(len(work), nodes.settings.quorum)
    present = list(work)
    while len(present) >= needed:
        instructions = {n: {**config, jobs.KEY: work[n].model_dump_json()} for n in present}
        attempt = _Attempt(nodes, instructions, packed, seconds, result)
        try:
            attempt.run(needed)
            break
        except _EarlyDropoutError:
            present = [node for node in present if node not in result.answers]
    if result.total is None:
        cause = f"secure aggregation needs {needed} of the {len(work)} nodes, and had fewer"
        for node in work:
            if node not in result.answers or not result.answers[node].failure:
                result.answers[node] = Answer(node, failure=cause)
    return result


class _EarlyDropoutError(Exception):
    """Flower cannot recover from a node that leaves before it has shared its keys."""


@dataclass
class _Attempt:
    """One pass of Flower's workflow, to which this is the grid, the strategy and the manager."""

    nodes: Nodes
    instructions: Mapping[int, Config]
    packed: Vector
    seconds: float
    result: SecureSum
    stage: int = 0

    def run(self, needed: int) -> None:
        state = RecordDict(
            {
                MAIN_CONFIGS_RECORD: ConfigRecord({Key.CURRENT_ROUND: 1}),
                MAIN_PARAMS_RECORD: ArrayRecord(),
            }
        )
        this = cast(Any, self)
        # Every node has weight 1, and one unit is one step: integers are added exactly.
        workflow = SecAggPlusWorkflow(
            num_shares=1.0,
            reconstruction_threshold=needed,
            max_weight=1.0,
            clipping_range=float(LIMIT),
            quantization_range=2 * LIMIT,
            modulus_range=2 * LIMIT << len(self.instructions).bit_length(),
        )
        with quiet("flwr"):
            workflow(this, LegacyContext(Context(0, 0, {}, state, {}), None, this, this))

    def num_available(self) -> int:
        return len(self.instructions)

    def configure_fit(self, *_: object) -> list[tuple[Any, FitIns]]:
        model = ndarrays_to_parameters([self.packed])
        told = self.instructions.items()
        return [(SimpleNamespace(node_id=node), FitIns(model, config)) for node, config in told]

    def send_and_receive(self, messages: list[Message], timeout: object) -> list[Message]:
        stage, self.stage = self.stage, self.stage + 1
        replies = []
        for message, reply in zip(
            messages, self.nodes.exchange(messages, self.seconds), strict=True
        ):
            node = message.metadata.dst_node_id
            if reply is not None and reply.has_content() and jobs.KEY not in reply.content:
                replies.append(reply)
            elif stage <= _MASKING_STAGE:  # later, its vector is in the sum all the same
                answer = self.result.answers[node] = self.nodes.read(node, reply)
                answer.failure = answer.failure or "its node left secure aggregation"
        if len(replies) < len(messages) and stage < _MASKING_STAGE:
            raise _EarlyDropoutError
        return replies

    def aggregate_fit(
        self, _: int, results: list[tuple[Any, FitRes]], __: object
    ) -> tuple[Parameters | None, Config]:
        for proxy, fit in results:
            report = jobs.Report.model_validate_json(str(fit.metrics[jobs.KEY]))
            self.result.answers[proxy.node_id] = Answer(proxy.node_id, report)
        (mean,) = parameters_to_ndarrays(results[0][1].parameters)
        self.result.total = np.rint(mean * len(results))
        return None, {}
