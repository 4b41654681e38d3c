"""Adds a site to a kit, or takes one out. No other site's data or key is touched."""

from pathlib import Path

from fedbloom.config import anchored, read_toml
from fedbloom.data.labels import ordered
from fedbloom.deploy import kit
from fedbloom.deploy.kit import ServerFile
from fedbloom.errors import SettingsError


def add(home: Path, name: str, data: str, own_key: bool, budget: float | None) -> Path:
    """Returns the new site's folder, beside the server's `home`."""
    server = _with_sites(home, [*ServerFile.read(home).sites, name])
    if (folder := home.parent / name).exists():
        raise SettingsError(f"{folder} exists already. Move it away, or choose another name.")
    kit.write_site(home, server, name, data, own_key, budget)
    _announce(home, server)
    return folder


def remove(home: Path, name: str) -> None:
    """The site's own folder stays, but its key is no longer let in."""
    if name not in (sites := ServerFile.read(home).sites):
        raise SettingsError(f"There is no site {name!r}, only {', '.join(sites)}.")
    _announce(home, _with_sites(home, [site for site in sites if site != name]))
    (home / "sites" / f"{name}.pub").unlink(missing_ok=True)


def _with_sites(home: Path, names: list[str]) -> ServerFile:
    kit.check_names(names)
    told = ServerFile.read(home).model_dump(by_alias=True) | {"sites": list(ordered(names))}
    server = ServerFile.parse(told, home / ServerFile.FILE)
    server.settings(anchored(read_toml(home / "config.toml"), home))
    return server


def _announce(home: Path, server: ServerFile) -> None:
    server.write(home)
    kit.introduce_sites(home, server)
