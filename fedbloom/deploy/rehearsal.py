"""Runs a whole kit on this machine, over loopback, on a copy that is removed afterwards."""

import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import tomli_w

from fedbloom.config import anchored, read_toml
from fedbloom.deploy import keys, server
from fedbloom.deploy.kit import ServerFile, SiteFile, introduce_sites
from fedbloom.engines.guard import guarded
from fedbloom.engines.superlink import free_port
from fedbloom.errors import FedbloomError, SettingsError
from fedbloom.runs.progress import Listener
from fedbloom.settings import by_name


def rehearse(kit: Path, given: Mapping[str, Any], listener: Listener) -> None:
    """Two rounds, unless `given` says otherwise. Only a run with its own `out` is kept."""
    with tempfile.TemporaryDirectory(prefix="fedbloom-rehearsal-") as name, ExitStack() as stack:
        copy = Path(name)
        names = _copy_for_loopback(kit, copy, {"num-server-rounds": 2, **given})
        for site in names:
            command = [sys.executable, "-m", "fedbloom", "deploy", "start", str(copy / site)]
            stack.enter_context(guarded(command, os.environ, copy / f"{site}.log"))
        values = anchored(read_toml(kit / "server/config.toml"), kit / "server")
        values |= {"num-server-rounds": 2, "node-timeout": 180, "out": str(copy / "run"), **given}
        try:
            server.start(copy / "server", values, listener)
        except FedbloomError as error:
            error.__notes__ = []
            for site in names:  # here the sites' logs are at hand
                if (log := copy / site / "state/site.log").exists():
                    error.add_note(f"{site}'s log:\n{log.read_text('utf-8').strip()[-2000:]}")
            raise
    kept = "" if given.get("out") else " Its run folder is removed; --out keeps one."
    listener({"note": f"The rehearsal worked.{kept}"})


def _copy_for_loopback(kit: Path, copy: Path, given: Mapping[str, Any]) -> list[str]:
    local = {"host": "127.0.0.1", "port": free_port()}
    file = ServerFile.read(kit / "server")
    for name in ["server", *file.sites]:
        (copy / name).mkdir()
        for pattern in ("*.py", "*.toml", "*.crt", "*.pem", "*.key"):
            for path in (kit / name).glob(pattern):
                shutil.copy(path, copy / name)
    file.model_copy(update=local | {"listen": "127.0.0.1"}).write(copy / "server")
    (copy / "server/sites").mkdir()
    for name in file.sites:
        site = SiteFile.read(kit / name)
        data = site.site(kit / name).data
        if not Path(data).exists():
            raise SettingsError(f"There is no {data}. Set data in {kit / name / site.FILE}.")
        own = anchored(site.settings, kit / name)
        site.model_copy(update=local | {"data": data, "settings": own}).write(copy / name)
        (copy / name / "node.key").unlink(missing_ok=True)  # a site may keep its key to itself
        shutil.copy(keys.make_site_key(copy / name, name), copy / "server/sites")
        plan = by_name(read_toml(copy / name / "config.toml")) | by_name(given)
        (copy / name / "config.toml").write_text(tomli_w.dumps(plan), "utf-8")
    introduce_sites(copy / "server", file)
    return file.sites
