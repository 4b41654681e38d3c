"""A real site's own configuration, which the server cannot override, and its private log."""

import re
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from fedbloom.config import read_toml
from fedbloom.errors import FedbloomError, RefusalError
from fedbloom.jobs import Job
from fedbloom.settings import DEFAULTS, READING, SITES, Settings, by_name

# What a site may set for itself, since it depends on its files and its machine.
OWN_SETTINGS = (*READING, "data-dir", "weights", "device", "threads")
# What decides which of a site's data is read. Only the site's own folder can say these.
_READING = (*READING, "client-column", "label-kind", "classes", "task")


class Site(BaseModel):
    """A SuperNode's node config."""

    model_config = ConfigDict(extra="allow", alias_generator=lambda name: name.replace("_", "-"))

    client_id: int
    data: str
    plan: Path  # the config.toml in the site's folder
    state: Path  # a folder for the client's state, the decoded images and the log
    require_secure_aggregation: bool = False

    def settings(self, servers: dict[str, Any]) -> Settings:
        """The server's settings, but no column, path or device of its choosing."""
        fixed = {name: DEFAULTS[name] for name in ("test-data", "out", "resume", "device", "debug")}
        fixed |= {"dataset": SITES, "data-dir": str(self.state)}
        own = {k: v for k, v in (self.model_extra or {}).items() if k in OWN_SETTINGS}
        if servers.get("weights") not in (None, "", "torchvision") and "weights" not in own:
            raise RefusalError("The run starts from a file of weights: set weights in site.toml.")
        if not servers.get("weights"):
            own.pop("weights", None)
        settings = Settings.parse(servers | fixed | own)
        plan = DEFAULTS | by_name(read_toml(self.plan) if self.plan.exists() else {}) | own
        allowed = Settings.parse({name: plan[name] for name in _READING} | {"dataset": SITES})
        servers, sites = settings.values(), allowed.values()
        for name in _READING:
            if (asked := servers[name]) != sites[name]:
                raise RefusalError(
                    f"The server sets {name} to {asked!r}, and this site's folder does not. That "
                    "decides which data is read: only the site can change it, in its config.toml."
                )
        return settings

    def folder(self, job: Job) -> Path:
        if not re.fullmatch(r"[0-9a-f]{16}", job.folder):
            raise RefusalError("This node is a site, but the run is a simulation.")
        (folder := self.state / job.folder).mkdir(parents=True, exist_ok=True)
        return folder

    def redact(self, error: BaseException) -> str:
        """Logs the error here, and returns all that the server may learn: its kind."""
        text = "".join(traceback.format_exception(error))
        if isinstance(error, FedbloomError):
            text = f"{error}\n"
        print(text, end="", file=sys.stderr)
        with (self.state / "site.log").open("a", encoding="utf-8", errors="replace") as log:
            log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}")
        if isinstance(error, RefusalError):
            return str(error)
        return f"{type(error).__name__}; the site's own log has the details"
