"""What a comparison is asked to be: the [compare] table of a file, or the same as options."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from fedbloom.algorithms import ALGORITHMS
from fedbloom.config import anchored
from fedbloom.errors import SettingsError, nearest
from fedbloom.settings import by_name, name_of, spelt_as_setting

OPTIONS = "algorithm-options"  # one of them is swept as algorithm-options.NAME
# Runs that differ in one of these are scored on other examples.
SPLITTING = (
    *("dataset", "test-data", "test-fraction", "label-column", "label-kind", "classes"),
    *("group-column", "client-column", "synthetic-alpha", "synthetic-beta", "num-clients"),
    *("partition", "alpha", "labels-per-client", "fraction-evaluate", "holdout", "validation"),
)
_USUAL: Any = [*ALGORITHMS][:4]
_THE_COMPARISONS = ("algorithm", "seed", "out", "resume")


def flat(given: Any) -> Any:
    """By the settings' names. TOML makes a table of `algorithm-options.mu`."""
    if not isinstance(given, Mapping):
        return given
    named: dict[str, Any] = {}
    for key, values in given.items():
        first, _, option = str(key).partition(".")
        (name,) = by_name({first: ""})
        if name in _THE_COMPARISONS:
            raise SettingsError(f"{name} cannot be swept. See --algorithms and --seeds.")
        if name != OPTIONS and (option or isinstance(values, Mapping)):
            raise SettingsError(f"{name} takes a list of values. Only {OPTIONS} has parts.")
        if isinstance(values, Mapping):
            named |= {f"{name}.{part}": each for part, each in values.items()}
        else:
            named[f"{name}.{option}" if option else name] = values
    return named


Values = Annotated[list[str | int | float | bool], Field(min_length=1)]
Varied = Annotated[dict[str, Values], BeforeValidator(flat)]


class _Varying(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_default=True)

    sweep: Varied = {}  # each value is a row of the table
    grid: Varied = {}  # only the value that validates best is

    @model_validator(mode="after")
    def _one_or_the_other(self) -> Self:
        if both := self.sweep.keys() & self.grid.keys():
            raise SettingsError(f"{min(both)} is both swept and in a grid. Leave one of them out.")
        return self


class Entry(_Varying):
    """What stands under one label."""

    algorithm: Any
    settings: dict[str, Any] = {}

    @classmethod
    def of(cls, label: str, given: Any) -> Self:
        """Without an `algorithm`, the label is one."""
        if not isinstance(given, Mapping):
            return cls(algorithm=given)
        varied = {name: given[name] for name in ("sweep", "grid") if name in given}
        own = by_name({name: value for name, value in given.items() if name not in varied})
        algorithm = own.pop("algorithm", label.lower() if label.lower() in ALGORITHMS else label)
        if "algorithm" not in given and algorithm not in ALGORITHMS and ":" not in label:
            hint = nearest(label, ALGORITHMS)
            raise SettingsError(f"{label!r} is no algorithm, so set `algorithm` under it. {hint}")
        if taken := [name for name in own if name in _THE_COMPARISONS]:
            raise SettingsError(f"{label}: {taken[0]} cannot be set for one algorithm.")
        return cls(algorithm=algorithm, settings=own, **varied)


class Plan(_Varying):
    algorithms: dict[str, Entry] = Field(_USUAL, min_length=1)
    seeds: list[int] = Field([0, 1, 2], min_length=1)
    target: float | None = Field(None, gt=0, le=1)
    paths_from: Path = Field(default_factory=Path.cwd)  # its file's folder

    @field_validator("algorithms", mode="before")
    @classmethod
    def _labelled(cls, given: Any) -> Any:
        if isinstance(given, list | tuple):
            labels = [x if isinstance(x, str) else name_of(x).rpartition(":")[2] for x in given]
            if twice := [label for label in labels if labels.count(label) > 1]:
                raise SettingsError(f"{twice[0]} is asked for twice. Give each a label of its own.")
            given = dict(zip(labels, given, strict=True))
        if not isinstance(given, Mapping):
            raise SettingsError("algorithms is a list, or a table with an entry for each label.")
        return {str(label): Entry.of(str(label), entry) for label, entry in given.items()}

    @field_validator("seeds")
    @classmethod
    def _each_once(cls, seeds: list[int]) -> list[int]:
        if len(set(seeds)) < len(seeds):
            raise SettingsError("A seed is asked for twice.")
        return seeds

    @classmethod
    def parse(cls, values: Mapping[str, Any], file: Path | None = None) -> Self:
        known = [name for name in cls.model_fields if name != "paths_from"]
        if odd := [name for name in values if name not in known]:
            hint = f"Settings go above it. {nearest(odd[0], known)}"
            raise SettingsError(f"[compare] has no {odd[0]!r}. {hint}")
        try:
            folder = file.absolute().parent if file else Path.cwd()
            return cls.model_validate({**values, "paths_from": folder})
        except ValidationError as error:
            fault = error.errors()[0]
        if isinstance(cause := fault.get("ctx", {}).get("error"), SettingsError):
            raise cause
        name = ".".join(str(part) for part in fault["loc"][:3] if isinstance(part, str))
        raise SettingsError(f"{name} cannot be {fault['input']!r}. {fault['msg']}.")

    def as_table(self) -> dict[str, Any]:
        """As a file anywhere would have it. Objects are still objects."""

        def varied(part: _Varying) -> dict[str, Any]:
            given = {"sweep": part.sweep, "grid": part.grid}
            return {kind: with_paths(each, self.paths_from) for kind, each in given.items() if each}

        entries = {
            label: {"algorithm": e.algorithm, **anchored(e.settings, self.paths_from), **varied(e)}
            for label, e in self.algorithms.items()
        }
        plain = all(entry == {"algorithm": label} for label, entry in entries.items())
        table = {"algorithms": [*entries] if plain else entries, "seeds": self.seeds}
        return table | varied(self) | ({"target": self.target} if self.target else {})


def with_paths(varied: Mapping[str, list[Any]], base: Path) -> dict[str, list[Any]]:
    """With the paths among its values made absolute."""
    return {
        name: [anchored({name: x}, base)[name] for x in values] if "." not in name else values
        for name, values in varied.items()
    }


def overridden(
    table: dict[str, Any], names: list[str] | None, given: Collection[str]
) -> dict[str, Any]:
    """A file's table, with the algorithms that options have named and without what they set."""

    def without(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        kept = {k: v for k, v in part.items() if spelt_as_setting(k) not in given}
        return kept | {kind: without(kept[kind]) for kind in ("sweep", "grid") if kind in kept}

    table, labelled = dict(without(table)), table.get("algorithms")
    if isinstance(labelled, dict) and len(set(names or ())) == len(names or ()):
        picked = labelled if names is None else names
        return table | {"algorithms": {name: without(labelled.get(name, {})) for name in picked}}
    return table if names is None else table | {"algorithms": names}
