"""Finds among folders the runs that differ only in their seed, for `fedbloom plot`."""

import re
from collections.abc import Sequence
from pathlib import Path

from fedbloom.runs.curves import with_losses
from fedbloom.runs.folder import Row, RunFolder

_NO_MATTER = ("seed", "out", "resume", "data-dir", "tensorboard", "debug")


def by_settings(folders: Sequence[Path]) -> dict[str, list[list[Row]]]:
    """The histories of each group, under its name."""
    groups: dict[object, dict[int, RunFolder]] = {}
    paths = (path for folder in folders for path in RunFolder(folder).inner_runs() or [folder])
    for run in map(RunFolder, {path.resolve(): path for path in paths}.values()):
        values = run.settings().values() if (run.path / "config.toml").exists() else {}
        key: object = repr([value for name, value in values.items() if name not in _NO_MATTER])
        if not values or values["seed"] in groups.get(key, ()):  # as after an edit of its code
            key = key, run.path.parent if values else run.path
        if (seed := values.get("seed", 0)) in groups.get(key, ()):
            key = run.path
        groups.setdefault(key, {})[seed] = run

    members = [[*group.values()] for group in groups.values()]
    names = [_name(runs, [run.path.resolve().name for run in runs]) for runs in members]
    if len(set(names)) < len(names):
        names = [_name(runs, [str(run.path) for run in runs]) for runs in members]
    found = {}
    for name, runs in zip(names, members, strict=True):
        lost = [run for run in runs if (run.summary() or {}).get("status") == "diverged"]
        drawn = [run.history() for run in runs if run not in lost or len(runs) == 1]
        found[with_losses(name, len(lost))] = drawn
    return found


def _name(runs: Sequence[RunFolder], names: Sequence[str]) -> str:
    if len(runs) == 1:
        return names[0]
    stems = {re.sub(r"[-_ ]?(seed)?[-_= ]?\d+$", "", name) for name in names}
    stem = stems.pop() if len(stems) == 1 else ""
    return f"{stem or f'{names[0]} and others'}, {len(runs)} seeds"
