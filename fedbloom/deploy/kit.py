"""Writes a kit, and reads its two kinds of folder."""

import json
import re
import shutil
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedbloom import __version__
from fedbloom.config import anchored, read_toml
from fedbloom.deploy import keys
from fedbloom.errors import SettingsError, nearest
from fedbloom.node.site import OWN_SETTINGS, Site
from fedbloom.settings import NOT_AT_SITES, SITES, Settings

FORMAT = 1
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")]
_NAME_FORM = "Use up to 64 letters and digits, with - or _ after the first"
_HOST_FORM = "Give a name or an address alone, without a scheme or a port"

_SITE_README = """The site {name}'s part of a fedbloom deployment. Keep node.key secret.

1. Set `data` in site.toml to your table or image folder.
2. If there is no node.key here: run `fedbloom deploy key .` and send {name}.pub to the server.
3. Check data, versions and connection: fedbloom deploy check .
4. Take part, until you press Ctrl-C:   fedbloom deploy start .

Whoever runs the server can run code on this machine while your node is up.
"""
_SERVER_README = """The server's part of a fedbloom deployment. Keep server.key secret.

1. Install Caddy, and let the sites reach port {port} of {host}.
2. Put the public key of each site that makes its own into sites/, as NAME.pub.
3. Edit the experiment's settings in config.toml.
4. Run it: fedbloom deploy start .

The results go to run/. The same command continues a run that was stopped.
"""


def versions() -> dict[str, str]:
    """What the server and the sites must have alike."""
    return {"fedbloom": __version__, "flwr": version("flwr")}


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid", alias_generator=lambda name: name.replace("_", "-"))
    FILE: ClassVar[str]

    format: int = FORMAT
    host: str = Field(pattern=r"^[A-Za-z0-9.:-]{1,253}$")
    port: int = Field(ge=1, le=65535)

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: object) -> Self:
        if isinstance(found := values.get("format"), int) and found > FORMAT:
            raise SettingsError(f"{source} is from a newer fedbloom. Upgrade this one.")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            name = fault["loc"][0]
            given = "" if fault["type"] == "missing" else f" cannot be {fault['input']!r}"
            form = _HOST_FORM if name == "host" else _NAME_FORM
            reason = form if fault["type"] == "string_pattern_mismatch" else fault["msg"]
            raise SettingsError(f"{source}: {name}{given}: {reason}.") from None

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.parse(read_toml(folder / cls.FILE), folder / cls.FILE)

    def write(self, folder: Path) -> None:
        (folder / self.FILE).write_text(tomli_w.dumps(self.model_dump(by_alias=True)), "utf-8")

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class ServerFile(_File):
    FILE = "server.toml"

    listen: str  # the address that the proxy binds
    sites: list[Name] = Field(min_length=2)  # in the order of their client ids

    def settings(self, values: Mapping[str, Any]) -> Settings:
        if odd := [name for name in NOT_AT_SITES if values.get(name)]:
            raise SettingsError(f"{odd[0]} is for simulations: here each site has its own data.")
        if values.get("num-clients", len(self.sites)) not in (n := len(self.sites), str(n)):
            raise SettingsError(f"num-clients is the number of sites, {len(self.sites)}.")
        return Settings.parse({**values, "dataset": SITES, "num-clients": len(self.sites)})


class SiteFile(_File):
    FILE = "site.toml"

    name: Name
    client_id: int = Field(ge=0)
    data: str
    require_secure_aggregation: bool = False
    settings: dict[str, Any] = {}

    def node_config(self, folder: Path) -> dict[str, Any]:
        for name in self.settings.keys() - OWN_SETTINGS:
            raise SettingsError(f"A site cannot set {name}. {nearest(name, OWN_SETTINGS)}")
        if not self.data:
            raise SettingsError(f"Set data in {folder / self.FILE} to this site's table or folder.")
        own = {name: _flat(value) for name, value in self.settings.items()}
        return anchored(own, folder) | {
            "client-id": self.client_id,
            "data": str(folder / Path(self.data).expanduser()),
            "plan": str(folder / "config.toml"),
            "state": str(folder / "state"),
            "require-secure-aggregation": self.require_secure_aggregation,
        }

    def site(self, folder: Path) -> Site:
        return Site.model_validate(self.node_config(folder))


def _flat(value: Any) -> Any:
    """Flower's node config has neither lists nor tables."""
    if isinstance(value, dict):
        pairs = ([json.dumps(part, ensure_ascii=False) for part in item] for item in value.items())
        return ", ".join(map(" = ".join, pairs))
    return ",".join(map(str, value)) if isinstance(value, list) else value


def init(
    kit: Path,
    host: str,
    port: int,
    sites: Mapping[str, str],
    own_keys: list[str],
    given: dict[str, Any],
) -> None:
    """`sites` gives each site's data path, or empty text."""
    from fedbloom.data.labels import ordered  # as the natural partition numbers its clients

    loopback = host in ("localhost", "::1") or re.fullmatch(r"127(\.\d+){3}", host)
    listen = host if loopback else "::" if ":" in host else "0.0.0.0"
    told = {"host": host, "port": port, "listen": listen, "sites": list(ordered(sites))}
    server = ServerFile.parse(told, "deploy init")
    if len({name.lower() for name in [*sites, "server"]}) <= len(sites):
        raise SettingsError("Each site needs a name of its own, and none can be 'server'.")
    if unknown := set(own_keys) - sites.keys():
        raise SettingsError(f"--own-keys names {unknown.pop()!r}, which is not among --sites.")
    if kit.exists() and any(kit.iterdir()):
        raise SettingsError(f"{kit} is not empty. Choose a new folder.")
    # A message takes seconds to reach a site, so evaluation, a message of its own, is spaced out.
    usual = {"round-timeout": 3600, "node-timeout": 3600, "evaluate-every": 5}
    evaluation = {} if given.get("dp-clip-norm") else {"fraction-evaluate": 1}
    values = usual | evaluation | given
    settings = server.settings(values)
    config = {name: value for name, value in settings.values().items() if name in values}

    home = _folder(kit / "server", settings, config, _SERVER_README.format(host=host, port=port))
    server.write(home)
    keys.make_certificates(home, host)
    (home / "sites").mkdir()
    shared = {k: v for k, v in config.items() if k not in ("test-data", "data-dir", "out")}
    for client, name in enumerate(server.sites):
        folder = _folder(kit / name, settings, shared, _SITE_README.format(name=name))
        told = {"host": host, "port": port, "name": name, "client-id": client, "data": sites[name]}
        told["require-secure-aggregation"] = settings.secure_aggregation
        SiteFile.parse(told, name).write(folder)
        shutil.copy(home / "ca.crt", folder)
        if name not in own_keys:
            shutil.copy(keys.make_site_key(folder, name), home / "sites")


def _folder(path: Path, settings: Settings, config: Mapping[str, Any], readme: str) -> Path:
    path.mkdir(mode=0o700, parents=True)
    (path / ".gitignore").write_text("*\n")  # it holds a private key
    (path / "README.txt").write_text(readme)
    (path / "config.toml").write_text(tomli_w.dumps(config), "utf-8")
    for reference in (settings.task, settings.model, settings.algorithm):
        module = Path(reference.partition(":")[0] + ".py")
        if ":" in reference and module.is_file():
            shutil.copy(module, path)
    return path
