"""Feeds the round from fedbloom's own nodes, and says what it came to."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from fedbloom import seeds
from fedbloom.core import cohorts, wire
from fedbloom.core.replies import Reply, part_shapes
from fedbloom.core.round import Federation, Round
from fedbloom.core.wire import Model, Vector
from fedbloom.method import Method
from fedbloom.privacy.noise import NoisySum
from fedbloom.privacy.words import FixedPoint
from fedbloom.runs.folder import Row
from fedbloom.server import secure
from fedbloom.server.attackers import Replies, forged
from fedbloom.server.nodes import Nodes, Work


@dataclass
class Training:
    method: Method
    federation: Federation
    nodes: Nodes
    sizes: Vector  # each client's training examples; negative where unknown
    patients: Callable[[], Vector]  # and how many those are of

    def __post_init__(self) -> None:
        self.settings, self.eligible = self.nodes.settings, np.flatnonzero(self.sizes)
        ledger, known = self.federation.ledger, np.flatnonzero(self.sizes >= 0).tolist()
        ledger.size, self.attackers = len(self.sizes), self.method.attackers(self.eligible)
        for client in known:
            weight = wire.weight(self.sizes[client], self.settings.weighting)
            ledger.weights.setdefault(client, weight)

    def run(self, number: int, model: Model) -> tuple[Model, Row]:
        shapes = part_shapes(self.method.algorithm, model, self.federation.layout)
        reducer = self.method.reducer(len(self.sizes), *shapes["update"])
        cohort = self.method.cohort(self.eligible, number)
        round_ = Round(self.federation, number, model, cohort, reducer)
        round_.leave_out(cohort, "its node is offline or still working")
        collect = self._masked if self.settings.secure_aggregation else self._plain
        replies: Replies = collect(round_, self._work(round_))
        if self.attackers:
            replies = forged(replies, self.attackers, self.settings)
        for clients, reply in replies:
            for client in {*clients}.intersection(reply.notes.get("anew", ())):
                lost = f"client {self.nodes.name(client)} has lost what it kept, and begins it anew"
                self.federation.note(f"round {number}: {lost}.")
            round_.add(reply, clients)
        total = round_.total
        self.nodes.report(number, total.failures, self.federation.note)
        row: Row = {"clients": 0, "failed": len(total.failures), "bytes": _traffic(round_)}
        if (moved := round_.close()) and total.counts:
            row["clients"] = len(total.counts)
            if honest := sum(n for c, n in total.counts.items() if c not in self.attackers):
                row["train-loss"] = total.loss_sum / honest
        return moved or model, self.method.published(number, row, self.patients)

    def _work(self, round_: Round) -> Work:
        s, cohort = self.settings, round_.cohort
        rng = seeds.generator(s.seed, "stragglers", round_.number)
        shares = cohorts.work_shares(cohort, s.stragglers, rng)
        # A client's set-up costs about as much as a batch.
        costs = {c: s.batch_size + shares[c] * abs(self.sizes[c]) for c in cohort}
        apart = round_.reducer.each_client or bool(self.attackers)
        work = self.nodes.assign("train", round_.number, costs, apart)
        for _, job in work:
            job.attackers = [client for client in job.clients if client in self.attackers]
            job.versions = {client: round_.state_from(client) for client in job.clients}
            job.work_shares = {client: shares[client] for client in job.clients}
        return work

    def _plain(self, round_: Round, work: Work) -> Iterator[tuple[list[int], Reply]]:
        replies = self.nodes.ask(work, round_.model, round_.config, self.nodes.time_for(work))
        return zip((job.clients for _, job in work), replies, strict=True)

    def _masked(self, round_: Round, work: Work) -> Iterator[tuple[list[int], Reply]]:
        s, noise = self.settings, self.method.multiplier
        if noise:  # such a cohort can be too small to mask anything, so all nodes take part
            idle = {n: self.nodes.job(kind="train", round=round_.number) for n in self.nodes.idle()}
            work = list((idle | dict(work)).items())
        counts = np.where(self.sizes < 0, self.sizes.max(), self.sizes)
        loads = [sum(wire.weight(counts[c], s.weighting) for c in job.clients) for _, job in work]
        most = max([1.0, *loads]), s.local_epochs * math.ceil(counts.max() / s.batch_size)
        for _, job in work:
            job.masked_range, job.noise = most, noise
        planned = len(round_.cohort) if self.nodes.signed and not noise else 0  # a site is a client
        seconds = self.nodes.time_for(work)
        reply = secure.add(self.nodes, work, round_.model, round_.config, seconds, planned)
        reply = FixedPoint(round_.shapes, round_.model, round_.layout, s, most, noise).decode(reply)
        yield [client for _, job in work for client in job.clients], reply
        if isinstance(round_.reducer, NoisySum) and round_.total.counts:
            round_.reducer.added = reply.notes["stayed"]


def _traffic(round_: Round) -> int:
    """The bytes of arrays that its clients would exchange if each had its own machine."""
    model, told = round_.model, round_.config.values()
    sent = [*round_.layout.shared(model), *round_.layout.buffers(model)]
    down = sum(a.nbytes for a in sent) + sum(len(v) for v in told if type(v) is bytes)
    width = max([4, *(array.itemsize for array in round_.layout.shared(model))])
    up = sum((8 if name == "buffers" else width) * size for name, (size,) in round_.shapes.items())
    return len(round_.cohort) * down + len(round_.total.counts) * up
