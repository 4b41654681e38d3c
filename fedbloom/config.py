"""Settings as users give them: in TOML files, and with relative paths."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fedbloom.errors import SettingsError, legible, nearest
from fedbloom.settings import DATASETS, DEFAULTS, HUB, NOT_AT_SITES, SITES, Settings, by_name

_PATHS = ("dataset", "test-data", "data-dir", "weights", "out", "resume")
_NOT_PATHS = {"dataset": (*DATASETS, SITES), "weights": ("torchvision",)}


def anchored(values: Mapping[str, Any], base: Path | None) -> dict[str, Any]:
    """Make the paths in `values` absolute. Without a `base`, a relative one is refused."""
    named = by_name(values)
    for name in _PATHS:
        value = named.get(name)
        if not value or not isinstance(value, str):
            continue
        users = value == SITES and base and (base / value).is_dir()  # a likely name for a folder
        if value in _NOT_PATHS.get(name, ()) and not users:
            continue
        prefix = HUB if value.startswith(HUB) else ""
        path = Path(value.removeprefix(prefix)).expanduser()
        found = (base / path).exists() if base else path.is_absolute()
        if prefix and not found:
            continue  # a name on the hub
        if name == "dataset" and not found and re.fullmatch(r"[\w-]+", value):
            advice = nearest(value, DATASETS)
            raise SettingsError(f"dataset {value!r} is no known name, file or folder. {advice}")
        if base is None and not path.is_absolute():
            raise SettingsError(
                f"{name} is the relative path {value!r}, but `flwr run` does not tell the app "
                "your directory. Give an absolute path, or use `fedbloom run`."
            )
        named[name] = prefix + os.path.normpath(base / path if base else path)
    return named


def to_toml(settings: Settings, base: Path) -> str:
    """For a file in `base`. TOML is UTF-8, so a path that is not must get by as a relative one."""
    values = settings.values()
    for name in _PATHS:
        if legible(values[name]) != values[name]:
            values[name] = os.path.join(".", os.path.relpath(values[name], base))  # noqa: PTH118
        if legible(values[name]) != values[name]:
            raise SettingsError(f"{name}: {legible(values[name])} is not UTF-8. Rename it.")
    return tomli_w.dumps(values)


def changed(settings: Settings) -> dict[str, Any]:
    """What a config file must have to give these settings."""
    usual = Settings.parse(anchored(DEFAULTS, None)).values()
    values = {k: v for k, v in settings.values().items() if v not in (usual[k], DEFAULTS[k])}
    unread = {*settings.unread(), "out", "resume"}
    if settings.dataset == SITES:
        unread |= {*NOT_AT_SITES, "data-dir"}
    return {"algorithm": settings.algorithm} | {k: v for k, v in values.items() if k not in unread}


def from_here(path: str) -> str:
    """Relative, if it lies below the working directory."""
    inside = Path(path).is_absolute() and Path(path).is_relative_to(Path.cwd())
    return os.path.join(".", os.path.relpath(path)) if inside else path  # noqa: PTH118


def portable(values: Mapping[str, Any]) -> dict[str, Any]:
    """For a page that is handed on."""
    paths: dict[str, Any] = {
        k: legible(from_here(v)) for k, v in values.items() if k in _PATHS and type(v) is str
    }
    lists = {k: v for k, v in values.items() if k in _PATHS and type(v) is list}
    paths |= {k: [legible(from_here(str(x))) for x in v] for k, v in lists.items()}
    inner = {k: portable(v) for k, v in values.items() if isinstance(v, Mapping)}
    return {**values, **paths, **inner}


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise SettingsError(f"{path} is not TOML in UTF-8: {error}.") from None
