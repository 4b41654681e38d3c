"""Finds the user's own code: by `module:attr`, or as an object that was handed to `simulate`."""

import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

from fedbloom.errors import SettingsError, one_line

GIVEN: dict[str, Any] = {}  # objects handed to `simulate`, under the names that the settings hold


def name_of(thing: Any) -> str:
    owner = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{owner.__module__}:{owner.__qualname__}"


def find(setting: str, reference: str) -> Any:
    if reference in GIVEN:
        return GIVEN[reference]
    if re.search(r"[/\\]|^\w+\.py:", reference):
        raise SettingsError(
            f"{setting}: {reference!r} is a path. Write module:attr, as in mine:Thing for mine.py, "
            "and work in that file's folder."
        )
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        return pkgutil.resolve_name(reference)
    except Exception as error:
        raise SettingsError(
            f"{setting}: cannot load {reference!r} from {here} ({one_line(error)})."
        ) from error
