"""The server's side of a deployment, where each node is one site with its own data."""

import math
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from flwr.serverapp import Grid
from pydantic import BaseModel

from fedbloom import files, sources
from fedbloom.core.quorum import Quorum
from fedbloom.core.replies import Reply
from fedbloom.core.wire import Model, Vector
from fedbloom.data import account, columns, fitting
from fedbloom.data.examples import checksum
from fedbloom.data.holdings import Findings, Holdings, agree
from fedbloom.data.schema import Schema
from fedbloom.errors import DataError, QuorumError, SettingsError
from fedbloom.experiment import Experiment
from fedbloom.jobs import Job
from fedbloom.models import named, pretrained
from fedbloom.privacy import words
from fedbloom.runs.folder import RunFolder
from fedbloom.runs.progress import Listener
from fedbloom.server import secure
from fedbloom.server.nodes import Nodes, Work
from fedbloom.server.past_sums import PastSums
from fedbloom.settings import SITES, Settings
from fedbloom.tasks import consensus
from fedbloom.tasks.survey import Survey

FILE = "sites.json"


class Agreement(BaseModel):
    """What was settled with the sites before round 1. A run folder keeps it as sites.json."""

    run: str  # under which the sites keep this run's state
    sizes: dict[str, int]  # by site, in the order of their client ids
    data: Schema | None  # none for a user's Task
    fitted: bool = False  # to the model. Release 0.1 had that form of `data` only in data.json
    held_out: list[int] | None = None  # by each site, where its data decides that
    scored: list[bool] | None = None  # whether each holds out enough to send its scores
    patients: list[int] | None = None  # that each trains on
    validation: list[int] | None = None  # as `held_out` and `scored`
    validated: list[bool] | None = None
    account: list[str] = []

    def check_sites(self, names: list[str]) -> None:
        if list(self.sizes) != names:
            raise SettingsError(
                f"The run began with the sites {list(self.sizes)}. Choose another `out`."
            )

    def experiment(self, settings: Settings) -> Experiment:
        experiment = Experiment(settings, lambda s: consensus.task_at_server(s, self.data))
        sizes = np.array(list(self.sizes.values()))
        names = {"held_out", "scored", "patients", "validation", "validated"}
        lists = self.model_dump(include=names, exclude_none=True)
        told: dict[str, Any] = {name: np.array(own) for name, own in lists.items()}
        experiment.workload.survey = Survey(sizes, None, checksum(sizes), **told)
        experiment.workload.task.data_account = self.account
        experiment.workload.client_names = [*self.sizes]
        return experiment.checked()


def agreed(folder: RunFolder) -> Agreement | None:
    if not (path := folder.path / FILE).exists():
        return None
    with files.reading(path):
        agreement = Agreement.model_validate_json(path.read_bytes())
    if agreement.data and not agreement.fitted:
        with files.reading(path := folder.path / "data.json"):
            agreement.data = Schema.read(path)
    return agreement


class Member(NamedTuple):
    node: int  # its id at the SuperLink
    key: str  # its public one


