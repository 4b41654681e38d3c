"""Finds among folders the runs that differ only in their seed, for `fedbloom plot`."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

from fedbloom import files
from fedbloom.runs.curves import with_losses
from fedbloom.runs.folder import Row, RunFolder, from_text

_NO_MATTER = ("seed", "out", "resume", "data-dir", "tensorboard", "debug")


def groups_in(folders: Sequence[Path]) -> dict[str, list[list[Row]]]:
    """The histories of each group, under its name. A finished comparison's are its rows."""
    rows = {folder: _rows_of(folder) for folder in folders}
    named = _by_settings([folder for folder in folders if not rows[folder]])
    for folder, own in rows.items():
        prefix = f"{folder}: " * (len(rows) > 1)
        named |= {prefix + name: runs for name, runs in own.items()}
    found = {}
    for name, runs in named.items():
        lost = [run for run in runs if run.diverged()]
        drawn = [run.history() for run in runs if run not in lost or len(runs) == 1]
        found[with_losses(name, len(lost))] = drawn
    return found


def _rows_of(folder: Path) -> dict[str, list[RunFolder]]:
    if not (folder / "summary.toml").exists():
        return {}
    with files.reading(path := folder / "summary.csv"), path.open(encoding="utf-8-sig") as file:
        rows = [*csv.DictReader(file)]
        return {
            from_text(row["run"]): [
                RunFolder(folder / x) for x in from_text(row["folders"]).split()
            ]
            for row in rows
        }


def _by_settings(folders: Sequence[Path]) -> dict[str, list[RunFolder]]:
    groups: dict[object, dict[int, RunFolder]] = {}
    paths = (path for folder in folders for path in RunFolder(folder).inner_runs() or [folder])
    for run in map(RunFolder, {path.resolve(): path for path in paths}.values()):
        bare = (run.path / "metrics.csv").exists() and not (run.path / "config.toml").exists()
        values = {} if bare else run.settings().values()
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
    return dict(zip(names, members, strict=True))


def _name(runs: Sequence[RunFolder], names: Sequence[str]) -> str:
    if len(runs) == 1:
        return names[0]
    stems = {re.sub(r"[-_ ]?(seed)?[-_= ]?\d+$", "", name) for name in names}
    stem = stems.pop() if len(stems) == 1 else ""
    return f"{stem or f'{names[0]} and others'}, {len(runs)} seeds"
