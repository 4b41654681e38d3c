"""What `--engine flower` and a deployment pass to the processes that Flower starts."""

import os
import pickle
import time
from pathlib import Path
from typing import Any

HOME = "FEDBLOOM_CALLERS_HOME"  # Ray starts with another: see `engines.superlink`
FOLDER = "FEDBLOOM_HANDOVER"  # private; it has the `things`, and the `events` that go back


def give(scratch: Path, things: bytes) -> dict[str, str]:
    """Returns the environment in which a process can `receive` that pickled dict."""
    (scratch / "things").write_bytes(things)
    (scratch / "events").touch()
    return {FOLDER: str(scratch)}


def receive() -> dict[str, Any]:
    """Call before any of the user's code runs, and before any path is resolved."""
    if home := os.environ.get(HOME):
        import ray

        deadline = time.monotonic() + 600
        while not ray.is_initialized():  # until then Ray needs the home that it was given
            if time.monotonic() > deadline:
                raise TimeoutError("Ray did not start.")
            time.sleep(0.02)
        os.environ["USERPROFILE" if os.name == "nt" else "HOME"] = home
    scratch = os.environ.get(FOLDER)
    return dict(pickle.loads(Path(scratch, "things").read_bytes())) if scratch else {}
