"""The ClientApp of a simulation. It imports torch only once there is work."""

import bdb
from collections.abc import Callable
from typing import TYPE_CHECKING

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedbloom import jobs
from fedbloom.core.replies import Reply
from fedbloom.errors import OutOfRangeError, one_line
from fedbloom.node import masking
from fedbloom.privacy.masks import Party, Step

if TYPE_CHECKING:
    from fedbloom.experiment import Experiment


class Node:
    """It loads its run's experiment once, unless it is given one."""

    def __init__(self, experiment: "Experiment | None" = None) -> None:
        self.experiment, self.app = experiment, app_of(self.answer)

    def __reduce__(self) -> str:
        """Flower pickles the app along with each message. A copy would load the run each time."""
        return "_NODE"

    def answer(self, message: Message, context: Context) -> Message:
        job = jobs.job_in(message)
        if job.kind == "masks":
            return jobs.answer(message, masking.go_on(Step.of(job.step), context, None))
        reply = self.perform(job)
        if job.party is not None and reply.parts:
            party = Party.new(job.party, b"", 2, reply.notes.get("noise", 0.0))
            reply = masking.begin(party, reply, context, None)
        return jobs.answer(message, reply)

    def perform(self, job: jobs.Job) -> Reply:
        try:
            from fedbloom.node import worker

            self.experiment = self.experiment or worker.load(job)
            return worker.simulated(self.experiment, job)
        except Exception as error:
            if job.settings["debug"] or isinstance(error, bdb.BdbQuit):
                raise
            return failure(error, one_line(error))


def app_of(answer: Callable[[Message, Context], Message]) -> ClientApp:
    made = ClientApp()
    for register in (made.train, made.evaluate, made.query):
        register()(answer)
    return made


def failure(error: Exception, cause: str) -> Reply:
    return Reply(notes={"out-of-range" if isinstance(error, OutOfRangeError) else "fatal": cause})


_NODE = Node()  # for the processes that Flower starts, each of which serves one run
app = _NODE.app
