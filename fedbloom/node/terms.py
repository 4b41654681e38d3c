"""What a site checks of each job, since no field of one can be trusted."""

import hashlib
from pathlib import Path

from fedbloom import files, jobs
from fedbloom.data.schema import Schema
from fedbloom.errors import RefusalError
from fedbloom.jobs import Job
from fedbloom.privacy import masks
from fedbloom.settings import Settings, cohort_size

_BEFORE_ROUND_1 = ("survey", "findings", "moments", "query")
_SUMS = ("moments", "train", "evaluate")  # which secure aggregation masks


def check_job(job: Job, client: int, settings: Settings) -> None:
    noisy = job.kind == "train" and job.masked and settings.level == "client"
    # A site that added only zeros to a sum would bare the others. Noise covers for that.
    if job.clients != [client] and not (noisy and not job.clients):
        raise RefusalError(f"This site is client {client}, and is asked for another's work.")
    if job.masked != (job.kind in _SUMS and settings.secure_aggregation):
        raise RefusalError("Under secure-aggregation all sums are masked, and only then.")
    if job.party not in (None, client) or job.round > settings.num_server_rounds:
        raise RefusalError("The job is not for this site, or for no round of the run.")
    if job.noise and not (noisy and job.masked_range[0] == 1):
        raise RefusalError("The job's noise is not that of this site's plan.")
    if job.validating and job.kind != "evaluate":
        raise RefusalError("Validation examples are only for an evaluation.")
    if job.attackers:
        raise RefusalError("Attacks are for simulations.")
    if not settings.stragglers:
        job.work_shares = {client: 1.0}


def check_schema(job: Job, schema: Schema | None, settings: Settings, folder: Path) -> None:
    """`folder` has the site's state of the run."""
    if (schema is None) != (bool(settings.task) or job.kind == "survey"):
        raise RefusalError("The job lacks what the sites have agreed on, or has it out of turn.")
    if schema is None:
        return
    # Format 1 lets identifiers be features, so it is only for a run that has begun with it.
    begun = job.kind not in _BEFORE_ROUND_1 and (folder / "data-checksum").exists()
    if schema.format == 1 and not begun:
        raise RefusalError("The run is of an older format, and this site has no state of it.")
    if job.kind == "moments":
        features = not job.measured or settings.scaling == "standard"
        label = len(job.windows) <= len(job.measured) + bool(schema.label)
        if settings.private or not (features and label):
            raise RefusalError("This site's plan lets no such sums leave.")
    elif job.kind != "findings":
        # Whether the data's checksum changes with the schema would tell of the data.
        if not (path := folder / "data.json").exists():
            files.write(path, schema.model_dump_json())
        if Schema.read(path) != schema:
            raise RefusalError("The server has changed how the data is prepared, within a run.")


def pin(folder: Path, checksum: int) -> None:
    if not (path := folder / "data-checksum").exists():  # it stays at the site
        files.write(path, str(checksum))
    if path.read_text() != str(checksum):
        raise RefusalError("The site's data has changed since the run began. Restore it.")


def digest(job: Job) -> bytes:
    """Of what all sites must be asked alike. Different models could tell their updates apart."""
    own = {"clients", "versions", "owns", "work_shares", "party", "packed", "config"}
    told = {name: value for name, value in sorted(job.config.items()) if name != jobs.KEY}
    whole = hashlib.sha256(job.packed)
    for name, value in (("job", job.model_dump(exclude=own)), *told.items()):
        text = value if isinstance(value, bytes) else repr(value).encode()
        whole.update(hashlib.sha256(text).digest() + name.encode())
    return whole.digest()


def least_threshold(job: Job, settings: Settings) -> int:
    """A majority of those that the plan has take part, where it says how many do."""
    if job.kind == "evaluate" or job.noise:
        return masks.majority(0)
    share = 1 if job.kind == "moments" else settings.fraction_train
    return masks.majority(cohort_size(share, len(job.sites)))
