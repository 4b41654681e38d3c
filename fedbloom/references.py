"""Finds the code that a setting names: by `module:attr`, or as an object given in Python."""

import inspect
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

from fedbloom.algorithms import ALGORITHMS
from fedbloom.errors import SettingsError, explained
from fedbloom.settings import Settings

AN_OBJECT = "an object: "  # in a file, before the class of what Python was given


def find(settings: Settings, setting: str) -> Any:
    if setting in settings.objects:
        return settings.objects[setting]
    reference = getattr(settings, setting)
    if reference.startswith(AN_OBJECT):
        raise SettingsError(f"{setting} was {reference}. Repeat the call in Python that gave it.")
    if re.search(r"[/\\]|^\w+\.py:", reference):
        raise SettingsError(
            f"{setting}: {reference!r} is a path. Write module:attr, as in mine:Thing for mine.py, "
            "and work in that file's folder."
        )
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    with explained(SettingsError, f"{setting}: cannot load {reference!r} from {here}"):
        return pkgutil.resolve_name(ALGORITHMS.get(reference, reference))


def is_instance(thing: Any) -> bool:
    """Whether its name alone could not make it again."""
    named = isinstance(thing, str | type) or inspect.isfunction(thing)
    return not named or "<" in getattr(thing, "__qualname__", "")