class Sites(Nodes):
    signed = True
    poll_interval = 0.02
    grace = 120.0  # to load its data, after a restart
    expiry = 120.0  # a site gives up at the round-timeout

    def __init__(
        self, grid: Grid, folder: RunFolder, members: Mapping[str, Member], tell: Listener
    ) -> None:
        agreement = agreed(folder)
        run = agreement.run if agreement else secrets.token_hex(8)
        super().__init__(grid, folder.settings(), run)
        self.names, self.node_ids = list(members), [member.node for member in members.values()]
        self.keys = {name: member.key for name, member in members.items()}
        self.schema, self.listener = agreement.data if agreement else None, tell
        self.past_sums = PastSums(folder.path / "checkpoint/sums.json", self.names)
        self.code = sources.of_settings(self.settings)
        self._states, self._looked = dict[str, str](), 0.0

    def job(self, **fields: object) -> Job:
        job = super().job(**fields)
        job.data_schema = self.schema.model_dump() if self.schema else None
        job.import_path, job.sites, job.code = [], self.keys, self.code
        job.settings |= {"dataset": SITES, "test-data": "", "data-dir": ""}
        return job

    def rejoin(self) -> None:
        """After a restart, each site has all of node-timeout to come back."""
        with suppress(QuorumError):
            self.wait_for(list(range(len(self.names))), len(self.names))
        online = self._for_those_online("greet")
        replies = [reply for reply in self.ask(online, {}, {}, self.grace) if reply.notes]
        self._insist({client: why for reply in replies for client, why in reply.failures.items()})

    def negotiate(self) -> tuple[Agreement, Experiment]:
        s = self.settings
        self.wait_for(list(range(len(self.names))), len(self.names))
        told = {name: Holdings(**reply.notes) for name, reply in self._all("survey").items()}
        self.schema = draft = None if s.task else agree(told, s).but(clients=self.names)
        found = {name: Findings(**reply.notes) for name, reply in self._all("findings").items()}
        lines = []
        if draft:
            earlier = pretrained.earlier_schema(s.weights)
            fitted = fitting.fitted(draft, [*found.values()], self._moments, s, earlier)
            self.schema = named.fit(fitted, s)
            columns.find_all(self.schema.features, draft.features, "The sites' data")
            told = {n: own.model_copy(update={"count": found[n].count}) for n, own in told.items()}
            lines = account.of_holdings(told, self.schema, draft, s)
            lines += account.notes(account.strangers({n: f.categories for n, f in found.items()}))
        agreement = Agreement(
            run=self.folder,
            sizes={name: site.count for name, site in found.items()},
            held_out=[site.held for site in found.values()],
            scored=[site.scored for site in found.values()],
            patients=[site.patients for site in found.values()],
            validation=[site.validation for site in found.values()],
            validated=[site.validated for site in found.values()],
            data=self.schema,
            fitted=True,
            account=lines,
        )
        experiment = agreement.experiment(s)
        self.settings = experiment.settings
        for name, reply in self._all("query").items():
            if reply.notes.get("model") != experiment.workload.model_checksum():
                raise SettingsError(f"{name} builds another model: other layers or frozen weights.")
        return agreement, experiment

    def assign(
        self, kind: str, round_: int, costs: Mapping[int, float], apart: bool = False
    ) -> Work:
        if kind == "train":
            return super().assign(kind, round_, costs, apart)
        online = self._for_those_online(kind, round=round_)  # a score is not worth waiting for
        return [(node, job) for node, job in online if job.clients[0] in costs]

    def hosts(self, costs: Mapping[int, float]) -> dict[int, list[int]]:
        needed = Quorum(float(self.settings.quorum)).needed(len(costs))
        if self.settings.secure_aggregation:
            needed = secure.threshold(len(costs), self.settings)
        ready = self.wait_for(list(costs), min(needed, len(costs)))
        return {self.node_ids[client]: [client] for client in ready}

    def party(self, node: int, position: int) -> int:
        return self.node_ids.index(node)

    def finish(self, model: Model, note: Callable[[str], None]) -> None:
        work = self._for_those_online("finish")
        replies = zip(work, self.ask(work, model, {}, self.time_for(work)), strict=True)
        done = {job.clients[0] for (_, job), reply in replies if not reply.failures}
        if rest := [name for client, name in enumerate(self.names) if client not in done]:
            note(f"The model has not reached {', '.join(rest)}. The same command sends it again.")

    def idle_now(self) -> list[int]:
        self.waiting()
        return super().idle_now()

    def waiting(self) -> None:
        """Tells who is online, for `deploy status`."""
        if time.monotonic() < self._looked + 1:
            return
        self._looked, online = time.monotonic(), set(self.grid.get_node_ids())
        states = {
            name: "online" for name, n in zip(self.names, self.node_ids, strict=True) if n in online
        }
        if states != self._states:
            self._states = states
            self.listener({"sites": states})

    def time_for(self, work: Work) -> float:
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
                self.listener({"note": f"Waiting for {(told := missing)}."})
            time.sleep(0.5)

    def name(self, client: int) -> str:
        return f"{client} ({self.names[client]})"

    def on_error(self, reason: str) -> str:
        return f"its node went offline or failed ({' '.join(reason.split())[:200]})"

    def on_fatal(self, cause: str) -> str:
        return cause

    def _for_all(self, kind: str, **fields: object) -> Work:
        nodes = enumerate(self.node_ids)
        return [(node, self.job(kind=kind, clients=[i], **fields)) for i, node in nodes]

    def _for_those_online(self, kind: str, **fields: object) -> Work:
        idle = self.idle_now()
        return [(node, job) for node, job in self._for_all(kind, **fields) if node in idle]

    def _all(self, kind: str, **fields: object) -> dict[str, Reply]:
        replies = list(self.ask(self._for_all(kind, **fields), {}, {}, self.settings.node_timeout))
        self._insist({c: cause for reply in replies for c, cause in reply.failures.items()})
        return dict(zip(self.names, replies, strict=True))

    def _insist(self, failures: Mapping[int, str]) -> None:
        if failed := [f"{n}: {failures[c]}" for c, n in enumerate(self.names) if c in failures]:
            raise DataError("\n  ".join(["These sites cannot start:", *failed]))

    def _moments(self, names: Sequence[str], windows: Vector) -> Vector:
        s, asked = self.settings, {"measured": names, "windows": windows.tolist()}
        if not s.secure_aggregation:
            replies = self._all("moments", **asked).values()
            return np.asarray(sum(reply.parts["moments"] for reply in replies))
        reply = secure.add(self, self._for_all("moments", **asked), {}, {}, s.node_timeout)
        self._insist(reply.failures)
        return words.decode(reply.parts)["moments"]
