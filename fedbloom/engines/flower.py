"""The flower engine: drives `flwr run` through a private SuperLink, and restarts it if it dies."""

import importlib.util
import json
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import cloudpickle
import psutil

from fedbloom import errors, handover, references
from fedbloom.engines import bundle, superlink
from fedbloom.engines.guard import guarded
from fedbloom.errors import EngineError, SettingsError, one_line
from fedbloom.runs.folder import RunFolder
from fedbloom.runs.progress import Listener
from fedbloom.settings import Settings

RESTARTS = 3


def check_installed() -> None:
    if not importlib.util.find_spec("ray"):
        raise SettingsError(
            "Flower's engine needs Ray, which is not installed: use --engine local."
        )


def run(folder: RunFolder, listener: Listener) -> None:
    for restart in range(1, RESTARTS + 1):
        try:
            return _attempt(folder, listener)
        except EngineError as error:
            text = f"{error}\nRestarting the engine from the checkpoint ({restart} of {RESTARTS})."
            listener({"note": text})
            folder.log(text)
    return _attempt(folder, listener)


def follow(events: Path, alive: Callable[[], bool], log: Path, listener: Listener) -> None:
    """Pass the ServerApp's events on until it ends, and raise what it raised."""
    server: list[int] = []
    with events.open("rb") as file:
        while True:
            running = alive() and all(map(psutil.pid_exists, server))
            while (line := file.readline()).endswith(b"\n"):
                event = json.loads(line)
                if "error" in event:
                    raise getattr(errors, event["kind"], errors.FedbloomError)(event["error"])
                server += [event["pid"]] if "pid" in event else []
                listener(event)
                if "summary" in event:
                    return
            file.seek(-len(line), os.SEEK_CUR)
            if not running:
                raise EngineError(f"Flower's engine stopped. {superlink.tail(log)}")
            time.sleep(0.05)


def _attempt(folder: RunFolder, listener: Listener) -> None:
    try:
        objects = cloudpickle.dumps(references.GIVEN)
    except Exception as error:
        raise SettingsError(
            f"An object given to simulate() cannot be sent to Flower's workers ({one_line(error)})."
            " Put it in a module, and give it as 'module:attr'."
        ) from error
    scratch, log = superlink.new_scratch(), folder.path / "engine.log"
    (scratch / "objects").write_bytes(objects)
    (scratch / "events").touch()
    bundle.write_app(scratch / "app", {"resume": str(folder.path)})
    extra = {
        handover.EVENTS: str(scratch / "events"),
        handover.OBJECTS: str(scratch / "objects"),
    }
    command = ["flwr", "run", str(scratch / "app"), "--stream"]
    command += ["--federation-config", _resources(folder.settings())]
    with (
        superlink.private(scratch, scratch / "superlink.log", extra) as link,
        guarded(command, link.env, log) as stream,
    ):
        processes: list[subprocess.Popen[bytes]] = [link.process, stream]
        follow(scratch / "events", lambda: all(p.poll() is None for p in processes), log, listener)


def _resources(settings: Settings) -> str:
    """A node, and a worker, for each core that the cohort can keep busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cohort = round(max(settings.fraction_train, settings.fraction_evaluate) * settings.num_clients)
    workers = max(1, min((cores or 1) // settings.threads, cohort))
    nodes = settings.nodes(workers)
    return f"num-supernodes={nodes} init-args-num-cpus={workers} client-resources-num-cpus=1"
