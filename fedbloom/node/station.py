"""The ClientApp of a real site. It stays in the site's process, and keeps its data loaded."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from flwr.app import Context, Message, RecordDict

from fedbloom import files, jobs
from fedbloom.core.replies import Reply
from fedbloom.data import folders, labels
from fedbloom.data.holdings import Findings, Holdings
from fedbloom.data.schema import Schema
from fedbloom.errors import RefusalError
from fedbloom.experiment import Experiment
from fedbloom.isolation import isolated
from fedbloom.jobs import Job
from fedbloom.node import journal, masking, results
from fedbloom.node.app import app_of, failure
from fedbloom.node.host import Host
from fedbloom.node.identity import SiteIdentity
from fedbloom.node.plan import Asked, Plan
from fedbloom.node.site import Site
from fedbloom.privacy import words
from fedbloom.privacy.budget import Budget
from fedbloom.privacy.masks import Party, Step
from fedbloom.settings import Settings, cohort_size
from fedbloom.tasks import consensus
from fedbloom.tasks.survey import survey
from fedbloom.tasks.trial import trial

T = TypeVar("T")
_BEFORE_ROUND_1 = ("survey", "findings", "moments", "query")
_SUMS = ("moments", "train", "evaluate")  # which secure aggregation masks


class Station:
    def __init__(self, site: Callable[[], Site], say: Callable[[str], None]) -> None:
        """The site is read anew for each job, as is its plan."""
        self._site, self._say, self.app = site, say, app_of(self.answer)
        self._context = Context(0, 0, {}, RecordDict(), {})  # keys never reach Flower's own
        self._masking: tuple[Job, SiteIdentity | None] = Job(kind="masks"), None
        self._kept: dict[str, tuple[object, Any]] = {}

    def answer(self, message: Message, _: Context) -> Message:
        site, work, stage = self._site(), Job(kind="greet"), ""
        try:
            work = job = jobs.job_in(message)
            if job.kind == "masks":
                (work, identity), step = self._masking, Step.of(job.step)
                reply, stage = masking.go_on(step, self._context, identity), step.stage
            else:
                with isolated():
                    reply = self._perform(site, job)
                stage = "keys" if "masks" in reply.notes else ""
        except Exception as error:  # noqa: BLE001 - Flower would send the server its whole text
            reply = failure(error, site.redact(error))
        journal.record(site.state / "sent.jsonl", work, stage, reply)
        return jobs.answer(message, reply)

    def _perform(self, site: Site, job: Job) -> Reply:
        if not re.fullmatch(r"[0-9a-f]{16}", job.folder):
            raise RefusalError("This node is a site, but the run is a simulation.")
        settings = Plan(site).admit(Asked(settings=job.settings, code=job.code, sites=job.sites))
        names = labels.ordered(job.sites)
        client = names.index(site.name)
        if job.clients not in ([], [client]) or job.party not in (None, client):
            raise RefusalError(f"This site is client {client}, and is asked for another's work.")
        if job.masked != (job.kind in _SUMS and settings.secure_aggregation):
            raise RefusalError("Under secure-aggregation all sums are masked, and only then.")
        if job.kind == "greet":
            self._say(f"The run {job.folder} agrees with this site's plan.")
            return Reply()
        reply = self._work(site, settings, job, client)
        if not (job.masked and reply.parts):
            return reply
        identity = SiteIdentity(site.home / "node.key", [job.sites[name] for name in names])
        self._masking = job.model_copy(update={"packed": None, "config": None}), identity
        party = Party.new(client, _digest(job), _least(job, settings), reply.notes.get("noise", 0))
        return masking.begin(party, reply, self._context, identity)

    def _work(self, site: Site, settings: Settings, job: Job, client: int) -> Reply:
        (folder := site.state / job.folder).mkdir(exist_ok=True)
        schema = Schema.model_validate(job.data_schema) if job.data_schema else None
        pinned = folder / "data-checksum"  # it stays at the site
        # Format 1 lets identifiers be features, so it is only for a run that has begun with it.
        if schema and schema.format == 1 and (job.kind in _BEFORE_ROUND_1 or not pinned.exists()):
            raise RefusalError("The run is of an older format, and this site has no state of it.")
        if job.kind in ("survey", "findings", "moments"):
            return self._describe(site, settings, schema, job, client)

        experiment = self._experiment(site, settings, schema, client, job.code)
        workload, checksum = experiment.workload, str(experiment.workload.survey.checksum)
        consensus.counted(*workload.patients(client), settings)
        if not pinned.exists():
            files.write(pinned, checksum)
        if pinned.read_text() != checksum:
            raise RefusalError("The site's data has changed since the run began. Restore it.")
        if job.kind == "query":
            trial(workload, [client])
            return Reply(notes={"model": workload.model_checksum()})
        host = Host(experiment, job, folder, site.redact)
        if job.kind == "finish":
            self._say(
                f"Results: {results.write(site.home, job.folder, workload, host.model, client)}"
            )
            return Reply()
        if job.masked and job.kind == "train" and job.noise < 0.99 * experiment.method.multiplier:
            raise RefusalError("The server asks for less noise than this site's plan.")
        spent = self._allow(site, experiment, job, client) if job.clients else ""
        reply = host.reply()
        did, masked = "trained" if job.kind == "train" else "scored", "" if job.masked else "not "
        how = f"{did} on {reply.counts.get(client)} examples, {masked}masked{spent}"
        self._say(f"round {job.round}: {how if reply.counts else 'no part in it'}")
        return reply

    def _describe(
        self, site: Site, settings: Settings, schema: Schema | None, job: Job, client: int
    ) -> Reply:
        if job.kind == "survey":
            return Reply(notes=self.holdings(site, settings, client).model_dump())
        if job.kind == "findings":
            return Reply(notes=self.findings(site, settings, schema, client, job.code).model_dump())
        if settings.private or (job.measured and settings.scaling != "standard"):
            raise RefusalError("This site's plan lets no sums of its features leave.")
        moments = self._data(site, settings, schema, client).moments(
            job.measured, np.array(job.windows)
        )
        return Reply(
            parts=words.encode({"moments": moments}) if job.masked else {"moments": moments}
        )

    def holdings(self, site: Site, settings: Settings, client: int) -> Holdings:
        return Holdings() if settings.task else self._data(site, settings, None, client).holdings()

    def findings(
        self, site: Site, settings: Settings, schema: Schema | None, client: int, code: object
    ) -> Findings:
        if not settings.task:
            return self._data(site, settings, schema, client).findings(schema)
        workload = self._experiment(site, settings, None, client, code).workload
        return consensus.counted(*workload.patients(client), settings)

    def _allow(self, site: Site, experiment: Experiment, job: Job, client: int) -> str:
        """Raises unless the job may be done. Returns what there is to say of the budget."""
        s, (trained, held) = experiment.settings, experiment.workload.patients(client)
        scored = consensus.counted(trained, held, s).scored
        if job.kind == "evaluate" and (s.private or not scored):
            raise RefusalError(
                f"This site sends no scores of fewer than min-examples, {s.min_examples}."
            )
        if job.kind != "train":
            return ""
        share = job.work_shares[client] if s.stragglers else 1.0
        # A straggler stops early, but not before it has seen enough.
        rows = s.min_examples * int(np.bincount(trained).max()) + s.batch_size
        job.work_shares = {client: min(1.0, max(share, rows / (len(trained) * s.local_epochs)))}
        if not (steps := experiment.method.private_steps(int(trained.max()) + 1)):
            return ""
        budget = Budget.of(site.state, site.dp_budget, s.dp_delta)
        budget.charge(steps)
        return f"; epsilon {budget.spent():.3g} is spent"

    def _data(
        self, site: Site, settings: Settings, schema: Schema | None, client: int
    ) -> consensus.SiteData:
        key = _stamp(site), settings, schema, client
        return self._keep(
            "data", key, lambda: consensus.SiteData(site.data, client, settings, schema)
        )

    def _experiment(
        self, site: Site, settings: Settings, schema: Schema | None, client: int, code: object
    ) -> Experiment:
        def task(s: Settings) -> Any:
            if s.task:
                return consensus.own_task_at_site(s, site.data)
            assert schema is not None
            return self._data(site, settings, schema, client).task(s, schema)

        def load() -> Experiment:
            experiment = Experiment(settings, task)
            if settings.task:
                data = experiment.workload.all_data(client)
                experiment.workload.survey = survey(lambda _: data, 1, None)
            return experiment

        return self._keep("experiment", (_stamp(site), settings, schema, client, code), load)

    def _keep(self, name: str, key: object, make: Callable[[], T]) -> T:
        if self._kept.get(name, (None,))[0] != key:
            self._kept.pop(name, None)  # before the next takes as much memory
            self._kept[name] = key, make()
        found: T = self._kept[name][1]
        return found


def _stamp(site: Site) -> str:
    """It changes when the data does, but for files that the data only names."""
    path = Path(site.data)
    own = {site.state, site.home / "results"}
    inside = (p for p in sorted(path.rglob("*")) if p.is_file() and own.isdisjoint(p.parents))
    return folders.stamp([*inside] if path.is_dir() else [path])


def _digest(job: Job) -> bytes:
    """Of what all sites must be asked alike. Different models could tell their updates apart."""
    common = job.model_dump(
        exclude={"clients", "versions", "work_shares", "party", "packed", "config"}
    )
    told = {name: value for name, value in sorted(job.config.items()) if name != jobs.KEY}
    digest = hashlib.sha256(job.packed)
    for name, value in (("job", common), *told.items()):
        digest.update(
            hashlib.sha256(value if isinstance(value, bytes) else repr(value).encode()).digest()
        )
        digest.update(name.encode())
    return digest.digest()


def _least(job: Job, settings: Settings) -> int:
    """The least threshold: a majority of those that the plan has take part."""
    everyone = job.kind == "moments"
    cohort = cohort_size(1 if everyone else settings.fraction_train, len(job.sites))
    return 2 if job.kind == "evaluate" or settings.level == "client" else max(2, cohort // 2 + 1)
