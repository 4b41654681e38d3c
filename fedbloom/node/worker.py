"""Does what a job asks: on a simulated node, or at a site."""

import sys
from functools import partial
from pathlib import Path

import numpy as np

from fedbloom import files, handover
from fedbloom.core.replies import Reply
from fedbloom.data.holdings import Holdings
from fedbloom.data.schema import Schema
from fedbloom.errors import RefusalError, RunFolderError, one_line
from fedbloom.experiment import Experiment
from fedbloom.jobs import Job
from fedbloom.node.host import Host
from fedbloom.node.site import Site
from fedbloom.privacy import masks
from fedbloom.settings import Settings
from fedbloom.tasks import consensus
from fedbloom.tasks.survey import survey
from fedbloom.tasks.trial import trial

_BEFORE_ROUND_1 = ("survey", "findings", "moments", "query")


def load(job: Job) -> Experiment:
    # Ray puts the directory of the first `flwr run` in front, whose task.py may be another app's.
    sys.path[:] = job.import_path + [path for path in sys.path if path not in job.import_path]
    if not Path(job.folder, "config.toml").exists():
        raise RunFolderError(
            f"The run folder {job.folder} is missing here: simulated nodes keep their clients' "
            "state in it, so it must be on storage that they share."
        )
    settings = Settings.parse(job.settings | handover.receive().get("objects", {}))
    return Experiment.of_run(settings, Path(job.folder))


def simulated(experiment: Experiment, job: Job) -> Reply:
    if job.kind == "query":
        experiment.workload.warm_up()
        return Reply(notes={"model": experiment.workload.model_checksum()})
    states = Path(job.folder, "checkpoint", "clients")
    return Host(experiment, job, states, one_line).reply()


def at_site(site: Site, job: Job) -> Reply:
    settings, folder = site.settings(job.settings), site.folder(job)
    bare = job.kind in ("train", "moments") or not settings.secure_aggregation
    if site.require_secure_aggregation and bare and not job.masked:
        raise RefusalError("This site insists on secure-aggregation, and sends nothing unmasked.")
    if job.clients not in ([], [site.client_id]):
        raise RefusalError(f"This site is client {site.client_id}: its folder is from another kit.")
    schema = Schema.model_validate(job.data_schema) if job.data_schema else None
    pinned = folder / "data-checksum"  # it stays at the site
    # Format 1 lets identifiers be features, so it is only for a run that has begun with it.
    if schema and schema.format == 1 and (job.kind in _BEFORE_ROUND_1 or not pinned.exists()):
        raise RefusalError("The run is of an older format, and this site has no state of it.")
    if job.kind == "survey":
        return Reply(notes=holdings(site, settings).model_dump())
    if job.kind == "findings" and schema:
        data = consensus.SiteData(site.data, site.client_id, settings, schema)
        return Reply(notes=data.findings(schema).model_dump())
    if job.kind == "moments":
        data = consensus.SiteData(site.data, site.client_id, settings, schema)
        moments = data.moments(job.measured, np.array(job.windows))
        return Reply(parts={"moments": masks.to_digits(moments) if job.masked else moments})

    experiment = _experiment(site, settings, schema)
    workload = experiment.workload
    if job.kind == "query":
        trial(workload, [site.client_id])
        files.write(pinned, str(workload.survey.checksum))
        return Reply(notes={"model": workload.model_checksum()})
    if pinned.exists() and pinned.read_text() != str(workload.survey.checksum):
        raise RefusalError("The site's data has changed since the run began. Restore it.")
    return Host(experiment, job, folder, site.redact).reply()


def holdings(site: Site, settings: Settings) -> Holdings:
    if not settings.task:
        return consensus.SiteData(site.data, site.client_id, settings, None).holdings()
    return Holdings(count=_experiment(site, settings, None).workload.survey.sizes[0])


def _experiment(site: Site, settings: Settings, schema: Schema | None) -> Experiment:
    task = partial(consensus.task_at_site, schema=schema, path=site.data, client=site.client_id)
    experiment = Experiment(settings, task)
    if settings.task:
        data = experiment.workload.all_data(site.client_id)
        experiment.workload.survey = survey(lambda _: data, 1, None)
    return experiment
