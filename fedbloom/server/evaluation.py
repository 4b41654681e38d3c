"""Evaluates a model on the server's test set, on what the clients hold out, or on both."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedbloom import jobs, seeds
from fedbloom.clients import tensors
from fedbloom.core.wire import Vector
from fedbloom.runs.folder import COLUMNS, Row
from fedbloom.server import cohorts
from fedbloom.server.nodes import Nodes
from fedbloom.server.training import left_out
from fedbloom.tasks import metrics
from fedbloom.tasks.workload import Workload

_TAKEN = {*COLUMNS, "failed", "bytes", "epsilon"} - {"accuracy", "macro-f1"} | {"loss"}


@dataclass
class Evaluation:
    workload: Workload
    nodes: Nodes
    held_out: Vector  # how many examples each client holds out
    note: Callable[[str], None]
    tally: metrics.Tally | None = None  # the latest: of the test set, if there is one

    def run(self, round_: int, model: dict[str, Vector]) -> Row:
        row = self._federated(round_, model) if self.held_out.any() else {}
        return row if self.workload.test_data is None else self._central(round_, model) | row

    def _central(self, round_: int, model: dict[str, Vector]) -> Row:
        workload = self.workload
        assert workload.test_data is not None
        tensors.load(workload.model, list(model.values()), list(model))
        seeds.seed_globals(workload.settings.seed, "test", round_)
        self.tally = workload.evaluate(workload.test_data)
        return {f"test-{k}" if k in _TAKEN else k: v for k, v in self.tally.scores().items()}

    def _federated(self, round_: int, model: dict[str, Vector]) -> Row:
        s, nodes = self.workload.settings, self.nodes
        eligible = np.flatnonzero(self.held_out)
        cohort = cohorts.sample(eligible, s.fraction_evaluate, s.seed, "evaluators", round_)
        assigned = nodes.assign({client: float(self.held_out[client]) for client in cohort})
        packed = jobs.model_record(list(model.values()))
        contents = {
            node: jobs.content(nodes.job(kind="evaluate", round=round_, clients=clients), packed)
            for node, clients in assigned.items()
        }
        tally, scores = metrics.Tally(), []
        causes: dict[int, str] = {}
        for answer in nodes.ask("evaluate", contents, nodes.time_for(assigned)):
            if answer.failure:
                causes |= dict.fromkeys(assigned[answer.node], answer.failure)
            causes |= answer.report.failures
            tally.add(answer.arrays)
            scores += answer.report.scores
        causes = {client: f"in evaluation, {cause}" for client, cause in causes.items()}
        left_out(round_, causes, nodes, self.note)
        if not scores:
            return {}
        self.tally = tally
        row = {f"client-{name}": value for name, value in tally.scores().items()}
        name, worst = ("accuracy", min) if "client-accuracy" in row else ("loss", max)
        values = [score[name] for score in scores]
        row[f"worst-client-{name}"] = worst(values)
        row[f"median-client-{name}"] = statistics.median(values)
        return row
