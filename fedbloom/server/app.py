"""The ServerApp."""

import os
import traceback
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedbloom import handover
from fedbloom.config import anchored
from fedbloom.errors import EngineError, FedbloomError
from fedbloom.experiment import Experiment
from fedbloom.runs import progress
from fedbloom.server import rounds
from fedbloom.server.nodes import Nodes
from fedbloom.server.preparation import prepared

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    if scratch := os.environ.get(handover.FOLDER):
        _for_caller(grid, progress.to_file(Path(scratch, "events")))
        return
    handover.receive()
    # A resumed run has its own settings: only what this command says can differ from them.
    given = context.run_config
    if given.get("resume"):
        given = {**grid.run.override_config, "resume": given["resume"]}
    try:
        with prepared(anchored(given, None), Path.home() / "fedbloom-runs") as (folder, experiment):
            try:
                nodes = Nodes(grid, experiment.settings, str(folder.path))
                rounds.simulated(folder, experiment, nodes, progress.Display())
            except EngineError as error:
                raise EngineError(f"{error} Continue with: {folder.resume_command}") from None
    except FedbloomError as error:
        print(f"Error: {error}", flush=True)  # Flower buries it under a traceback
        raise type(error)(str(error)) from None


def _for_caller(grid: Grid, listener: progress.Listener) -> None:
    """fedbloom's own command has prepared the folder, and shows the progress."""
    listener({"pid": os.getpid()})
    try:
        things = handover.receive()
        folder = things["folder"]
        if "sites" in things:
            rounds.at_sites(folder, grid, listener, things["sites"])
        else:
            settings = folder.settings().replace(**things["objects"])
            experiment = Experiment.tried(settings, folder.path)
            nodes = Nodes(grid, experiment.settings, str(folder.path))
            rounds.simulated(folder, experiment, nodes, listener)
    except FedbloomError as error:
        listener({"error": str(error), "kind": type(error).__name__})
    except Exception:  # noqa: BLE001
        listener({"error": traceback.format_exc(), "kind": FedbloomError.__name__})
