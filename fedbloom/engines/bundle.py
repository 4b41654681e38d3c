"""Writes the smallest Flower app that runs the installed fedbloom."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

_APPS = '''"""The two apps that Flower loads. They are fedbloom's own."""

from flwr.serverapp import ServerApp

import fedbloom.node.app

client = fedbloom.node.app.app
server = ServerApp()


@server.main()
def main(grid, context):
    import fedbloom.server.app  # not at the top, as a node needs none of it

    fedbloom.server.app.main(grid, context)
'''


def write_app(folder: Path, config: Mapping[str, Any], name: str = "fedbloom-run") -> None:
    """It lists no dependencies: Flower would install them again for each run."""
    app = {
        "publisher": "fedbloom",
        "fab-include": ["**/*.py"],
        "components": {"serverapp": "flower_apps:server", "clientapp": "flower_apps:client"},
        "config": dict(config),
    }
    project = {
        "name": name,
        "version": "0.1.0",
        "description": "Federated learning with fedbloom",
        "license": "Apache-2.0",
        "requires-python": ">=3.11",
        "dependencies": [],
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "flower_apps.py").write_text(_APPS)
    text = tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
    (folder / "pyproject.toml").write_text(text, encoding="utf-8")
