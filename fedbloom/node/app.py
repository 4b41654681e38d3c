"""The ClientApp. At a site each message starts a process, so torch is imported only for work."""

import bdb
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flwr.app import Context, Message
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp

from fedbloom import jobs
from fedbloom.core.replies import Reply
from fedbloom.core.wire import Config, Vector
from fedbloom.errors import OutOfRangeError, RefusalError, one_line
from fedbloom.node.site import Site

if TYPE_CHECKING:
    from fedbloom.experiment import Experiment


class _NoSumError(Exception):
    """Leaves secure aggregation with a reply in place of a masked vector."""


class Node:
    """In a simulation it loads its run's experiment once, unless it is given one."""

    def __init__(self, experiment: "Experiment | None" = None) -> None:
        self.experiment = experiment
        mods: list[Any] = [self._route, secaggplus_mod]
        self.app = ClientApp(lambda context: _Masked(self, _site(context)).to_client(), mods)

    def __reduce__(self) -> str:
        """Flower pickles the app along with each message. A copy would load the run each time."""
        return "_NODE"

    def perform(self, job: jobs.Job, site: Site | None) -> Reply:
        try:
            from fedbloom.node import worker

            if site:
                return worker.at_site(site, job)
            self.experiment = self.experiment or worker.load(job)
            return worker.simulated(self.experiment, job)
        except Exception as error:
            if not site and (job.settings["debug"] or isinstance(error, bdb.BdbQuit)):
                raise
            return _failure(error, site)

    def _route(self, message: Message, context: Context, mask: Callable[..., Message]) -> Message:
        site, content = _site(context), message.content
        try:
            if jobs.KEY not in content:
                if any(r.get("threshold") in (0, 1) for r in content.config_records.values()):
                    raise RefusalError("Secure aggregation with a threshold below 2 hides nothing.")
                return mask(message, context)
            packed = content.array_records["arrays"]["model"].numpy()
            reply = self.perform(jobs.job_in(content.config_records[jobs.KEY], packed, False), site)
        except _NoSumError as left:
            (reply,) = left.args
        except Exception as error:
            if not site:
                raise
            reply = _failure(error, site)  # Flower would send the server its whole text
        return Message(jobs.content(reply, jobs.record(reply.parts), {}), reply_to=message)


class _Masked(NumPyClient):
    """What Flower's SecAgg+ mod calls for the vector that it masks."""

    def __init__(self, node: Node, site: Site | None) -> None:
        self.node, self.site = node, site

    def fit(self, parameters: list[Vector], config: Config) -> tuple[list[Vector], int, Config]:
        reply = self.node.perform(jobs.job_in(config, parameters[0], masked=True), self.site)
        if not reply.parts:
            raise _NoSumError(reply)
        return list(reply.parts.values()), 1, {jobs.KEY: jobs.encode(reply)}


def _site(context: Context) -> Site | None:
    return Site.model_validate(context.node_config) if "data" in context.node_config else None


def _failure(error: Exception, site: Site | None) -> Reply:
    cause = site.redact(error) if site else one_line(error)
    return Reply(notes={"out-of-range" if isinstance(error, OutOfRangeError) else "fatal": cause})


_NODE = Node()  # for the processes that Flower starts, each of which serves one run
app = _NODE.app
