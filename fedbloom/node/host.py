"""Runs a node's clients one after the other, and sums their replies."""

import bdb
import errno
import math
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from fedbloom import jobs, seeds
from fedbloom.algorithms import strategy_for
from fedbloom.clients import TorchClient, tensors
from fedbloom.clients.dense import BuiltInClient
from fedbloom.clients.hook import Fit
from fedbloom.clients.messages import NAMES
from fedbloom.clients.state import DiskStore
from fedbloom.core import wire
from fedbloom.core.wire import Vector
from fedbloom.jobs import Job, Report
from fedbloom.settings import Settings
from fedbloom.strategies.layout import Layout
from fedbloom.strategies.replies import LOST_STATE, NOT_FINITE, BadReplyError, check_parts
from fedbloom.strategies.sums import Sum
from fedbloom.tasks import deadline, metrics
from fedbloom.tasks.builtin_task import BuiltInTask
from fedbloom.tasks.workload import Workload

T = TypeVar("T")


class Host:
    def __init__(
        self,
        workload: Workload,
        job: Job,
        packed: Vector,
        states: Path,
        describe: Callable[[Exception], str],
    ) -> None:
        """`describe` gives what the server is told of a client's exception."""
        self.workload, self.settings, self.job = workload, workload.settings, job
        self.states, self.describe = states, describe
        sent = workload.exchanged()
        self.names = list(sent)
        self.model = jobs.unpack(packed, [tensors.as_numpy(t) for t in sent.values()])
        self.layout = Layout(workload.trainable())
        self.part_sizes = strategy_for(self.settings).part_sizes(self.model, self.layout)
        self._built_in = isinstance(workload.task, BuiltInTask) and ":" not in self.settings.model
        self.report = Report()
        torch.set_num_threads(self.settings.threads)

    def train(self, config: Mapping[str, Any]) -> dict[str, Vector]:
        self.workload.warm_up()  # not at the cost of a client's round-timeout
        config, job, total = {**config, NAMES: "\n".join(self.names)}, self.job, Sum()

        def checked(client: int, version: int, share: float, abandoned: threading.Event) -> Any:
            arrays, count, notes = self._fit(
                client, {**config, wire.STATE_FROM: version}, share, abandoned
            )
            parts = dict(zip(str(notes[wire.PARTS]).split(","), arrays, strict=True))
            if notes[wire.STATE_LOST]:
                raise BadReplyError(LOST_STATE)
            if not count:
                raise BadReplyError("it has no examples")
            check_parts(parts, self.part_sizes)
            if not math.isfinite(loss := float(notes["train-loss"])):
                raise BadReplyError(NOT_FINITE)
            if self.settings.private:  # the loss stays here
                return parts | {"update": _clipped(parts["update"], self.settings)}, count, 0.0
            return parts, count, loss

        for client, version, share in zip(job.clients, job.versions, job.work_shares, strict=True):
            if outcome := self._attempt(client, partial(checked, client, version, share)):
                parts, count, loss = outcome
                weight = wire.weight(count, self.settings.weighting)
                self.report.counts[client] = count
                self.report.loss_sum += loss * count
                if len(job.clients) == 1:  # half the bytes of a float64 sum
                    self.report.scale = weight
                    return dict(parts)
                total.add(parts, weight, {client: weight})
        return total.parts

    def evaluate(self) -> dict[str, Vector]:
        workload, total = self.workload, metrics.Tally()

        def tally(client: int, _: threading.Event) -> metrics.Tally:
            data = workload.held_out(client)
            tensors.load(workload.model, self.model, self.names)
            seeds.seed_globals(self.settings.seed, "evaluate", self.job.round, client)
            found = workload.evaluate(data)
            if not math.isfinite(found.sums.get("mean.loss", 0)):
                raise BadReplyError(NOT_FINITE)
            return found

        for client in self.job.clients:
            if (found := self._attempt(client, partial(tally, client))) and found.count:
                self.report.counts[client] = found.count
                self.report.scores.append(found.scores())
                total.add(found.sums)
        return total.sums

    def _fit(
        self, client: int, config: wire.Config, share: float, abandoned: threading.Event
    ) -> Fit:
        s, task = self.settings, self.workload.task

        def augment(inputs: Any) -> Any:
            if abandoned.is_set():
                raise deadline.OverdueError
            return task.augment(inputs)

        def optimizer(parameters: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
            made = task.optimizer(parameters)
            for group in made.param_groups:
                group["lr"] *= s.learning_rate_decay ** (self.job.round - 1)
            return made

        trainer = (BuiltInClient if self._built_in else TorchClient)(
            self.workload.model,
            self.workload.train_data(client),
            context=_Guarded(DiskStore(self.states / str(client)), abandoned),
            local_epochs=s.local_epochs,
            batch_size=s.batch_size,
            max_grad_norm=float(s.max_grad_norm),
            loss=task.loss,
            optimizer=optimizer,
            augment=augment,
            work_share=share,
        )
        self.workload.reset_scratch()
        seeds.seed_globals(s.seed, "train", self.job.round, client)
        return trainer.fit(self.model, config)

    def _attempt(self, client: int, work: Callable[[threading.Event], T]) -> T | None:
        """One client's work. If it fails, the report says why, and the others go on."""
        try:
            return deadline.within(self.settings.round_timeout, work)
        except BadReplyError as reason:
            self.report.failures[client] = str(reason)
        except deadline.OverdueError as reason:
            self.report.failures[client] = str(reason)
            self.workload.renew_model()
        except Exception as error:
            full = isinstance(error, OSError) and error.errno in (
                errno.ENOSPC,
                errno.EDQUOT,
                errno.EFBIG,
            )
            if self.settings.debug or full or isinstance(error, bdb.BdbQuit):
                raise
            self.report.failures[client] = self.describe(error)
        return None


def _clipped(update: Vector, settings: Settings) -> Vector:
    update = update.astype(np.float64)
    bound = settings.dp_clip_norm * (1 - 1e-12)  # so that rounding cannot pass it
    return update * (bound / max(bound, math.sqrt(np.square(update).sum())))


class _Guarded:
    """Keeps an abandoned client from writing over the state of a later round."""

    def __init__(self, store: DiskStore, abandoned: threading.Event) -> None:
        self.load, self._store, self._abandoned = store.load, store, abandoned

    def save(self, version: int, state: Mapping[str, Vector], keep: int) -> None:
        if not self._abandoned.is_set():
            self._store.save(version, state, keep)
