"""One round of training: sample, send, check, sum, step."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from fedbloom import jobs
from fedbloom.core import wire
from fedbloom.core.wire import Config, Vector
from fedbloom.errors import FedbloomError
from fedbloom.jobs import Job, Report
from fedbloom.privacy import fixed_point
from fedbloom.runs.folder import Row
from fedbloom.server import cohorts, secure
from fedbloom.server.nodes import Answer, Nodes
from fedbloom.settings import Settings
from fedbloom.strategies import FedAvg
from fedbloom.strategies.layout import Layout
from fedbloom.strategies.replies import LOST_STATE, BadReplyError, check_parts
from fedbloom.strategies.sums import Sum

_NOTED_CLIENTS = 20  # a line each; beyond that, a line for the rest


@dataclass
class Harvest:
    """What a round's replies came to."""

    total: Sum = field(default_factory=Sum)
    causes: dict[int, str] = field(default_factory=dict)  # why clients were left out
    examples: int = 0
    loss_sum: float = 0.0

    def accept(self, report: Report, parts: Mapping[str, Vector], settings: Settings) -> None:
        weights = {c: wire.weight(n, settings.weighting) for c, n in report.counts.items()}
        self.total.add(parts, report.scale, weights)
        self.examples += sum(report.counts.values())
        self.loss_sum += report.loss_sum
        self.causes |= report.failures
        for client in weights:
            del self.causes[client]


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
        if self.settings.private and self.settings.secure_aggregation:
            # A Poisson cohort can be too small to mask anything, so the other nodes add zeros.
            assigned = {node: [] for node in self.nodes.idle()} | assigned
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
        seconds, sizes = self.nodes.time_for(assigned), self.strategy.part_sizes(model, self.layout)
        if self.settings.secure_aggregation:
            self._add_masked(harvest, work, model, config, seconds, sizes)
        else:
            record = jobs.model_record(model)
            contents = {node: jobs.content(job, record, **config) for node, job in work.items()}
            for answer in self.nodes.ask("train", contents, seconds):
                self._add(harvest, answer, assigned[answer.node], sizes)
        left_out(round_, harvest.causes, self.nodes, self.note)
        return harvest

    def _add(
        self, harvest: Harvest, answer: Answer, clients: list[int], sizes: Mapping[str, int]
    ) -> None:
        try:
            _check(answer, clients, sizes)
        except BadReplyError as reason:
            harvest.causes |= dict.fromkeys(clients, str(reason))
            return
        harvest.accept(answer.report, answer.arrays if answer.report.counts else {}, self.settings)
        answer.arrays.clear()

    def _add_masked(
        self,
        harvest: Harvest,
        work: dict[int, Job],
        model: list[Vector],
        config: Config,
        seconds: float,
        sizes: Mapping[str, int],
    ) -> None:
        s = self.settings
        counts = np.where(self.sizes < 0, self.sizes.max(), self.sizes)
        loads = [
            sum(wire.weight(counts[c], s.weighting) for c in job.clients) for job in work.values()
        ]
        weight, steps = max([1, *loads]), s.local_epochs * math.ceil(counts.max() / s.batch_size)
        for job in work.values():
            job.largest_weight, job.most_steps = weight, steps
        result = secure.add(self.nodes, work, jobs.pack(model), config, seconds)
        for node, answer in result.answers.items():
            if answer.failure:
                told = dict.fromkeys(work[node].clients, answer.failure)
                harvest.causes |= told | answer.report.failures
            else:
                harvest.accept(answer.report, {}, s)
        if result.total is not None:
            limits = fixed_point.ranges(sizes, model, self.layout, s, weight, steps)
            harvest.total.add(fixed_point.decode(result.total, limits), 1, {})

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
    round_: int, causes: Mapping[int, str], nodes: Nodes, note: Callable[[str], None]
) -> None:
    lines = [
        f"round {round_}: client {nodes.name(c)} is left out: {why}" for c, why in causes.items()
    ]
    if nodes.settings.debug and lines:
        raise FedbloomError(lines[0])
    for line in lines[:_NOTED_CLIENTS]:
        note(line)
    if rest := list(causes)[_NOTED_CLIENTS:]:
        kinds = "; ".join(list(dict.fromkeys(causes[client] for client in rest))[:3])
        note(f"round {round_}: so are the clients {rest}: {kinds}")
