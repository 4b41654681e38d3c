"""Remembers which sites were in each masked sum, across a restart of the server.

If a sum were repeated with a site more or fewer, the difference would be that part.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from fedbloom import files
from fedbloom.errors import QuorumError
from fedbloom.jobs import Job


@dataclass(frozen=True)
class PastSums:
    path: Path
    names: list[str]  # of the sites, by their numbers in a sum

    def earlier(self, job: Job) -> set[int] | None:
        found = self._read().get(_name(job))
        return None if found is None else {*map(self.names.index, found)}

    def check(self, job: Job, present: set[int]) -> None:
        if missing := (self.earlier(job) or set()) - present:
            raise QuorumError(
                f"'{_name(job)}' was summed before the server stopped, and cannot be repeated "
                f"without {', '.join(self.names[party] for party in sorted(missing))}: the "
                f"difference would show that part. If it is gone for good, delete {self.path}."
            )

    def keep(self, job: Job, parties: list[int]) -> None:
        self.path.parent.mkdir(exist_ok=True)
        sums = self._read() | {_name(job): [self.names[party] for party in parties]}
        files.write(self.path, json.dumps(sums))

    def _read(self) -> dict[str, list[str]]:
        with files.reading(self.path):
            return dict(json.loads(self.path.read_bytes())) if self.path.exists() else {}


def _name(job: Job) -> str:
    return f"round {job.round}, {'validate' if job.validating else job.kind}"
