"""Evaluates a model: on the test set, on what the clients hold out, and on validation examples."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from fedbloom import seeds
from fedbloom.core import cohorts
from fedbloom.core.replies import BadReplyError, Reply, check
from fedbloom.core.wire import Model
from fedbloom.privacy import words
from fedbloom.runs.folder import Row
from fedbloom.runs.scores import column_of
from fedbloom.server import secure
from fedbloom.server.nodes import Nodes
from fedbloom.settings import cohort_size
from fedbloom.tasks.metrics import EACH, Scored, Tally, total
from fedbloom.tasks.workload import Workload

_STRETCHES = 8  # of the test set, which the local engine's processes share
_MOST_VALIDATORS = 1000


class Evaluation:
    def __init__(
        self, workload: Workload, nodes: Nodes, attackers: list[int], note: Callable[[str], None]
    ) -> None:
        self.workload, self.nodes, self.note = workload, nodes, note
        self.tested: Tally | None = None  # the latest of each
        self.held: Tally | None = None
        self.by_client: dict[int, Row] = {}  # where the server may see them
        self.unscored: list[int] = []  # clients that `held` should have, but lacks
        self._sizes = [workload.scored_sizes(validating) for validating in (False, True)]
        for sizes in self._sizes:
            sizes[attackers] = 0

    @property
    def tally(self) -> Tally | None:
        return self.tested or self.held

    def run(self, round_: int, model: Model) -> Row:
        held, self.by_client = self._at_clients(round_, model, False)
        # With own models, no client would use the global one.
        tested = None if self.workload.own_models else self._at_server(round_, model, False)
        validated = self._at_server(round_, model, True) or self._at_clients(round_, model, True)[0]
        self.tested, self.held = tested, held or self.held
        row = _columns("test", tested) | _columns("client", held)
        name, worst = ("accuracy", min) if "client-accuracy" in row else ("loss", max)
        if values := [own[name] for own in self.by_client.values() if name in own]:
            row[f"worst-client-{name}"] = worst(values)
            row[f"median-client-{name}"] = statistics.median(values)
        return row | _columns("validation", validated)

    def remarks(self) -> Iterator[str]:
        s = self.workload.settings
        for verb, validating, asked in (
            ("hold out", False, s.fraction_evaluate),
            ("validate on", True, s.validation_share and not s.private),
        ):
            if asked and (names := ", ".join(self.workload.silent(validating))):
                yield f"These clients {verb} fewer than min-examples, and send no scores: {names}."
        if self._sizes[False].any() and not self._cohort(1, False):
            yield "Under secure aggregation, the clients' scores need two or more of them."
        if s.patience and not s.validation_share:
            yield "validation is 0, so best.pt is chosen by the scores that are reported for it."

    def _at_server(self, round_: int, model: Model, validating: bool) -> Tally | None:
        workload = self.workload
        if (data := workload.at_server[validating]) is None:
            return None
        seeds.seed_globals(workload.settings.seed, "test", round_)
        stretches = workload.stretches(data, _STRETCHES)
        scored = self.nodes.share(_score, workload, (round_, model, validating), stretches)
        tally = total(scored, workload.metrics)
        return Tally(tally.sums) if validating else tally

    def _cohort(self, round_: int, validating: bool) -> list[int]:
        s, eligible = self.workload.settings, np.flatnonzero(self._sizes[validating])
        size = min(cohort_size(s.fraction_evaluate, len(eligible)), len(eligible))
        if validating:  # the same clients in every round, or rounds could not be compared
            size, round_ = min(len(eligible), _MOST_VALIDATORS), 0
        if size <= s.secure_aggregation:
            return []
        return cohorts.sample(eligible, size, seeds.generator(s.seed, "evaluators", round_))

    def _ask(
        self, round_: int, cohort: list[int], model: Model, validating: bool
    ) -> list[tuple[list[int], Reply]]:
        nodes, sizes = self.nodes, self._sizes[validating]
        if not (costs := {c: float(sizes[c]) for c in cohort}):
            return []
        work = nodes.assign("evaluate", round_, costs)
        for _, job in work:
            job.validating = validating
        asked = [job.clients for _, job in work]
        if not self.workload.settings.secure_aggregation:
            return [*zip(asked, nodes.ask(work, model, {}, nodes.time_for(work)), strict=True)]
        summed = secure.add(nodes, work, model, {}, nodes.time_for(work))
        return [([*chain(*asked)], replace(summed, parts=words.decode(summed.parts)))]

    def _at_clients(
        self, round_: int, model: Model, validating: bool
    ) -> tuple[Tally | None, dict[int, Row]]:
        cohort = self._cohort(round_, validating)
        replies = self._ask(round_, cohort, model, validating)
        # Where the task does not say how many classes there are, most replies decide.
        named = len(self.workload.task.classes) * self.workload.cross_entropy
        votes = [Tally(reply.parts).classes for _, reply in replies if reply.counts]
        classes = named or statistics.mode(votes or [0])
        tally, by_client, failures = Tally(), dict[int, Row](), dict[int, str]()
        for clients, reply in replies:
            shapes, undefined = Tally(reply.parts).form(classes, ranked=not validating)
            each = {name: (len(reply.counts),) for name in reply.parts if name.startswith(EACH)}
            try:
                check(reply, clients, shapes | each, [*undefined, *each])
            except BadReplyError as reason:
                failures |= dict.fromkeys(clients, str(reason))
                continue
            failures |= reply.failures
            if reply.counts:
                by_client |= _rows(reply, {name: reply.parts.pop(name).tolist() for name in each})
                tally.add(reply.parts | {"count": sum(reply.counts.values())})
        during = "validation" if validating else "evaluation"
        causes = {client: f"in {during}, {why}" for client, why in failures.items()}
        self.nodes.report(round_, causes, self.note)
        if tally.count and not validating:
            scored = {client for _, reply in replies for client in reply.counts} - failures.keys()
            self.unscored = sorted({*cohort} - scored)
        return tally if tally.count else None, by_client


def _rows(reply: Reply, each: dict[str, list[float]]) -> dict[int, Row]:
    rows: dict[int, Row] = {c: {"examples": n} for c, n in reply.counts.items()} if each else {}
    for name, values in each.items():
        for row, value in zip(rows.values(), values, strict=True):
            if math.isfinite(value):
                row[name.removeprefix(EACH)] = int(value) if name == f"{EACH}classes" else value
    return rows


def _columns(side: str, tally: Tally | None) -> Row:
    return {column_of(side, name): v for name, v in tally.scores().items()} if tally else {}


def _score(workload: Workload, given: tuple[int, Model, bool], starts: range) -> Scored:
    round_, model, validating = given
    data = workload.at_server[validating]
    assert data is not None
    workload.load_model(model)
    seeds.seed_globals(workload.settings.seed, "test", round_, starts.start)
    return workload.score(data, starts)
