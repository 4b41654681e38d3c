"""Starts the server's side of a kit, and follows its run to the end."""

import pickle
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fedbloom import flower_private, handover
from fedbloom.config import anchored, read_toml, to_toml
from fedbloom.deploy import keys, proxy, status
from fedbloom.deploy.kit import ServerFile
from fedbloom.engines import bundle, flower, superlink
from fedbloom.engines.guard import guarded
from fedbloom.errors import EngineError, QuorumError, RunFolderError, SettingsError
from fedbloom.experiment import check_installed
from fedbloom.method import method_for
from fedbloom.runs.folder import RunFolder
from fedbloom.runs.progress import Listener
from fedbloom.server import preparation, sites
from fedbloom.settings import SITES


def start(home: Path, given: Mapping[str, Any], listener: Listener) -> RunFolder:
    """Run the experiment in `home`'s config.toml, or continue it. `given` overrides that file."""
    server = ServerFile.read(home)
    values = {"out": str(home / "run"), **anchored(read_toml(home / "config.toml"), home), **given}
    settings = server.settings(values)
    proxy.check_installed()
    publics = {name: home / "sites" / f"{name}.pub" for name in server.sites}
    if missing := [name for name, path in publics.items() if not path.exists()]:
        raise SettingsError(f"Put the public keys of {', '.join(missing)} in {home / 'sites'}.")
    fingerprints = {name: keys.fingerprint(path) for name, path in publics.items()}
    if len(set(fingerprints.values())) < len(publics):
        raise SettingsError(f"Two sites in {home / 'sites'} have the same key.")

    sys.path.append(str(home))  # for the kit's own modules
    check_installed(settings)
    settings = method_for(settings).settings
    folder = RunFolder(Path(settings.out))
    if not (folder.path / "config.toml").exists() or folder.settings().dataset != SITES:
        RunFolder.create(settings, home)
    with folder.locked("owner"):
        with folder.locked("writer", patience=10):
            if agreement := sites.agreed(folder):
                agreement.check_sites(server.sites)
                preparation.reopen(folder, settings.values(), lambda s, _: agreement.experiment(s))
            else:
                folder.write("config.toml", to_toml(settings.replace(out=""), folder.path))
        try:
            _serve(home, server, folder, fingerprints, status.keeping(home, folder, listener))
        except (KeyboardInterrupt, EngineError, QuorumError, RunFolderError) as error:
            error.add_note("The same command continues the run.")
            raise
    return folder


def _serve(
    home: Path,
    server: ServerFile,
    folder: RunFolder,
    fingerprints: dict[str, str],
    listener: Listener,
) -> None:
    scratch, port, log = superlink.new_scratch(), superlink.free_port(), folder.path / "engine.log"
    flower_home = scratch / "flwr"
    ca = str(home / "ca.crt")
    superlink.connect(flower_home, address=f"127.0.0.1:{port}", **{"root-certificates": ca})
    env = superlink.environment(flower_home) | {
        handover.FOLDER: str(scratch),
        **dict.fromkeys(["XDG_DATA_HOME", "XDG_CONFIG_HOME"], str(scratch)),  # Caddy's
    }
    (scratch / "caddy.json").write_text(proxy.config(home, server, port, fingerprints))
    bundle.write_app(scratch / "app", {})
    options = ["--enable-supernode-auth", *superlink.closed(scratch), "--ssl-ca-certfile", ca]
    options += [f"--ssl-certfile={home / 'server.pem'}", f"--ssl-keyfile={home / 'server.key'}"]

    with ExitStack() as stack:
        link = stack.enter_context(superlink.started(scratch, log, env, port, options))
        commands = [["supernode", "register", str(home / f"sites/{n}.pub")] for n in server.sites]
        with ThreadPoolExecutor(8) as pool:
            run, *nodes = pool.map(link.ask, [["run", str(scratch / "app")], *commands])
        members = {
            name: sites.Member(int(told["node-id"]), keys.public(home / f"sites/{name}.pub"))
            for name, told in zip(server.sites, nodes, strict=True)
        }
        handover.give(scratch, pickle.dumps({"folder": folder, "sites": members}))
        app = [sys.executable, "-P", "-m", flower_private.__name__, "serverapp"]
        app += [*link.claim(scratch, run, Path(ca).read_bytes()), f"--root-certificates={ca}"]
        running = [link.process]
        for command in (["caddy", "run", "--config", str(scratch / "caddy.json")], app):
            running.append(stack.enter_context(guarded(command, env, log)))
        listener({"note": f"The sites can connect to {server.address}."})
        flower.follow(scratch, running, log, listener)
