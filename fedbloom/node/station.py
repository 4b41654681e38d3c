"""The ClientApp of a real site. It stays in the site's process, and keeps its data loaded."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from flwr.app import Context, Message, RecordDict

from fedbloom import jobs
from fedbloom.core.replies import Reply
from fedbloom.data import folders, labels
from fedbloom.data.schema import Schema
from fedbloom.errors import RefusalError
from fedbloom.isolation import isolated
from fedbloom.jobs import Job
from fedbloom.node import journal, masking, results, terms
from fedbloom.node.app import app_of, failure
from fedbloom.node.host import Host
from fedbloom.node.identity import SiteIdentity
from fedbloom.node.loaded import Loaded
from fedbloom.node.plan import Asked, Plan
from fedbloom.node.site import Site
from fedbloom.privacy import words
from fedbloom.privacy.budget import Budget
from fedbloom.privacy.masks import Party, Step
from fedbloom.tasks.trial import trial


class Station:
    def __init__(self, site: Callable[[], Site], say: Callable[[str], None]) -> None:
        """The site is read anew for each job, as is its plan."""
        self._read, self._site, self._say, self.app = site, site(), say, app_of(self.answer)
        self._context = Context(0, 0, {}, RecordDict(), {})  # keys never reach Flower's own
        self._masking: tuple[Job, SiteIdentity | None] = Job(kind="masks"), None
        self._loaded: Loaded | None = None

    def answer(self, message: Message, _: Context) -> Message:
        work = Job(kind="greet")
        stage: str = ""
        try:
            work = job = jobs.job_in(message)
            if job.kind == "masks":
                (work, identity), step = self._masking, Step.of(job.step)
                reply, stage = masking.go_on(step, self._context, identity), step.stage
            else:
                self._site = self._read()
                with isolated():
                    reply = self._perform(self._site, job)
                stage = "keys" if "masks" in reply.notes else ""
        except Exception as error:  # noqa: BLE001 - Flower would send the server its whole text
            reply = failure(error, self._site.redact(error))
        journal.record(self._site.state / "sent.jsonl", work, stage, reply)  # or it does not leave
        return jobs.answer(message, reply)

    def _perform(self, site: Site, job: Job) -> Reply:
        if not re.fullmatch(r"[0-9a-f]{16}", job.folder):
            raise RefusalError("This node is a site, but the run is a simulation.")
        settings = Plan(site).admit(Asked(settings=job.settings, code=job.code, sites=job.sites))
        client = (names := labels.ordered(job.sites)).index(site.name)
        terms.check_job(job, client, settings)
        if job.kind == "greet":
            self._say(f"The run {job.folder} agrees with this site's plan.")
            return Reply()
        schema = Schema.model_validate(job.data_schema) if job.data_schema else None
        (folder := site.state / job.folder).mkdir(exist_ok=True)
        terms.check_schema(job, schema, settings, folder)
        loaded = Loaded(site, settings, client, schema, (job.folder, job.code, _stamp(site)))
        if self._loaded is None or self._loaded != loaded:
            self._loaded = loaded
        reply = self._work(self._loaded, job, folder)
        if not (job.masked and reply.parts):
            return reply
        identity = SiteIdentity(site.home / "node.key", [job.sites[name] for name in names])
        self._masking = job.model_copy(update={"packed": None, "config": None}), identity
        least, noise = terms.least_threshold(job, settings), reply.notes.get("noise", 0)
        party = Party.new(client, terms.digest(job), least, noise)
        return masking.begin(party, reply, self._context, identity)

    def _work(self, loaded: Loaded, job: Job, folder: Path) -> Reply:
        if job.kind == "survey":
            return Reply(notes=loaded.holdings().model_dump())
        if job.kind == "findings":
            return Reply(notes=loaded.findings().model_dump())
        if job.kind == "moments":
            sums = {"moments": loaded.data.moments(job.measured, np.array(job.windows))}
            return Reply(parts=words.encode(sums) if job.masked else sums)

        workload = loaded.experiment.workload
        scored = loaded.counts.validated if job.validating else loaded.counts.scored
        terms.pin(folder, workload.survey.checksum)
        if job.kind == "query":
            loaded.check_budget(loaded.counts.patients)
            trial(workload, [loaded.client])
            loaded.experiment.check_head(loaded.client)
            return Reply(notes={"model": workload.model_checksum()})
        host = Host(loaded.experiment, job, folder, loaded.site.redact)
        if job.kind == "finish":
            self._say(f"Results: {results.write(loaded, folder, host.own_model(loaded.client))}")
            return Reply()
        if job.kind == "evaluate" and not scored:
            least = loaded.settings.min_examples
            raise RefusalError(f"This site sends no scores of fewer than min-examples, {least}.")
        budget = _pay(loaded, job) if job.kind == "train" else None
        self._tell(job, reply := host.reply(), budget)
        for scores in host.scores:
            results.remember(folder, job.round, scores)
        return reply

    def _tell(self, job: Job, reply: Reply, budget: Budget | None) -> None:
        text = "no part in it"
        if reply.counts:
            text = (
                f"{'trained' if job.kind == 'train' else 'scored'} on {sum(reply.counts.values())}"
            )
            text += " examples, masked" if job.masked else " examples, not masked"
        if budget:
            text += f"; epsilon {budget.spent():.3g} is spent"
        self._say(f"round {job.round}: {text}")


def _pay(loaded: Loaded, job: Job) -> Budget | None:
    """For a round's training, under either level of differential privacy."""
    method = loaded.experiment.method
    if job.masked and not job.noise >= 0.99 * method.multiplier:
        raise RefusalError("The server asks for less noise than this site's plan.")
    if not (steps := method.private_steps(loaded.counts.patients)):
        return None
    loaded.budget.charge(steps)
    return loaded.budget


def _stamp(site: Site) -> str:
    """It changes when the data does, but for files that the data only names."""
    path, own = Path(site.data), {site.state, site.home / "results"}
    inside = (p for p in sorted(path.rglob("*")) if p.is_file() and own.isdisjoint(p.parents))
    return folders.stamp([*inside] if path.is_dir() else [path])
