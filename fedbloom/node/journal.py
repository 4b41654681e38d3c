"""state/sent.jsonl: a line for every message that leaves a site, written before it does."""

import datetime
import json
from pathlib import Path

from fedbloom import files, jobs
from fedbloom.core.replies import Reply
from fedbloom.jobs import Job
from fedbloom.settings import FREE


def record(path: Path, job: Job, stage: str, reply: Reply) -> None:
    """`job` is the work that it belongs to, and `stage` that of secure aggregation, if any."""
    text = jobs.encode(reply)
    entry = {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "run": job.folder,
        "round": job.round,
        "kind": "validate" if job.validating else job.kind,
        "stage": stage,
        "bytes": len(text) + sum(array.nbytes for array in reply.parts.values()),
        "masked": bool(stage),
        "arrays": {name: f"{a.dtype}{list(a.shape)}" for name, a in reply.parts.items()},
        "content": json.loads(text),
        "asked": _chosen(job),
    }
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(entry) + "\n")
    files.sync(path)


def _chosen(job: Job) -> dict[str, object]:
    """What the plan leaves to the server."""
    if job.kind in ("train", "evaluate"):
        return {name: value for name, value in job.settings.items() if name in FREE}
    return job.model_dump(include={"data_schema", "measured", "windows"}, exclude_defaults=True)
