"""`fedbloom deploy status`: who is online, and how far the run is."""

import json
from contextlib import suppress
from pathlib import Path

import psutil

from fedbloom import files
from fedbloom.deploy.kit import ServerFile
from fedbloom.runs.folder import RunFolder
from fedbloom.runs.progress import Event, Listener, headline

_FILE = "status.json"


def keeping(home: Path, folder: RunFolder, listener: Listener) -> Listener:
    """A listener that also keeps the file up to date from which the status is told."""
    me = psutil.Process()
    state = {"run": str(folder.path), "pid": me.pid, "since": me.create_time(), "sites": {}}

    def listen(event: Event) -> None:
        if "sites" in event:
            files.write(home / _FILE, json.dumps(state | {"sites": event["sites"]}))
        listener(event)

    listen({"sites": {}})
    return listen


def lines(home: Path) -> list[str]:
    server, state, running = ServerFile.read(home), {}, False
    with suppress(OSError, ValueError, psutil.Error):
        state = json.loads((home / _FILE).read_bytes())
        process = psutil.Process(state["pid"])
        alive = process.status() != psutil.STATUS_ZOMBIE
        running = alive and abs(process.create_time() - state["since"]) < 2
    said = [
        f"The server is running at {server.address}." if running else "The server is not running."
    ]
    for name in server.sites:
        how = state["sites"].get(name, "offline") if running else "not connected"
        said.append(
            f"  {name}: {how if (home / f'sites/{name}.pub').exists() else 'has no key yet'}"
        )
    return [*said, _progress(RunFolder(Path(state.get("run", home / "run"))))]


def _progress(folder: RunFolder) -> str:
    if not (folder.path / "config.toml").exists():
        return "No run has begun."
    history = folder.history() if (folder.path / "metrics.csv").exists() else []
    text = f"{folder.path}: {len(history)} of {folder.settings().num_server_rounds} rounds"
    if ended := folder.summary():
        text += f", {ended['status']}"
    return f"{text}. {headline(history[-1])}".strip() if history else f"{text}."
