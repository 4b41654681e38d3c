"""The server's side of a deployment, where each node is one site with its own data."""

import math
import secrets
import time
from collections.abc import Callable, Mapping

import numpy as np
from flwr.serverapp import Grid
from pydantic import BaseModel

from fedbloom import jobs
from fedbloom.core.wire import Vector
from fedbloom.data import own
from fedbloom.data.examples import Schema, checksum
from fedbloom.errors import DataError, QuorumError, SettingsError
from fedbloom.jobs import Job, Report
from fedbloom.privacy import fixed_point
from fedbloom.runs.folder import RunFolder
from fedbloom.server import secure
from fedbloom.server.nodes import Answer, Nodes
from fedbloom.settings import SITES, Settings
from fedbloom.strategies.quorum import Quorum
from fedbloom.tasks import consensus
from fedbloom.tasks.survey import Survey
from fedbloom.tasks.workload import Workload

FILE = "sites.json"


class Agreement(BaseModel):
    """What was settled with the sites before round 1. A run folder keeps it as sites.json."""

    run: str  # under which the sites keep this run's state
    sizes: dict[str, int]  # by site, in the order of their client ids
    data: Schema | None  # none for a user's Task

    def workload(self, settings: Settings) -> Workload:
        workload = Workload(consensus.task_at_server(settings, self.data))
        sizes = np.array(list(self.sizes.values()))
        workload.survey = Survey(sizes, None, checksum(sizes))
        return workload


def agreed(folder: RunFolder) -> Agreement | None:
    path = folder.path / FILE
    return Agreement.model_validate_json(path.read_bytes()) if path.exists() else None


class Sites(Nodes):
    poll_interval = 0.1
    grace = 120.0  # each message starts a process, which loads its data
    expiry = 120.0  # a site ends its process at the round-timeout

    def __init__(
        self,
        grid: Grid,
        folder: RunFolder,
        node_ids: Mapping[str, int],
        note: Callable[[str], None],
    ) -> None:
        agreement = agreed(folder)
        super().__init__(
            grid, folder.settings(), agreement.run if agreement else secrets.token_hex(8)
        )
        self.names, self.node_ids, self.note = list(node_ids), list(node_ids.values()), note
        self.schema = agreement.data if agreement else None
        if agreement and list(agreement.sizes) != self.names:
            raise SettingsError(f"The run began with the sites {list(agreement.sizes)}.")

    def job(self, **fields: object) -> Job:
        job = super().job(**fields)
        job.data_schema = self.schema.model_dump() if self.schema else None
        job.import_path = []
        job.settings |= {"dataset": SITES, "test-data": "", "data-dir": ""}
        return job

    def negotiate(self) -> tuple[Agreement, Workload]:
        s = self.settings
        self.wait_for(list(range(len(self.names))), len(self.names))
        reports = self._ask_all("survey")
        holdings = {
            name: consensus.Holdings.model_validate(r.holdings) for name, r in reports.items()
        }
        if not s.task:
            self.schema = consensus.agree(holdings, s)
            if not self.schema.images:
                self.schema = own.scaled(self.schema, s, self._moments())
        sizes = {name: held.count for name, held in holdings.items()}
        agreement = Agreement(run=self.folder, sizes=sizes, data=self.schema)
        workload = agreement.workload(s)
        self.settings = workload.settings
        for name, report in self._ask_all("query").items():
            if report.model_checksum != workload.model_checksum():
                raise SettingsError(f"{name} builds another model: other layers or frozen weights.")
        return agreement, workload

    def assign(self, costs: Mapping[int, float]) -> dict[int, list[int]]:
        needed = Quorum(self.settings.quorum).needed(len(costs))
        if self.settings.secure_aggregation:
            needed = secure.threshold(len(costs), self.settings.quorum)
        ready = self.wait_for(list(costs), min(needed, len(costs)))
        return {self.node_ids[client]: [client] for client in ready}

    def time_for(self, assigned: Mapping[int, list[int]]) -> float:
        return (self.settings.round_timeout or math.inf) + self.grace

    def wait_for(self, clients: list[int], needed: int) -> list[int]:
        """Those of the clients that can take work, once there are enough."""
        deadline, told = time.monotonic() + self.settings.node_timeout, ""
        while True:
            idle = self.idle_now()
            ready = [client for client in clients if self.node_ids[client] in idle]
            if len(ready) >= needed:
                return ready
            missing = ", ".join(self.names[client] for client in clients if client not in ready)
            if time.monotonic() > deadline:
                raise QuorumError(
                    f"After {self.settings.node_timeout:g} s, still missing: {missing}."
                )
            if missing != told:
                self.note(f"Waiting for {(told := missing)}.")
            time.sleep(0.5)

    def name(self, client: int) -> str:
        return f"{client} ({self.names[client]})"

    def on_error(self, reason: str) -> str:
        return f"its node went offline or failed ({' '.join(reason.split())[:200]})"

    def on_fatal(self, report: Report) -> str:
        return report.fatal

    def _jobs(self, kind: str) -> dict[int, Job]:
        return {node: self.job(kind=kind, clients=[i]) for i, node in enumerate(self.node_ids)}

    def _answers(self, kind: str) -> list[Answer]:
        contents = {node: jobs.content(job, {}) for node, job in self._jobs(kind).items()}
        return self._of_all(list(self.ask("query", contents, self.settings.node_timeout)))

    def _ask_all(self, kind: str) -> dict[str, Report]:
        return {name: a.report for name, a in zip(self.names, self._answers(kind), strict=True)}

    def _of_all(self, answers: list[Answer]) -> list[Answer]:
        names = dict(zip(self.node_ids, self.names, strict=True))
        if failed := [f"{names[a.node]}: {a.failure}" for a in answers if a.failure]:
            raise DataError("\n  ".join(["These sites cannot start:", *failed]))
        return answers

    def _moments(self) -> Vector | None:
        s = self.settings
        if s.scaling != "standard":
            return None
        if not s.secure_aggregation:
            return np.asarray(sum(answer.arrays["moments"] for answer in self._answers("moments")))
        result = secure.add(self, self._jobs("moments"), np.zeros(0, np.uint8), {}, s.node_timeout)
        self._of_all(list(result.answers.values()))
        assert result.total is not None
        return fixed_point.from_digits(result.total).reshape(3, -1)
