"""Where a client keeps its state between rounds: always at most two versions of it."""

import threading
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from flwr.app import Array, ArrayRecord, Context

from fedbloom import files
from fedbloom.core.wire import Vector


class StateStore(Protocol):
    def load(self, version: int) -> dict[str, Vector] | None:
        """That version, or None if it is lost."""

    def save(self, version: int, state: Mapping[str, Vector], keep: int) -> None:
        """Store a new version, and drop all others but `keep`."""

    def own(self) -> "StateStore":
        """A store beside this one, for what the server sums nothing of."""


@dataclass(frozen=True)
class ContextStore:
    """In Flower's `context.state`, which lasts as long as the node and the run."""

    context: Context
    prefix: str = "fedbloom.state."

    def own(self) -> "ContextStore":
        return ContextStore(self.context, "fedbloom.own.")

    def load(self, version: int) -> dict[str, Vector] | None:
        record = self.context.state.array_records.get(f"{self.prefix}{version}")
        return None if record is None else {name: a.numpy() for name, a in record.items()}

    def save(self, version: int, state: Mapping[str, Vector], keep: int) -> None:
        records = self.context.state
        for key in list(records):
            if key.startswith(self.prefix) and key != f"{self.prefix}{keep}":
                del records[key]
        records[f"{self.prefix}{version}"] = ArrayRecord({k: Array(v) for k, v in state.items()})


@dataclass(frozen=True)
class DiskStore:
    """In a folder of one client's own, a file a version. The archive's checksum shows damage."""

    folder: Path
    abandoned: threading.Event | None = None  # once set, a later round's state must not be touched

    def own(self) -> "DiskStore":
        return DiskStore(self.folder / "own", self.abandoned)

    def load(self, version: int) -> dict[str, Vector] | None:
        try:
            with (self.folder / f"{version:d}.npz").open("rb") as file, np.load(file) as archive:
                return dict(archive)
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
            return None

    def save(self, version: int, state: Mapping[str, Any], keep: int) -> None:
        if self.abandoned and self.abandoned.is_set():
            return
        new = self.folder / f"{version:d}.npz"  # the server names it, so it must be a number
        self.folder.mkdir(parents=True, exist_ok=True)
        for path in self.folder.glob("*.npz"):
            if path.stem != str(keep):
                path.unlink(missing_ok=True)
        # No rename is needed: the server names this version only after the reply has arrived.
        np.savez(new, **state)

    def sync(self, version: int) -> None:
        """Make it safe from a power cut before the reply leaves. Sync the folders above too."""
        for folder in (self.folder, self.own().folder):
            if (path := folder / f"{version:d}.npz").exists():
                files.sync(path, *dict.fromkeys([folder, self.folder]))
