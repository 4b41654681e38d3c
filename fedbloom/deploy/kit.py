"""Writes a kit, and reads its two kinds of folder."""

import re
import shutil
import sys
from collections.abc import Collection, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedbloom import __version__, sources
from fedbloom.config import anchored, read_toml
from fedbloom.deploy import keys
from fedbloom.errors import SettingsError, nearest
from fedbloom.isolation import isolated
from fedbloom.node.plan import Trusted
from fedbloom.node.site import Site
from fedbloom.settings import NOT_AT_SITES, READING, SITES, Settings

FORMAT = 1
# What a site may set for itself, since it depends on its files and its machine.
OWN_SETTINGS = (*READING, "data-dir", "weights", "device", "threads")
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")]
_NAME_FORM = "Use up to 64 letters and digits, with - or _ after the first"
_HOST_FORM = "Give a name or an address alone, without a scheme or a port"

_SITE_README = """The site {name}'s part of a fedbloom deployment. Keep node.key secret.

1. Read config.toml, and any .py file here. That is the plan: no other run is accepted.
2. Set `data` in site.toml to your table or image folder.
3. If there is no node.key here: run `fedbloom deploy key .` and send {name}.pub to the server.
4. Check plan, data, versions and connection: fedbloom deploy check .
5. Take part, until you press Ctrl-C:         fedbloom deploy start .

state/sent.jsonl records all that leaves. The model and your own scores come to results/.
"""
_SERVER_README = """The server's part of a fedbloom deployment. Keep server.key secret.

1. Install Caddy, and let the sites reach port {port} of {host}.
2. Put the public key of each site that makes its own into sites/, as NAME.pub.
3. The experiment is in config.toml. Sites must approve a change, except of the rounds or rates.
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
        return Settings.stored({**values, "dataset": SITES, "num-clients": len(self.sites)})


class SiteFile(_File):
    FILE = "site.toml"

    name: Name
    client_id: int = Field(ge=0)  # for `deploy check`. In a run it is the place among the sites
    data: str
    require_secure_aggregation: bool = False
    min_examples: int = Field(10, ge=1)
    dp_budget: float = Field(0, ge=0, allow_inf_nan=False)
    settings: dict[str, Any] = {}

    def site(self, folder: Path) -> Site:
        if odd := sorted(self.settings.keys() - OWN_SETTINGS):
            raise SettingsError(f"A site cannot set {odd[0]}. {nearest(odd[0], OWN_SETTINGS)}")
        if not self.data:
            raise SettingsError(f"Set data in {folder / self.FILE} to this site's table or folder.")
        return Site(
            home=folder,
            name=self.name,
            data=str(folder / Path(self.data).expanduser()),
            own=anchored(self.settings, folder),
            require_secure_aggregation=self.require_secure_aggregation,
            min_examples=self.min_examples,
            dp_budget=self.dp_budget,
        )


def init(
    kit: Path,
    host: str,
    port: int,
    sites: Mapping[str, str],
    own_keys: list[str],
    given: dict[str, Any],
    budget: float | None,
) -> None:
    """`sites` gives each site's data path, or empty text."""
    from fedbloom.data.labels import ordered  # as the natural partition numbers its clients

    loopback = host in ("localhost", "::1") or re.fullmatch(r"127(\.\d+){3}", host)
    listen = host if loopback else "::" if ":" in host else "0.0.0.0"
    told = {"host": host, "port": port, "listen": listen, "sites": list(ordered(sites))}
    server = ServerFile.parse(told, "deploy init")
    check_names(sites)
    if unknown := set(own_keys) - sites.keys():
        raise SettingsError(f"--own-keys names {unknown.pop()!r}, which is not among --sites.")
    if kit.exists() and any(kit.iterdir()):
        raise SettingsError(f"{kit} is not empty. Choose a new folder.")
    values: dict[str, Any] = {"round-timeout": 3600, "node-timeout": 3600, "evaluate-every": 5}
    values |= {"secure-aggregation": len(sites) > 2, "validation": "auto"}
    if not given.get("dp-clip-norm"):
        values["fraction-evaluate"] = 1
    if given.get("dp-level") == "example":
        values["dp-public"] = "examples, columns"
    values |= given
    settings = _checked(server, values, "secure-aggregation" not in given)
    config = {name: value for name, value in settings.values().items() if name in values}
    config["validation"] = settings.validation_share or settings.validation  # whatever the patience

    home = _folder(
        kit / "server", settings, config, _SERVER_README.format(host=host, port=port), Path()
    )
    server.write(home)
    keys.make_certificates(home, host)
    (home / "sites").mkdir()
    for name in server.sites:
        write_site(home, server, name, sites[name], name in own_keys, budget)
    introduce_sites(home, server)


