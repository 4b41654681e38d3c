"""Does what a job asks: on a simulated node, or at a site."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedbloom import handover
from fedbloom.algorithms import strategy_for
from fedbloom.core.wire import Vector
from fedbloom.data import own
from fedbloom.data.examples import Schema
from fedbloom.errors import RefusalError, RunFolderError, one_line
from fedbloom.jobs import Job, Report
from fedbloom.node.host import Host
from fedbloom.node.site import Site
from fedbloom.privacy import fixed_point
from fedbloom.settings import Settings
from fedbloom.tasks import consensus, workload
from fedbloom.tasks.survey import survey
from fedbloom.tasks.trial import trial
from fedbloom.tasks.workload import Workload

Outcome = tuple[Report, dict[str, Vector]]


def simulated(job: Job, config: Mapping[str, Any], packed: Vector, masked: bool) -> Outcome:
    # Ray puts the directory of the first `flwr run` in front, whose task.py may be another app's.
    if sys.path[: len(job.import_path)] != job.import_path:
        sys.path[:] = job.import_path + [path for path in sys.path if path not in job.import_path]
    handover.receive()
    loaded = workload.load(Settings.parse(job.settings))
    if job.kind != "query":
        states = Path(job.folder, "checkpoint", "clients")
        return _host(Host(loaded, job, packed, states, one_line), config, masked)
    strategy_for(loaded.settings)
    loaded.warm_up()
    if not Path(job.folder, "config.toml").exists():
        raise RunFolderError(
            f"The run folder {job.folder} is missing here: simulated nodes keep their clients' "
            "state in it, so it must be on storage that they share."
        )
    return Report(model_checksum=loaded.model_checksum()), {}


def at_site(
    site: Site, job: Job, config: Mapping[str, Any], packed: Vector, masked: bool
) -> Outcome:
    settings, folder = site.settings(job.settings), site.folder(job)
    if site.require_secure_aggregation and not (
        masked or (settings.secure_aggregation and job.kind not in ("train", "moments"))
    ):
        raise RefusalError("This site insists on secure-aggregation, and sends nothing unmasked.")
    if job.clients not in ([], [site.client_id]):
        raise RefusalError(f"This site is client {site.client_id}: its folder is from another kit.")
    schema = Schema.model_validate(job.data_schema) if job.data_schema else None
    if job.kind == "survey":
        return Report(holdings=holdings(site, settings).model_dump()), {}
    if job.kind == "moments":
        moments = own.moments(consensus.read(site.data, settings, schema)[1])
        return Report(), {"moments": fixed_point.to_digits(moments) if masked else moments}

    loaded = site_workload(site, settings, schema)
    pinned, found = folder / "data-checksum", str(loaded.survey.checksum)  # it stays at the site
    if job.kind == "query":
        strategy_for(settings)
        trial(loaded, [site.client_id])
        pinned.write_text(found)
        return Report(model_checksum=loaded.model_checksum()), {}
    if pinned.exists() and pinned.read_text() != found:
        raise RefusalError("The site's data has changed since the run began. Restore it.")
    return _host(Host(loaded, job, packed, folder, site.redact), config, masked)


def holdings(site: Site, settings: Settings) -> consensus.Holdings:
    if not settings.task:
        return consensus.read(site.data, settings, None)[0]
    return consensus.Holdings(count=site_workload(site, settings, None).survey.sizes[0])


def site_workload(site: Site, settings: Settings, schema: Schema | None) -> Workload:
    loaded = Workload(consensus.task_at_site(settings, schema, site.data))
    if settings.task:
        data = loaded.all_data(site.client_id)
        loaded.survey = survey(lambda _: data, 1, None)
    return loaded


def _host(host: Host, config: Mapping[str, Any], masked: bool) -> Outcome:
    if host.job.kind == "evaluate":
        return host.report, host.evaluate()
    parts = host.train(config)
    if not masked:
        return host.report, parts
    # A node with nothing to add leaves, so that the threshold counts real contributions. Under
    # differential privacy it stays, since who takes part must not depend on others.
    if not parts and not host.settings.private:
        return host.report, {}
    job = host.job
    limits = fixed_point.ranges(
        host.part_sizes, host.model, host.layout, host.settings, job.largest_weight, job.most_steps
    )
    return host.report, {"sum": fixed_point.encode(parts, host.report.scale, limits)}
