"""The local engine's nodes: this machine's cores.

A cohort is cut into jobs by its own sizes, and their replies are added in order. So it makes no
difference how many processes there are, or which of them does a job.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fedbloom import jobs
from fedbloom.core import cohorts
from fedbloom.core.replies import Reply
from fedbloom.core.wire import Config, Model
from fedbloom.engines.local import LocalGrid
from fedbloom.engines.pool import Pool
from fedbloom.errors import EngineError
from fedbloom.experiment import Experiment
from fedbloom.node.app import Node
from fedbloom.runs.progress import Listener
from fedbloom.server.nodes import Nodes, Work
from fedbloom.settings import Settings
from fedbloom.tasks.traces import Traces
from fedbloom.tasks.workload import Workload

_CHANGED = "changed"
_FEWEST_JOBS, _MOST_JOBS = 8, 64
_JOB = 1500  # examples, for which a job's reply is cheap beside its training


class Cores(Nodes):
    def __init__(
        self, experiment: Experiment, folder: Path, processes: int, listener: Listener
    ) -> None:
        s, self._masking = experiment.settings, _Masking()
        super().__init__(LocalGrid(self._masking.app, s.nodes(workers=1)), s, str(folder))
        node = _Watched(experiment) if processes > 1 else Node(experiment)
        self.pool: Pool[Node] = Pool(processes, node, partial(_recipe, experiment, folder))
        self.pool.may_fork, self._listener = s.threads == 1, listener
        self._keep_in_turn(experiment.workload.kept_state)

    def greet(self, model_checksum: int) -> None:
        """Workers are checked as they start."""

    def hosts(self, costs: Mapping[int, float]) -> dict[int, list[int]]:
        if self.settings.secure_aggregation:
            return super().hosts(costs)
        wanted = int(sum(costs.values()) * self.settings.local_epochs / _JOB)
        wanted = min(max(wanted, _FEWEST_JOBS), _MOST_JOBS)
        if len(costs) < 2 * wanted:  # jobs of one or two clients are less even than the clients
            wanted = len(costs)
        return dict(enumerate(cohorts.balance(costs, wanted)))

    def ask(self, work: Work, model: Model, config: Config, seconds: float) -> Iterator[Reply]:
        listed = [job for _, job in work]
        if not (listed and (listed[0].masked or listed[0].kind == "masks")):
            return map(self.accept, listed, self._replies(work, model, config))
        if listed[0].masked:
            for job, reply in zip(listed, self._replies(work, model, config), strict=True):
                self._keep_in_turn(reply.notes.pop(_CHANGED, []))
                self._masking.replies[job.party] = reply
        return super().ask(work, {}, {}, seconds)

    def accept(self, job: jobs.Job, reply: Reply) -> Reply:
        self._keep_in_turn(reply.notes.pop(_CHANGED, []))
        return super().accept(job, reply)

    def _keep_in_turn(self, changing: list[str]) -> None:
        """State that passes from client to client must stay in one process."""
        if changing and self.pool.processes > 1:
            text = "changes from batch to batch, so the clients run in turn, on one core."
            self._listener({"note": f"{changing[0]} {text}"})
            self.pool.processes = 1
            self.pool.close()

    def share(
        self, function: Callable[..., Any], workload: Workload, common: Any, items: Sequence[Any]
    ) -> Iterator[Any]:
        return self.pool.map(partial(_on_workload, function), common, items)

    def _replies(self, work: Work, model: Model, config: Config) -> Iterator[Reply]:
        sent = {"packed": jobs.pack(model), "config": config}
        listed, s = [job for _, job in work], self.settings

        def sound(reply: Reply) -> bool:
            """A client may have failed for being in a worker, or changed what only that has.

            One that hung is not tried again.
            """
            return not reply.notes.keys() - {"noise", "anew"} and (
                s.round_timeout > 0 or not reply.failures
            )

        left = s.num_server_rounds - listed[0].round if listed else 0
        return self.pool.map(_perform, sent, listed, left, sound)


class _Masking(Node):
    """For secure aggregation, which goes by messages. The pool has done the work by then."""

    def __init__(self) -> None:
        super().__init__()
        self.replies: dict[int | None, Reply] = {}

    def perform(self, job: jobs.Job) -> Reply:
        return self.replies.pop(job.party)


class _Watched(Node):
    """Tells of state that the trial batch did not touch, once a job has."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        self._traces = Traces([experiment.workload.task, *experiment.workload.model.modules()])

    def perform(self, job: jobs.Job) -> Reply:
        reply = super().perform(job)
        if changed := self._traces.changed():
            reply.notes[_CHANGED] = changed
        return reply


def _perform(node: Node, sent: dict[str, Any], job: jobs.Job) -> Reply:
    return node.perform(job.model_copy(update=sent))


def _on_workload(function: Callable[..., Any], node: Node, common: Any, item: Any) -> Any:
    assert node.experiment
    return function(node.experiment.workload, common, item)


def _recipe(experiment: Experiment, folder: Path) -> Callable[[], Node]:
    expected = experiment.workload.checksums(), experiment.trial_loss
    return partial(_load, experiment.settings, experiment.method.rule, folder, expected)


def _load(settings: Settings, rule: type, folder: Path, expected: object) -> Node:
    """The rule comes along so that it is defined here."""
    experiment = Experiment.tried(settings, folder)
    if (experiment.workload.checksums(), experiment.trial_loss) != expected:
        raise EngineError("A new process finds other data, or another model or loss.")
    return _Watched(experiment)
