"""The ClientApp."""

import bdb
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedbloom import handover, jobs
from fedbloom.algorithms import strategy_for
from fedbloom.errors import RunFolderError, one_line
from fedbloom.jobs import Job, Report
from fedbloom.node.host import Host
from fedbloom.settings import Settings
from fedbloom.tasks import workload
from fedbloom.wire import Vector

app = ClientApp()


@app.query()
@app.train()
@app.evaluate()
def answer(message: Message, context: Context) -> Message:
    config = dict(message.content.config_records[jobs.KEY])
    job = Job.model_validate_json(str(config.pop(jobs.KEY)))
    arrays: dict[str, Vector] = {}
    try:
        handover.receive()
        loaded = workload.load(Settings.parse(job.settings))
        if job.kind == "query":
            strategy_for(loaded.settings)
            loaded.warm_up()
            if not Path(job.folder, "config.toml").exists():
                raise RunFolderError(
                    f"The run folder {job.folder} is missing here: simulated nodes keep their "
                    "clients' state in it, so it must be on storage that they share."
                )
            report = Report(model_checksum=loaded.model_checksum())
        else:
            packed = message.content.array_records["arrays"]["model"].numpy()
            host = Host(loaded, job, packed, Path(job.folder, "checkpoint", "clients"))
            arrays = host.train(config) if job.kind == "train" else host.evaluate()
            report = host.report
    except Exception as error:
        if job.settings["debug"] or isinstance(error, bdb.BdbQuit):
            raise
        report = Report(fatal=one_line(error))
    return Message(jobs.content(report, arrays), reply_to=message)
