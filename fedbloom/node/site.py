"""A real site's own configuration, which the server cannot override, and its private log."""

import sys
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedbloom.errors import FedbloomError, RefusalError


@dataclass(frozen=True)
class Site:
    """What its site.toml says."""

    home: Path
    name: str
    data: str
    own: dict[str, Any] = field(default_factory=dict)  # its [settings]
    require_secure_aggregation: bool = False
    min_examples: int = 10
    dp_budget: float = 0.0

    @property
    def state(self) -> Path:
        """For the client's state, the decoded images and the logs."""
        (folder := self.home / "state").mkdir(mode=0o700, exist_ok=True)
        return folder

    def redact(self, error: BaseException) -> str:
        """Logs the error here, and returns all that the server may learn: its kind."""
        text = "".join(traceback.format_exception(error))
        if isinstance(error, FedbloomError):
            text = f"{error}\n"
        print(text, end="", file=sys.stderr, flush=True)
        with (self.state / "site.log").open("a", encoding="utf-8", errors="replace") as log:
            log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}")
        if isinstance(error, RefusalError):
            return str(error)
        return f"{type(error).__name__}; the site's own log has the details"