def check_names(sites: Collection[str]) -> None:
    if len(sites) < 2:
        raise SettingsError("A kit needs at least 2 sites.")
    if len({name.lower() for name in [*sites, "server"]}) <= len(sites):
        raise SettingsError("Each site needs a name of its own, and none can be 'server'.")


def _checked(server: ServerFile, values: Mapping[str, Any], masks_by_default: bool) -> Settings:
    from fedbloom.method import method_for

    try:
        settings = server.settings(values)
        if settings.secure_aggregation or ":" not in settings.algorithm:
            method_for(settings)
    except SettingsError as error:
        if masks_by_default and "secure-aggregation" in str(error):
            error.add_note(
                "It is on for three or more sites, unless --no-secure-aggregation is given."
            )
        raise
    if "classes" in settings.unprotected and "classes" not in settings.dp_public:
        raise SettingsError(
            "Under dp-level example, list the classes, or set label-kind to number. Or let sites "
            "name theirs without noise: --dp-public examples,columns,classes."
        )
    return settings


def write_site(
    home: Path, server: ServerFile, name: str, data: str, own_key: bool, budget: float | None
) -> None:
    """Its folder goes beside the server's `home`, and gets that one's config.toml as its plan."""
    config = read_toml(home / "config.toml")
    settings = server.settings(anchored(config, home))
    told = {"host": server.host, "port": server.port, "name": name, "data": data}
    told |= {"client-id": server.sites.index(name), "min-examples": settings.min_examples}
    told["require-secure-aggregation"] = settings.secure_aggregation
    if budget is not None or settings.level == "example":
        told["dp-budget"] = settings.dp_epsilon if budget is None else budget
    file = SiteFile.parse(told, name)
    shared = {
        k: v for k, v in config.items() if k not in ("test-data", "data-dir", "out", "min-examples")
    }
    folder = _folder(home.parent / name, settings, shared, _SITE_README.format(name=name), home)
    file.write(folder)
    shutil.copy(home / "ca.crt", folder)
    with isolated():
        sys.path[:0] = [str(folder), str(Path.cwd())]
        Trusted(code=sources.of_settings(settings)).write(folder)
    if not own_key:
        shutil.copy(keys.make_site_key(folder, name), home / "sites")


def introduce_sites(home: Path, server: ServerFile) -> None:
    """Puts the list of sites into the plan of each whose folder is still beside the server's."""
    paths = {name: home / "sites" / f"{name}.pub" for name in server.sites}
    known = {name: keys.public(path) if path.exists() else "" for name, path in paths.items()}
    for folder in (home.parent / name for name in server.sites):
        if (folder / SiteFile.FILE).exists():
            Trusted(code=Trusted.read(folder).code, sites=known).write(folder)


def _folder(
    path: Path, settings: Settings, config: Mapping[str, Any], readme: str, modules: Path
) -> Path:
    path.mkdir(mode=0o700, parents=True)
    (path / ".gitignore").write_text("*\n")  # it holds a private key
    (path / "README.txt").write_text(readme)
    (path / "config.toml").write_text(tomli_w.dumps(config), "utf-8")
    for reference in (settings.task, settings.model, settings.algorithm):
        module = modules / (reference.partition(":")[0] + ".py")
        if ":" in reference and module.is_file():
            shutil.copy(module, path)
    return path
