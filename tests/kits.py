"""Runs a kit's own files in one process: the real server and sites, without the network."""

import copy
import json
from pathlib import Path

import tomli_w
import torch

from fedbloom.config import anchored, read_toml, to_toml
from fedbloom.deploy import keys
from fedbloom.deploy.kit import ServerFile, SiteFile
from fedbloom.engines.local import LocalGrid
from fedbloom.method import method_for
from fedbloom.node.station import Station
from fedbloom.runs.folder import RunFolder
from fedbloom.server import rounds, sites


class Recorded(LocalGrid):
    """Keeps all that the server receives. `tamper` may change a message, or lose its reply."""

    def __init__(self, stations, tamper):
        super().__init__(self.route, len(stations))
        self.stations = dict(zip(self.contexts, stations, strict=True))
        self.replies, self.tamper = [], tamper

    def route(self, message, context):
        self.tamper(message)
        reply = self.stations[context.node_id].app(message, context)
        self.replies.append(copy.deepcopy(reply))
        return reply


def station(name, say=lambda _: None):
    home = Path("kit", name).absolute()
    return Station(lambda: SiteFile.read(home).site(home), say)


def deploy(listener=lambda _: None, offline=(), folder=None, tamper=lambda _: None, **changes):
    """Runs the kit in ./kit, and returns the model and every reply that the server got."""
    home = Path("kit/server").absolute()
    server = ServerFile.read(home)
    values = read_toml(home / "config.toml") | {k.replace("_", "-"): v for k, v in changes.items()}
    settings = method_for(server.settings(anchored(values, Path.cwd()))).settings
    if not folder:
        folder = RunFolder.create(settings, home)
        folder.write("config.toml", to_toml(settings.replace(out=""), folder.path))
    grid = Recorded([*map(station, server.sites)], tamper)
    members = {
        name: sites.Member(node, keys.public(home / f"sites/{name}.pub"))
        for name, node in zip(server.sites, grid.contexts, strict=True)
    }
    for name in offline:
        del grid.contexts[members[name].node]
    rounds.at_sites(folder, grid, listener, members)
    return torch.load(folder.path / "model.pt"), grid.replies


def edit(pattern, **changes):
    """Changes keys in the kit's TOML files."""
    for path in Path("kit").glob(pattern):
        named = {name.replace("_", "-"): value for name, value in changes.items()}
        path.write_text(tomli_w.dumps(read_toml(path) | named))


def sent(name):
    return [*map(json.loads, Path("kit", name, "state/sent.jsonl").read_text().splitlines())]
