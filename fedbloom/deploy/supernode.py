"""Runs a site: Flower's SuperNode carries its messages, and this process answers them.

The SuperNode is started so that it runs no bundle. A secret keeps the machine's other users from
its API on loopback.
"""

import os
import secrets
import sys
import time
from pathlib import Path

from filelock import FileLock, Timeout

from fedbloom import flower_private
from fedbloom.deploy import checks
from fedbloom.deploy.checks import Say, UnreachableError
from fedbloom.deploy.kit import SiteFile
from fedbloom.engines import superlink
from fedbloom.engines.guard import guarded
from fedbloom.errors import SettingsError
from fedbloom.node.station import Station


def start(home: Path, say: Say) -> None:
    """Runs until it is interrupted, and joins again whenever the server comes back."""
    file = SiteFile.read(home)
    if not Path((site := file.site(home)).data).exists():
        raise SettingsError(f"There is no {site.data}. Set data in {home / file.FILE}.")
    sys.path.append(str(home))  # for the kit's own modules
    station = Station(lambda: SiteFile.read(home).site(home), say)
    try:
        with FileLock(site.state / "node.lock", timeout=10):
            while True:
                _wait_for_server(home, file, say)
                say(f"{file.name} joins {file.address}. Its logs are in {site.state}.")
                _serve(home, file, station)
                say("The node has stopped: the server restarted, or still takes it for connected.")
                time.sleep(2)
    except Timeout:
        raise SettingsError(f"{file.name}'s node is running already.") from None


def _wait_for_server(home: Path, file: SiteFile, say: Say) -> None:
    told = False
    while True:
        try:
            checks.server(home, file)
            return
        except UnreachableError as error:
            if not told:
                say(f"{error} Trying again until it answers.")
            told = True
            time.sleep(1)


def _serve(home: Path, file: SiteFile, station: Station) -> None:
    scratch, port, state = superlink.new_scratch(), superlink.free_port(), home / "state"
    (scratch / "secret").write_bytes(secret := secrets.token_bytes(32))
    command = [sys.executable, "-P", "-m", flower_private.__name__, "supernode"]
    command += ["--superlink", file.address, f"--port={port}", "--isolation=process"]
    command += [f"--superexec-auth-secret-file={scratch / 'secret'}"]
    command += [f"--root-certificates={home / 'ca.crt'}"]
    command += [f"--auth-supernode-private-key={home / 'node.key'}"]
    env = superlink.environment(state / "flwr")
    os.environ["no_proxy"] = env["no_proxy"]  # for this process's own requests to it
    # Given time to sign off, the node can join again at once; killed, only after a minute.
    with guarded(command, env, state / "node.log", str(scratch), farewell=5) as node:
        tasks = flower_private.Tasks(port, secret)
        tasks.serve(station.app, lambda: node.poll() is None)
