"""What `--engine flower` and a deployment pass to the processes that Flower starts."""

import functools
import os
import pickle
from pathlib import Path

from fedbloom import references

HOME = "FEDBLOOM_CALLERS_HOME"  # Ray starts with another: see `engines.superlink`
OBJECTS = "FEDBLOOM_OBJECTS"  # a private file with the objects that `simulate` was given
EVENTS = "FEDBLOOM_EVENTS"  # a file through which the ServerApp reports to the caller
SITES = "FEDBLOOM_SITES"  # in a deployment, a file with each site's node id


@functools.cache
def receive() -> None:
    """Call once Ray is up, and before any of the user's code runs."""
    if home := os.environ.get(HOME):
        os.environ["USERPROFILE" if os.name == "nt" else "HOME"] = home
    if path := os.environ.get(OBJECTS):
        references.GIVEN.update(pickle.loads(Path(path).read_bytes()))
