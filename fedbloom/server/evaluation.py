"""Evaluates a model on the server's test set, on what the clients hold out, or on both."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from fedbloom import seeds
from fedbloom.core import cohorts
from fedbloom.core.replies import BadReplyError, check
from fedbloom.core.wire import Model, Vector
from fedbloom.privacy import words
from fedbloom.runs.folder import COLUMNS, Row
from fedbloom.server import secure
from fedbloom.server.nodes import Nodes
from fedbloom.settings import cohort_size
from fedbloom.tasks.metrics import Scored, Tally, total
from fedbloom.tasks.workload import Workload

_TAKEN = {*COLUMNS, "failed", "bytes", "epsilon"} - {"accuracy", "macro-f1"} | {"loss"}
_STRETCHES = 8  # of the test set, which the local engine's processes share


@dataclass
class Evaluation:
    workload: Workload
    nodes: Nodes
    held_out: Vector  # how many examples each client is scored on
    note: Callable[[str], None]
    tally: Tally | None = None  # the latest: of the test set, if there is one

    def run(self, round_: int, model: Model) -> Row:
        row = self._federated(round_, model) if self.held_out.any() else {}
        if self.workload.own_models or self.workload.test_data is None:
            return row  # no client would use the global model, or nothing can test it
        return self._central(round_, model) | row

    def _central(self, round_: int, model: Model) -> Row:
        workload = self.workload
        assert workload.test_data is not None
        seeds.seed_globals(workload.settings.seed, "test", round_)
        stretches = workload.stretches(workload.test_data, _STRETCHES)
        self.tally = total(self.nodes.share(_score, workload, (round_, model), stretches))
        return {f"test-{k}" if k in _TAKEN else k: v for k, v in self.tally.scores().items()}

    def remarks(self) -> list[str]:
        scored, said = self.workload.survey.scored, []
        if self.workload.settings.fraction_evaluate and scored is not None and not scored.all():
            names = ", ".join(map(self.nodes.name, np.flatnonzero(~scored).tolist()))
            said.append(
                f"These clients hold out fewer than min-examples, and send no scores: {names}."
            )
        if self.held_out.any() and not self._cohort(1):
            said.append("Under secure aggregation, the clients' scores need two or more of them.")
        return said

    def _cohort(self, round_: int) -> list[int]:
        s, eligible = self.workload.settings, np.flatnonzero(self.held_out)
        size = cohort_size(s.fraction_evaluate, len(eligible))
        if s.secure_aggregation and size < 2:
            return []
        return cohorts.sample(eligible, size, seeds.generator(s.seed, "evaluators", round_))

    def _federated(self, round_: int, model: Model) -> Row:
        s, nodes = self.workload.settings, self.nodes
        if not (costs := {client: float(self.held_out[client]) for client in self._cohort(round_)}):
            return {}
        work = nodes.assign("evaluate", round_, costs)
        asked = [job.clients for _, job in work]
        if s.secure_aggregation:
            summed = secure.add(nodes, work, model, {}, nodes.time_for(work))
            replies, asked = [replace(summed, parts=words.decode(summed.parts))], [[*chain(*asked)]]
        else:
            replies = list(nodes.ask(work, model, {}, nodes.time_for(work)))
        # Where the task does not say how many classes there are, most replies decide.
        named = len(self.workload.task.classes) * self.workload.cross_entropy
        votes = [Tally(reply.parts).classes for reply in replies if reply.counts]
        classes = named or statistics.mode(votes or [0])
        tally, scores, failures = Tally(), [], dict[int, str]()
        for clients, reply in zip(asked, replies, strict=True):
            shapes, undefined = Tally(reply.parts).form(classes, ranked=True)
            if not s.secure_aggregation:
                shapes["each"] = (len(reply.counts), 2)  # a client's loss and accuracy
            try:
                check(reply, clients, shapes, [*undefined, "each"])
            except BadReplyError as reason:
                failures |= dict.fromkeys(clients, str(reason))
                continue
            failures |= reply.failures
            if reply.counts:
                scores += reply.parts.pop("each", np.zeros(0)).tolist()
                tally.add(reply.parts | {"count": sum(reply.counts.values())})
        nodes.report(round_, {c: f"in evaluation, {why}" for c, why in failures.items()}, self.note)
        if not tally.count:
            return {}
        self.tally = tally
        row = {f"client-{name}": value for name, value in tally.scores().items()}
        name, worst = ("accuracy", min) if "client-accuracy" in row else ("loss", max)
        if values := [score[name == "accuracy"] for score in scores]:
            row[f"worst-client-{name}"] = worst(values)
            row[f"median-client-{name}"] = statistics.median(values)
        return row


def _score(workload: Workload, given: tuple[int, Model], starts: range) -> Scored:
    data = workload.test_data
    assert data is not None
    workload.load_model(given[1])
    seeds.seed_globals(workload.settings.seed, "test", given[0], starts.start)
    return workload.score(data, starts)
