"""One round of training: sample, send, check, sum, step."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from fedbloom import jobs, wire
from fedbloom.errors import FedbloomError
from fedbloom.runs.folder import Row
from fedbloom.server import cohorts
from fedbloom.server.nodes import Answer, Nodes
from fedbloom.strategies import FedAvg
from fedbloom.strategies.layout import Layout
from fedbloom.strategies.replies import LOST_STATE, BadReplyError, check_parts
from fedbloom.strategies.sums import Sum
from fedbloom.wire import Config, Vector

_NOTED_CLIENTS = 20  # a line each; beyond that, a line for the rest


@dataclass
class Harvest:
    """What a round's replies came to."""

    total: Sum = field(default_factory=Sum)
    causes: dict[int, str] = field(default_factory=dict)  # why clients were left out
    examples: int = 0
    loss_sum: float = 0.0


@dataclass
class Training:
    strategy: FedAvg
    nodes: Nodes
    layout: Layout
    sizes: Vector  # each client's training examples; negative where unknown
    note: Callable[[str], None]

    def __post_init__(self) -> None:
        self.settings = self.nodes.settings
        self.eligible = np.flatnonzero(self.sizes)
        for client in np.flatnonzero(self.sizes >= 0).tolist():
            weight = wire.weight(int(self.sizes[client]), self.settings.weighting)
            self.strategy.ledger.weights.setdefault(client, weight)

    def run(self, round_: int, model: list[Vector]) -> tuple[list[Vector], Row]:
        s, strategy = self.settings, self.strategy
        cohort = cohorts.sample(self.eligible, s.fraction_train, s.seed, "cohort", round_)
        config = strategy.open_round(len(self.sizes), model)
        harvest = self.collect(round_, cohort, model, config)
        accepted = len(harvest.total.weights)
        row: Row = {"clients": 0, "failed": len(harvest.causes)}
        row["bytes"] = self._traffic(model, config, len(cohort), accepted)
        if strategy.quorum.reached(accepted, len(cohort), harvest.causes):
            model = strategy.advance(model, self.layout, harvest.total)
            row |= {"clients": accepted, "train-loss": harvest.loss_sum / harvest.examples}
        else:
            self.note(
                f"round {round_}: only {accepted} of {len(cohort)} clients gave a usable reply, "
                "so the model stays as it was."
            )
        if LOST_STATE in harvest.causes.values():
            strategy.reset_clients()
            self.note(f"round {round_}: a client lost its state, so all clients' states are reset.")
        return model, row

    def collect(
        self, round_: int, cohort: list[int], model: list[Vector], config: Config
    ) -> Harvest:
        shares = cohorts.work_shares(cohort, self.settings, round_)
        batch = self.settings.batch_size  # a client's set-up costs about as much as a batch
        assigned = self.nodes.assign({c: batch + shares[c] * abs(self.sizes[c]) for c in cohort})
        work = {
            node: self.nodes.job(
                kind="train",
                round=round_,
                clients=clients,
                versions=[self.strategy.ledger.versions.get(client, 0) for client in clients],
                work_shares=[shares[client] for client in clients],
            )
            for node, clients in assigned.items()
        }
        harvest = Harvest(causes=dict.fromkeys(cohort, "its node is offline or still working"))
        packed = jobs.pack(model)
        contents = {node: jobs.content(job, packed, **config) for node, job in work.items()}
        answers = self.nodes.ask("train", contents, self.nodes.time_for(assigned))
        self._add(harvest, answers, assigned, self.strategy.part_sizes(model, self.layout))
        left_out(round_, harvest.causes, self.settings.debug, self.note)
        return harvest

    def _add(
        self,
        harvest: Harvest,
        answers: Iterable[Answer],
        assigned: Mapping[int, list[int]],
        sizes: Mapping[str, int],
    ) -> None:
        for answer in answers:
            report, clients = answer.report, assigned[answer.node]
            try:
                _check(answer, clients, sizes)
            except BadReplyError as reason:
                harvest.causes |= dict.fromkeys(clients, str(reason))
                continue
            weights = {c: wire.weight(n, self.settings.weighting) for c, n in report.counts.items()}
            if weights:
                harvest.total.add(answer.arrays, report.scale, weights)
            answer.arrays.clear()
            harvest.examples += sum(report.counts.values())
            harvest.loss_sum += report.loss_sum
            harvest.causes |= report.failures
            for client in weights:
                del harvest.causes[client]

    def _traffic(self, model: list[Vector], config: Config, sent: int, replied: int) -> int:
        """The bytes of arrays that these clients would exchange if each had its own machine."""
        down = sum(a.nbytes for a in model) + sum(
            len(v) for v in config.values() if type(v) is bytes
        )
        width = max(4, *(array.itemsize for array in self.layout.parameters(model)))
        sizes = self.strategy.part_sizes(model, self.layout)
        return sent * down + replied * (8 * sizes.pop("buffers") + width * sum(sizes.values()))


def _check(answer: Answer, clients: list[int], sizes: Mapping[str, int]) -> None:
    report = answer.report
    if answer.failure:
        raise BadReplyError(answer.failure)
    if sorted([*report.counts, *report.failures]) != clients:
        raise BadReplyError("its node answered for other clients")
    if report.counts:
        if not all(report.counts.values()) or not 0 < report.scale < math.inf:
            raise BadReplyError("its weight is not a positive number")
        check_parts({**answer.arrays, "loss": np.array([report.loss_sum])}, {**sizes, "loss": 1})


def left_out(
    round_: int, causes: Mapping[int, str], debug: bool, note: Callable[[str], None]
) -> None:
    lines = [f"round {round_}: client {c} is left out: {cause}" for c, cause in causes.items()]
    if debug and lines:
        raise FedbloomError(lines[0])
    for line in lines[:_NOTED_CLIENTS]:
        note(line)
    if rest := list(causes)[_NOTED_CLIENTS:]:
        kinds = "; ".join(list(dict.fromkeys(causes[client] for client in rest))[:3])
        note(f"round {round_}: so are the clients {rest}: {kinds}")
