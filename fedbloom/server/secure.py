"""Has the nodes do their jobs, and adds their results so that the server sees only the sum."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress

import numpy as np

from fedbloom.core.quorum import Quorum
from fedbloom.core.replies import Reply
from fedbloom.core.wire import Config, Model
from fedbloom.jobs import Job
from fedbloom.privacy import masks
from fedbloom.privacy.masks import Step
from fedbloom.server.nodes import Nodes, Work
from fedbloom.settings import Settings

_LEFT = "it left secure aggregation"
_LATE = "this sum is a repeat, and it was not in the first"


def threshold(nodes: int, settings: Settings) -> int:
    """How many of them must stay."""
    return max(masks.majority(nodes), Quorum(float(settings.quorum)).needed(nodes))


def add(
    nodes: Nodes, work: Work, model: Model, config: Config, seconds: float, planned: int = 0
) -> Reply:
    """One reply for all the nodes, with the sums of their words. It has none if too few stayed.

    The threshold counts from the `planned` nodes, if more were than have work. The reply's
    note "stayed" is the share of those that began to mask whose vectors are in the sum.
    """
    planned = max(planned, len(work))
    attempt = _Sum(nodes, work, seconds, threshold(planned, nodes.settings))
    try:
        return attempt.run(model, config)
    except _TooFewError:
        attempt.check_repeat()
        cause = f"secure aggregation needs {attempt.needed} of the {planned} nodes, and had fewer"
    except (OverflowError, KeyError, ValueError):
        cause = "a node's shares in secure aggregation were wrong"
    everyone = {client: cause for _, job in work for client in job.clients}
    return Reply(summed=True, failures=everyone | attempt.failures)


class _TooFewError(Exception):
    pass


class _Sum:
    def __init__(self, nodes: Nodes, work: Work, seconds: float, needed: int) -> None:
        self.nodes, self.seconds = nodes, seconds
        self.needed, self.failures = needed, dict[int, str]()
        self.parties = {nodes.party(node, i): (node, job) for i, (node, job) in enumerate(work)}
        self.job, self.past = (work[0][1], nodes.past_sums) if work else (Job(kind="masks"), None)
        self.present = set(self.parties)  # those that have answered every stage so far

    def check_repeat(self) -> None:
        if self.past:
            self.past.check(self.job, self.present)

    def run(self, model: Model, config: Config) -> Reply:
        self._need(self.parties)
        work = [(n, job.model_copy(update={"party": u})) for u, (n, job) in self.parties.items()]
        replies = self.nodes.ask(work, model, config, self.seconds)
        first = {u: (reply, step) for u, reply, step in self._steps(self.parties, replies)}
        allowed = (self.past and self.past.earlier(self.job)) or first
        for late in first.keys() - allowed:
            self.failures |= dict.fromkeys(self.parties[late][1].clients, _LATE)
        roster = self._roster({u: step for u, (_, step) in first.items() if u in allowed})

        sealed = {u: step.sealed for u, _, step in self._ask(roster.keys, lambda _: roster)}
        sealed = {u: own for u, own in sealed.items() if own.keys() == roster.keys.keys() - {u}}

        def shares_for(party: int) -> Step:
            return Step(stage="mask", sealed={u: sealed[u][party] for u in sealed if u != party})

        total, survivors = np.zeros(masks.size_of(roster.form), np.int64), []
        for party, reply, _ in self._ask(sealed, shares_for):
            vector = reply.parts.get("masked", np.zeros(0))
            if (vector.shape, vector.dtype) == (total.shape, total.dtype):
                total += vector
                survivors.append(party)

        self.present = set(survivors)
        self.check_repeat()
        told, asked = Step(stage="confirm", survivors=survivors), survivors
        # Whoever leaves from now on is in the sum all the same.
        if self.nodes.signed:
            signed = {
                u: step.signatures.get(u, b"") for u, _, step in self._ask(asked, lambda _: told)
            }
            told, asked = Step(signatures=signed), list(signed)
        if self.past:
            self.past.keep(self.job, survivors)
        told.stage = "unmask"
        shares = {u: step for u, _, step in self._ask(asked, lambda _: told)}
        self._need(shares)
        masks.unmask(total, roster, survivors, shares)

        gone = (job for party, (_, job) in self.parties.items() if party not in survivors)
        causes = {
            client: self.failures.get(client, _LEFT) for job in gone for client in job.clients
        }
        result = Reply(parts=masks.pieces(total, roster.form), failures=causes)
        for party in survivors:
            result.include(first[party][0])
        result.summed, result.notes = True, {"stayed": len(survivors) / len(sealed)}
        return result

    def _roster(self, told: Mapping[int, Step]) -> Step:
        """The vector has room for every node's parts. Where their shapes differ, most decide."""
        votes = Counter(part for step in told.values() for part in step.form.items())
        form = dict(part for part, _ in reversed(votes.most_common()))
        fit = [
            u for u, step in told.items() if u in step.keys and step.form.items() <= form.items()
        ]
        keys = {party: told[party].keys[party] for party in fit}
        return Step(stage="share", keys=keys, form=form, threshold=self.needed)

    def _ask(
        self, parties: Iterable[int], told: Callable[[int], Step]
    ) -> Iterator[tuple[int, Reply, Step]]:
        self._need(chosen := {party: self.parties[party] for party in parties})
        work = [
            (node, Job(kind="masks", clients=job.clients, step=told(party).plain()))
            for party, (node, job) in chosen.items()
        ]
        return self._steps(chosen, self.nodes.ask(work, {}, {}, self.seconds))

    def _steps(
        self, parties: Iterable[int], replies: Iterable[Reply]
    ) -> Iterator[tuple[int, Reply, Step]]:
        for party, reply in zip(parties, replies, strict=True):
            step = None
            with suppress(KeyError, ValueError):
                step = Step.of(reply.notes["masks"])
            if step is None:
                self.failures |= reply.failures
                self.present.discard(party)
            else:
                yield party, reply, step

    def _need(self, parties: Mapping[int, object]) -> None:
        if len(parties) < self.needed:
            raise _TooFewError
