"""The ClientApp. At a site each message starts a process, so torch is imported only for work."""

import bdb
from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.app import Context, Message
from flwr.client import Client, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from fedbloom import jobs
from fedbloom.core.wire import Config, Vector
from fedbloom.errors import RefusalError, one_line
from fedbloom.jobs import Job, Report
from fedbloom.node.site import Site
from fedbloom.privacy.fixed_point import OutOfRangeError


class _NoSumError(Exception):
    """Leaves secure aggregation with a report in place of a masked vector."""

    def __init__(self, report: Report) -> None:
        self.report = report


def _site(context: Context) -> Site | None:
    return Site.model_validate(context.node_config) if "data" in context.node_config else None


def _failure(error: Exception, site: Site | None) -> Report:
    if isinstance(error, OutOfRangeError):
        return Report(fatal=str(error), out_of_range=True)
    return Report(fatal=site.redact(error) if site else one_line(error))


def _perform(
    config: Mapping[str, Any], packed: Vector, site: Site | None, masked: bool
) -> tuple[Report, dict[str, Vector]]:
    job = Job.model_validate_json(config[jobs.KEY])
    try:
        from fedbloom.node import work

        if site:
            return work.at_site(site, job, config, packed, masked)
        return work.simulated(job, config, packed, masked)
    except Exception as error:
        if not site and (job.settings["debug"] or isinstance(error, bdb.BdbQuit)):
            raise
        return _failure(error, site), {}


class _Masked(NumPyClient):
    """What Flower's SecAgg+ mod calls for the vector that it masks."""

    def __init__(self, site: Site | None) -> None:
        self.site = site

    def fit(self, parameters: list[Vector], config: Config) -> tuple[list[Vector], int, Config]:
        report, arrays = _perform(config, parameters[0], self.site, masked=True)
        if not arrays:
            raise _NoSumError(report)
        return list(arrays.values()), 1, {jobs.KEY: report.model_dump_json()}


def _masked_client(context: Context) -> Client:
    return _Masked(_site(context)).to_client()


def _route(message: Message, context: Context, secure_aggregation: ClientAppCallable) -> Message:
    site, content = _site(context), message.content
    arrays: dict[str, Vector] = {}
    try:
        if jobs.KEY not in content:
            if any(record.get("threshold") in (0, 1) for record in content.config_records.values()):
                raise RefusalError("Secure aggregation with a threshold below 2 hides nothing.")
            return secure_aggregation(message, context)
        model = content.array_records["arrays"].get("model")
        packed = model.numpy() if model else np.zeros(0, np.uint8)
        report, arrays = _perform(content.config_records[jobs.KEY], packed, site, masked=False)
    except _NoSumError as left:
        report = left.report
    except Exception as error:
        if not site:
            raise
        report = _failure(error, site)  # Flower would send the server its whole text
    return Message(jobs.content(report, arrays), reply_to=message)


app = ClientApp(_masked_client, mods=[_route, secaggplus_mod])
