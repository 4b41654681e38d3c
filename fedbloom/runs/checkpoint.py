"""The checkpoint: one NumPy archive, replaced whole after every round. docs/run-folder.md has
its format. It holds no pickle, and the archive's checksums show damage."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedbloom import files
from fedbloom.core.round import Federation
from fedbloom.core.wire import Model, Vector
from fedbloom.errors import ProtocolError, RunFolderError
from fedbloom.runs.folder import Row

FORMAT = 1
_KEPT = (np.ndarray, np.generic, int, float, str)
_LEDGER = {"weights": np.float64, "versions": np.int64, "absences": np.int64, "owns": np.int64}
_GROUPS = ("model", "best", "state", "server")


@dataclass
class Checkpoint:
    settings: dict[str, Any]
    checksums: dict[str, int]  # of the data, the model's fixed parts and the user's code
    model: Model  # without frozen parameters
    best: Model = field(default_factory=dict)  # the best model, under `patience`
    state: dict[str, Vector] = field(default_factory=dict)  # the algorithm's own
    server: dict[str, Vector] = field(default_factory=dict)  # momentum and the clients' ledger
    history: list[Row] = field(default_factory=list)
    _lines: list[bytes] = field(default_factory=list, repr=False)  # the history, as JSON
    _options: dict[str, Any] = field(default_factory=dict)  # the algorithm's attributes, as made

    def store(self, federation: Federation) -> None:
        algorithm, ledger = federation.algorithm, federation.ledger
        if odd := [name for name, value in algorithm.state.items() if not isinstance(value, _KEPT)]:
            raise ProtocolError(f"The algorithm's state[{odd[0]!r}] must be an array or a number.")
        self.state = {name: np.asarray(value) for name, value in algorithm.state.items()}
        self.server = {} if federation.velocity is None else {"velocity": federation.velocity}
        self.server["patience"] = np.array(ledger.patience)
        self.server |= federation.moments
        for name, dtype in _LEDGER.items():
            entries = getattr(ledger, name)
            self.server[f"{name[:-1]}-clients"] = np.fromiter(entries, np.int64)
            self.server[name] = np.fromiter(entries.values(), dtype)
        for name, value in vars(algorithm).items():  # state that it keeps in plain attributes
            changed = isinstance(value, np.ndarray) or value is not self._options.get(name)
            if changed and isinstance(value, _KEPT):
                self.server[f".{name}"] = np.asarray(value)

    def restore(self, federation: Federation) -> None:
        algorithm, ledger, server = federation.algorithm, federation.ledger, self.server
        self._options = dict(vars(algorithm))
        if not server:
            return
        algorithm.state = {name: _as_given(value) for name, value in self.state.items()}
        vars(algorithm).update({k[1:]: _as_given(v) for k, v in server.items() if k[0] == "."})
        federation.velocity = server.get("velocity")
        federation.moments = {name: server[name] for name in "mv" if name in server}
        ledger.patience = int(server.get("patience", ledger.patience))
        for name in _LEDGER.keys() & server.keys():
            entries = server[f"{name[:-1]}-clients"].tolist(), server[name].tolist()
            setattr(ledger, name, dict(zip(*entries, strict=True)))

    def rename(self, names: list[str]) -> None:
        """Release 0.1 kept a wrapper's names. The model's checksum vouches for their order."""
        self.model = dict(zip(names, self.model.values(), strict=True))
        self.best = dict(zip(names, self.best.values(), strict=False))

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
        with files.replacing(path) as file:
            np.savez(file, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        advice = "Nothing was changed. Restore it, or repeat the run from its config.toml."
        with (
            files.reading(path, advice),
            path.open("rb") as file,
            np.load(file, allow_pickle=False) as archive,
        ):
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


def _as_given(array: Vector) -> Any:
    """A number comes back as one."""
    return array if array.ndim else array[()] if array.dtype == np.float32 else array.item()
