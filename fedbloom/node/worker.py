"""Does what a job asks, on a simulated node."""

import sys
from pathlib import Path

from fedbloom import handover
from fedbloom.core.replies import Reply
from fedbloom.errors import RunFolderError, one_line
from fedbloom.experiment import Experiment
from fedbloom.jobs import Job
from fedbloom.node.host import Host
from fedbloom.settings import Settings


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
