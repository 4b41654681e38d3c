"""Starts a site's SuperNode, and checks beforehand what it needs."""

import datetime
import email.utils
import http.client
import os
import ssl
import sys
import time
from collections.abc import Callable
from pathlib import Path

import tomli_w
from filelock import FileLock, Timeout

from fedbloom.config import read_toml
from fedbloom.deploy import keys, proxy
from fedbloom.deploy.kit import SiteFile, versions
from fedbloom.engines import superlink
from fedbloom.engines.guard import guarded
from fedbloom.errors import FedbloomError, SettingsError, explained

Say = Callable[[str], None]


class UnreachableError(FedbloomError):
    pass


def start(home: Path, say: Say) -> None:
    """Runs until it is interrupted, and joins again whenever the server comes back."""
    file = SiteFile.read(home)
    config, state = file.node_config(home), home / "state"
    if not Path(config["data"]).exists():
        raise SettingsError(f"There is no {config['data']}. Set data in {home / file.FILE}.")
    state.mkdir(mode=0o700, exist_ok=True)
    sys.path.append(str(home))  # for the kit's own modules
    try:
        with FileLock(state / "node.lock", timeout=10):
            (state / "node.toml").write_text(tomli_w.dumps(config), "utf-8")
            while True:
                _wait_for_server(home, file, say)
                _run_node(home, file, say)
    except Timeout:
        raise SettingsError(f"{file.name}'s node is running already.") from None


def check(home: Path, say: Say) -> bool:
    file, sound = SiteFile.read(home), True
    for what, test in (("data", _check_data), ("key", _check_key), ("server", _check_server)):
        try:
            say(f"ok   {what}: {test(home, file)}")
        except FedbloomError as error:
            say(f"FIX  {what}: {error}")
            sound = False
    return sound


def _wait_for_server(home: Path, file: SiteFile, say: Say) -> None:
    told = False
    while True:
        try:
            _check_server(home, file)
            return
        except UnreachableError as error:
            if not told:
                say(f"{error} Trying again until it answers.")
            told = True
            time.sleep(1)


def _run_node(home: Path, file: SiteFile, say: Say) -> None:
    state = home / "state"
    command = ["flower-supernode", "--superlink", file.address, f"--port={superlink.free_port()}"]
    command += [f"--root-certificates={home / 'ca.crt'}", f"--node-config={state / 'node.toml'}"]
    command += ["--auth-supernode-private-key", str(home / "node.key")]
    say(f"{file.name} joins {file.address}. Its logs are in {state}.")
    env = superlink.environment(state / "flwr")
    # Given time to sign off, the node can join again at once; killed, only after a minute.
    with guarded(command, env, state / "node.log", farewell=5) as node:
        node.wait()
    say("The node has stopped: the server restarted, or still takes it for connected.")
    time.sleep(2)


def _check_data(home: Path, file: SiteFile) -> str:
    from fedbloom.data import account
    from fedbloom.node.worker import holdings

    sys.path.append(str(home))
    site = file.site(home)
    site.state.mkdir(mode=0o700, exist_ok=True)
    settings = site.settings(read_toml(home / "config.toml"))
    with explained(FedbloomError, "The task fails"):
        held = holdings(site, settings)
    return account.of_site(held)


def _check_key(home: Path, file: SiteFile) -> str:
    path = home / "node.key"
    if not path.exists():
        raise SettingsError(f"Run `fedbloom deploy key`, and send {file.name}.pub to the server.")
    if os.name == "posix" and path.stat().st_mode & 0o077:
        raise SettingsError(f"Others can read {path}. Run `chmod 600` on it.")
    return f"fingerprint {keys.fingerprint(path)[:16]}"


def _check_server(home: Path, file: SiteFile) -> str:
    _check_key(home, file)
    trust = ssl.create_default_context(cafile=home / "ca.crt")
    connection = http.client.HTTPSConnection(file.host, file.port, timeout=10, context=trust)
    try:
        connection.request("GET", proxy.status_path(keys.fingerprint(home / "node.key")))
        response = connection.getresponse()
        told = dict(word.partition("=")[::2] for word in response.read().decode().split())
    except ssl.SSLCertVerificationError as error:
        raise SettingsError(
            f"{file.address} is not this kit's server ({error.verify_message}). Check host and "
            "port in site.toml, and that ca.crt is from the same kit."
        ) from error
    except (OSError, http.client.HTTPException) as error:
        raise UnreachableError(
            f"{file.address} does not answer ({error}). Is the server started, and its port open?"
        ) from error
    finally:
        connection.close()
    if response.status != 200 or told.get("site") != file.name:
        raise SettingsError(
            f"The server refuses this key: it is not registered for {file.name}. Send it "
            f"{file.name}.pub, and have it start again."
        )
    for package, ours in versions().items():
        if told[package] != ours:
            raise SettingsError(f"Install {package} {told[package]} like the server, not {ours}.")
    there = email.utils.parsedate_to_datetime(response.headers["Date"])
    if (skew := abs(datetime.datetime.now(datetime.UTC) - there).total_seconds()) > 30:
        raise SettingsError(f"This clock is {skew:.0f} s off the server's, so signatures may fail.")
    return f"{file.address} knows this key, and has the same versions"
