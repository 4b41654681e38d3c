"""Runs a node's clients one after the other, and sums their replies."""

import bdb
import errno
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedbloom import files, jobs, seeds
from fedbloom.clients.flipping import FlippingClient, flip_for
from fedbloom.clients.kept import Kept
from fedbloom.clients.messages import NAMES
from fedbloom.clients.state import DiskStore
from fedbloom.core import wire
from fedbloom.core.reducers import Sum
from fedbloom.core.replies import LOST_STATE, NOT_FINITE, BadReplyError, Reply, check, part_shapes
from fedbloom.core.wire import Model, Vector
from fedbloom.experiment import Experiment
from fedbloom.jobs import Job
from fedbloom.kernels.serving import kernels_of
from fedbloom.models import personal, wrappers
from fedbloom.privacy import words
from fedbloom.tasks import deadline, metrics
from fedbloom.tasks.task import own_method

Describe = Callable[[Exception], str]  # what the server is told of a client's exception
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Host:
    def __init__(self, experiment: Experiment, job: Job, states: Path, describe: Describe) -> None:
        self.method, self.workload, self.job = experiment.method, experiment.workload, job
        self.settings, self.states, self.describe = experiment.settings, states, describe
        self.model = jobs.unpack(job.packed, self.workload.exchanged())
        self.shapes = part_shapes(self.method.algorithm, self.model, self.workload.layout)
        self.total = Reply()
        self.scores: list[dict[str, float]] = []  # of each client that it has evaluated
        torch.set_num_threads(self.settings.threads)

    def reply(self) -> Reply:
        job, total = self.job, self.total
        total.parts = self._evaluate_all() if job.kind == "evaluate" else self._train_all()
        # A node with nothing to add leaves, so that the threshold counts real contributions.
        if job.kind == "train" and job.masked and (total.parts or job.noise):
            s, layout = self.settings, self.workload.layout
            return words.FixedPoint(
                self.shapes, self.model, layout, s, job.masked_range, job.noise
            )(total)
        return total

    def own_model(self, client: int) -> Model:
        """The global one, with the client's personal tensors."""
        if not self.method.personal:
            return self.model
        own = (kept := self._kept(client)).values.get(personal.KEY, {})
        if kept.lost:
            raise BadReplyError("it has lost its own model")
        return {**self.model, **own}

    def _kept(self, client: int, abandoned: threading.Event | None = None) -> Kept:
        kept = Kept(DiskStore(self.states / str(client), abandoned), self.job.owns.get(client, 0))
        if self.workload.first_twin:
            kept.values.setdefault(personal.KEY, self.workload.first_twin)
        return kept

    def _evaluate_all(self) -> dict[str, Vector]:
        s, job, tally = self.settings, self.job, metrics.Tally()
        own: dict[int, metrics.Tally] = {}
        may_be_last = job.round == s.num_server_rounds or bool(s.patience)
        for reply in self._each(partial(self._evaluate, own)):
            tally.add(reply.parts)
            if not job.validating:
                (client,) = reply.counts
                tally.add_scores((whole := own.pop(client)).unranked)
                # A client's own AUROC is slow, and only per-client.csv has it.
                self.scores.append((whole if may_be_last else metrics.Tally(reply.parts)).row())
        tally.rank()
        if job.masked:
            return words.encode(tally.sums)
        names = dict.fromkeys(name for row in self.scores for name in row)
        each = {metrics.EACH + n: [row.get(n, np.nan) for row in self.scores] for n in names}
        return tally.sums | {name: np.array(values, float) for name, values in each.items()}

    def _train_all(self) -> dict[str, Vector]:
        self.workload.warm_up()  # not at the cost of a client's round-timeout
        job, total, own, syncing = self.job, self._sum(), {}, []
        with ThreadPoolExecutor(4) as disk:  # the next client trains meanwhile
            for reply in self._each(self._train):
                ((client, count),) = reply.counts.items()
                if (folder := self.states / str(client)).exists():
                    syncing.append(disk.submit(DiskStore(folder).sync, job.config[wire.STATE_TO]))
                if len(job.clients) == 1 and not job.masked:  # half the bytes of a float64 sum
                    own = reply.parts
                else:
                    total.add(reply.parts, wire.weight(count, self.settings.weighting))
        for future in syncing:
            future.result()
        if syncing:
            files.sync(self.states, self.states.parent)
        return own or total.parts

    def _sum(self) -> Sum:
        if not (self.settings.kernels and kernels_of(self.workload.model).may_be_chain):
            return Sum()  # not worth loading Numba for
        from fedbloom.kernels.sums import CompiledSum

        return CompiledSum()

    def _each(self, work: Callable[[int, threading.Event], Reply]) -> Iterator[Reply]:
        """Each client's reply. If one fails, `total` says why, and the others go on."""
        for client in self.job.clients:
            try:
                reply = deadline.within(self.settings.round_timeout, partial(work, client))
            except (BadReplyError, deadline.OverdueError) as reason:
                self.total.failures[client] = str(reason)
                if isinstance(reason, deadline.OverdueError):
                    self.workload.renew_model()
            except Exception as error:
                full = isinstance(error, OSError) and error.errno in _DISK_FULL
                if self.settings.debug or full or isinstance(error, bdb.BdbQuit):
                    raise
                self.total.failures[client] = self.describe(error)
            else:
                self.total.include(reply)
                yield reply

    def _evaluate(
        self, tallies: dict[int, metrics.Tally], client: int, _: threading.Event
    ) -> Reply:
        data = self.workload.held_out(client, self.job.validating)
        self.workload.load_model(self.own_model(client))
        seeds.seed_globals(self.settings.seed, "evaluate", self.job.round, client)
        tally = self.workload.evaluate(data)
        if self.job.validating:  # no choice goes by AUROC
            tally.sums.pop("ranks", None)
        else:
            tallies[client] = tally
        reply = Reply({client: tally.count}, {k: np.asarray(v) for k, v in tally.sums.items()})
        check(reply, [client], *tally.form(tally.classes, "ranks" in tally.sums))
        return reply

    def _work_share(self, client: int) -> float:
        """A straggler stops early, but a site not before it has seen min-examples patients."""
        s, share = self.settings, self.job.work_shares[client]
        if share >= 1 or not self.workload.task.by_site:
            return share
        whose, epochs = self.workload.patients(client).trained, self.job.config.get("local-epochs")
        rows = s.min_examples * int(np.bincount(whose).max()) + s.batch_size
        return max(share, rows / (len(whose) * max(1, int(epochs or s.local_epochs))))

    def _train(self, client: int, abandoned: threading.Event) -> Reply:
        s, task = self.settings, self.workload.task

        def augment(inputs: Any) -> Any:
            if abandoned.is_set():
                raise deadline.OverdueError
            return task.augment(inputs)

        def optimizer(_: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
            made = self.workload.optimizer()
            wrappers.scale_rates(made, s.learning_rate_decay ** (self.job.round - 1))
            return made

        kind, pooled = self.method.client(self.workload, client), self.method.algorithm.pooled
        if client in self.job.attackers and s.attack == "label-flip":
            kind = partial(FlippingClient, flip=flip_for(self.workload, client))
        trainer = kind(
            self.workload.model,
            self.workload.pooled_data if pooled else self.workload.train_data(client),
            context=DiskStore(self.states / str(client), abandoned),
            local_epochs=s.local_epochs,
            batch_size=s.batch_size,
            max_grad_norm=float(s.max_grad_norm),
            collate=self.workload.collate,
            forward=self.workload.forward,
            loss=self.workload.loss,
            optimizer=optimizer,
            augment=augment if s.round_timeout else own_method(task, "augment"),
            kernels=s.kernels,
            work_share=s.fraction_train if pooled else self._work_share(client),
            head=self.workload.head,
        )
        config = {**self.job.config, wire.STATE_FROM: self.job.versions[client]}
        config[NAMES] = "\n".join(self.model)
        kept = self._kept(client, abandoned)
        passes = [(self.method.twin, "all")] if self.method.twin else []
        for rule, trainer.personal in [*passes, (self.method.rule, self.method.algorithm.personal)]:
            self.workload.reset_scratch()
            seeds.seed_globals(s.seed, "train", self.job.round, client)
            training, count, loss = trainer.trained([*self.model.values()], config, rule, kept)
            reply = Reply({client: count}, training.parts(count), loss_sum=loss * count)
            if not math.isfinite(reply.loss_sum) and count:
                raise BadReplyError(NOT_FINITE)
        kept.save(config[wire.STATE_TO])
        if kept.lost:
            self.total.notes.setdefault("anew", []).append(client)
        if training.rule.lost_state:
            raise BadReplyError(LOST_STATE)
        check(reply, [client], self.shapes)
        for stage in self.method.stages:
            reply = stage(reply)
        return reply
