"""The checkpoint: one NumPy archive, replaced whole after every round. docs/run-folder.md has
its format. It holds no pickle, and the archive's checksums show damage."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.errors import RunFolderError, one_line
from fedbloom.runs.folder import Row, replacing

FORMAT = 1
_GROUPS = ("model", "best", "state", "server")


@dataclass
class Checkpoint:
    settings: dict[str, Any]
    checksums: dict[str, int]  # of the data and the model's fixed parts
    model: dict[str, Vector]  # without frozen parameters
    best: dict[str, Vector] = field(default_factory=dict)  # the best model, under `patience`
    state: dict[str, Vector] = field(default_factory=dict)  # the algorithm's own
    server: dict[str, Vector] = field(default_factory=dict)  # momentum and the clients' ledger
    history: list[Row] = field(default_factory=list)
    _lines: list[bytes] = field(default_factory=list, repr=False)  # the history, as JSON

    def save(self, path: Path) -> None:
        # All rows but the newest are final, and are not encoded again.
        del self._lines[-1:]
        self._lines += [json.dumps(row).encode() for row in self.history[len(self._lines) :]]
        manifest = {"format": FORMAT, "settings": self.settings, "checksums": self.checksums}
        arrays: dict[str, Any] = {
            "manifest": np.frombuffer(json.dumps(manifest).encode(), np.uint8),
            "history": np.frombuffer(b"\n".join(self._lines), np.uint8),
        }
        for group in _GROUPS:
            arrays |= {f"{group}/{name}": array for name, array in getattr(self, group).items()}
        with replacing(path) as file:
            np.savez(file, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                manifest = json.loads(archive["manifest"].tobytes())
                if manifest["format"] > FORMAT:
                    raise RunFolderError(
                        f"{path} has format {manifest['format']}, from a newer fedbloom; this one "
                        f"reads up to format {FORMAT}. Upgrade fedbloom. Nothing was changed."
                    )
                groups: dict[str, Any] = {group: {} for group in _GROUPS}
                for key in archive.files:
                    group, _, name = key.partition("/")
                    if key not in ("manifest", "history"):
                        groups[group][name] = archive[key]
                history = [json.loads(line) for line in archive["history"].tobytes().splitlines()]
                return cls(manifest["settings"], manifest["checksums"], **groups, history=history)
        except RunFolderError:
            raise
        except Exception as error:  # damage fails in many ways
            raise RunFolderError(
                f"The checkpoint {path} is missing or damaged ({one_line(error)[:100]}). Nothing "
                "was changed. Restore it from a copy, or repeat the run from its config.toml."
            ) from error
