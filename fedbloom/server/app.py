"""The ServerApp."""

import json
import os
import traceback
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedbloom import handover
from fedbloom.config import anchored
from fedbloom.errors import EngineError, FedbloomError
from fedbloom.runs import progress
from fedbloom.runs.folder import RunFolder
from fedbloom.server import experiment
from fedbloom.server.preparation import prepared

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    if events := os.environ.get(handover.EVENTS):
        _for_caller(grid, RunFolder(Path(str(context.run_config["resume"]))), Path(events))
        return
    # A resumed run has its own settings: only what this command says can differ from them.
    given = context.run_config
    if given.get("resume"):
        given = {**grid.run.override_config, "resume": given["resume"]}
    try:
        with prepared(anchored(given, None), Path.home() / "fedbloom-runs") as folder:
            try:
                experiment.run(folder, grid, progress.Display())
            except EngineError as error:
                raise EngineError(f"{error} Continue with: {folder.resume_command}") from None
    except FedbloomError as error:
        print(f"Error: {error}", flush=True)  # Flower buries it under a traceback
        raise type(error)(str(error)) from None


def _for_caller(grid: Grid, folder: RunFolder, events: Path) -> None:
    """fedbloom's own command has prepared the folder, and shows the progress."""
    listener = progress.to_file(events)
    listener({"pid": os.getpid()})
    try:
        if sites := os.environ.get(handover.SITES):
            experiment.run_at_sites(folder, grid, listener, json.loads(Path(sites).read_text()))
        else:
            experiment.run(folder, grid, listener)
    except FedbloomError as error:
        listener({"error": str(error), "kind": type(error).__name__})
    except Exception:  # noqa: BLE001
        listener({"error": traceback.format_exc(), "kind": FedbloomError.__name__})
