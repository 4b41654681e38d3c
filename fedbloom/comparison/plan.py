"""Which runs a comparison is made of."""

import hashlib
import itertools
import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedbloom.algorithms import ALGORITHMS
from fedbloom.config import anchored
from fedbloom.core.algorithm import Algorithm
from fedbloom.core.optimizers import ADAPTIVE_OPTIONS
from fedbloom.errors import SettingsError
from fedbloom.settings import DEFAULTS, Settings


@dataclass(frozen=True)
class Trial:
    group: str  # shared by the runs that differ only in their seed
    folder: str
    settings: dict[str, Any]


class Plan(BaseModel):
    """The [compare] table of a config file, and the options of `fedbloom compare`."""

    model_config = ConfigDict(extra="forbid")

    algorithms: list[str] = Field([*ALGORITHMS][:4], min_length=1)
    seeds: list[int] = Field([0, 1, 2], min_length=1)
    sweep: dict[str, list[str | int | float | bool]] = {}
    target: float | None = Field(None, gt=0, le=1)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> "Plan":
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            name = fault["loc"][0]
            raise SettingsError(f"{name} cannot be {fault['input']!r}. {fault['msg']}.") from None

    def trials(self, base: Mapping[str, Any]) -> list[Trial]:
        """Checks every run's settings. All of one seed come first, so an early look is fair."""
        if taken := {"algorithm", "seed", "out", "resume"} & self.sweep.keys():
            raise SettingsError(f"{taken.pop()} cannot be swept. See --algorithms and --seeds.")
        trials: dict[str, Trial] = {}
        offered, used = set[str](), set[str]()
        points = itertools.product(*self.sweep.values())
        for seed, point, algorithm in itertools.product(self.seeds, points, self.algorithms):
            swept = dict(zip(self.sweep, point, strict=True))
            values = {**base, **swept, "algorithm": algorithm, "seed": seed, "out": ""}
            settings = Settings.parse(anchored(DEFAULTS | values, Path.cwd())).values()
            given = settings["algorithm-options"]
            own = settings["algorithm-options"] = {
                k: given[k] for k in given if _takes(settings, k)
            }
            offered, used = offered | given.keys(), used | own.keys()
            group = " ".join([algorithm, *(f"{name}={value}" for name, value in swept.items())])
            folder = re.sub(r"[^\w.=-]+", "_", f"{group} seed={seed}")
            if folder in trials:
                raise SettingsError(f"{group} with seed {seed} is asked for twice.")
            trials[folder] = Trial(group, folder, settings)
        if not trials:
            raise SettingsError("A swept setting has no values.")
        if unused := offered - used:
            raise SettingsError(f"None of these algorithms has the option {min(unused)!r}.")
        return list(trials.values())


def _takes(settings: Mapping[str, Any], option: str) -> bool:
    """A built-in algorithm gets only those options that it uses."""
    if not (reference := ALGORITHMS.get(settings["algorithm"])):
        return True
    kind = pkgutil.resolve_name(reference)
    adaptive = {kind.server_optimizer, settings["server-optimizer"]} - {"auto", "sgd"}
    own = option in vars(kind) and option not in vars(Algorithm)
    return (own and option != "proximal_mu") or (bool(adaptive) and option in ADAPTIVE_OPTIONS)


def default_folder(base: Mapping[str, Any]) -> Path:
    """Named after the shared settings, so that repeating a command finds its runs again."""
    shared = sorted((name, str(value)) for name, value in base.items())
    return Path.cwd() / "runs" / f"compare-{hashlib.sha256(repr(shared).encode()).hexdigest()[:8]}"
