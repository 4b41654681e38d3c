"""Which runs a plan is made of: each variant of each algorithm, with each seed."""

import itertools
import math
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedbloom import choice
from fedbloom.comparison import naming
from fedbloom.comparison.plan import OPTIONS, SPLITTING, Entry, Plan
from fedbloom.config import anchored
from fedbloom.errors import SettingsError
from fedbloom.isolation import isolated
from fedbloom.method import Method, method_for
from fedbloom.settings import DEFAULTS, VALIDATION, Settings

MOST_RUNS = 10_000


@dataclass(frozen=True, eq=False)
class Variant:
    label: str
    swept: Mapping[str, Any]
    tried: Mapping[str, Any]  # its point of the grid
    settings: Settings  # with seed 0
    personal: bool  # whether its clients have models of their own
    stem: str  # of its runs' folders

    @property
    def group(self) -> str:
        """The name of its row in the table."""
        return " ".join(filter(None, [self.label, spelt(self.swept)]))

    @property
    def name(self) -> str:
        return " ".join(filter(None, [self.group, spelt(self.tried)]))

    @property
    def split(self) -> dict[str, Any]:
        """Where this is equal, a seed scores the same examples."""
        s = self.settings
        values = s.values() | {"validation": s.validation_share} | dict.fromkeys(s.unread())
        private = s.private and s.validation_share > 0  # then the test set gives up a part
        return {name: values[name] for name in SPLITTING} | {"differential privacy": private}

    @property
    def alone(self) -> bool:
        return self.settings.algorithm == "local"

    def folder(self, seed: int) -> str:
        return f"{self.stem}seed={seed}"

    def values(self, seed: int) -> dict[str, Any]:
        return self.settings.values() | {"seed": seed, **self.settings.objects}


def spelt(point: Mapping[str, Any]) -> str:
    """An option goes by its short name, unless a setting has that."""
    names = (name if _option(name) in DEFAULTS else _option(name) for name in point)
    return " ".join(f"{name}={value}" for name, value in zip(names, point.values(), strict=True))


def differing(variants: Sequence[Variant]) -> list[str]:
    """What makes them split the data in different ways."""
    first, *others = (variant.split for variant in variants)
    return [name for name in first if any(other[name] != first[name] for other in others)]


def variants_of(
    plan: Plan, base: Mapping[str, Any], begun: Callable[[Variant], bool] = lambda _: False
) -> list[Variant]:
    """Each checked, and without the swept values that it would not use."""
    asked = {label: _varied(plan, entry) for label, entry in plan.algorithms.items()}
    each = (math.prod(map(len, (sweep | grid).values())) for sweep, grid in asked.values())
    if (count := sum(each) * len(plan.seeds)) > MOST_RUNS:
        raise SettingsError(f"That is {count:,} runs, and the most are {MOST_RUNS:,}.")
    found: dict[str, Variant] = {}
    for label, (sweep, grid) in asked.items():
        maker = _Maker(plan, label, base)
        for swept in _points(sweep):
            try:
                made = maker.variants(swept, [*_points(grid)])
            except SettingsError as error:
                error.add_note(f"This stops {label}, so nothing was run.")
                raise
            for variant, whole in made:
                # Release 0.1 ran every value for every algorithm. One of those runs will do.
                found.setdefault(variant.name, whole if begun(whole) else variant)
    variants = [*found.values()]
    _check(plan, base, variants)
    return variants


def needs(variants: list[Variant], base: Mapping[str, Any]) -> dict[str, Any]:
    """Settings that all runs get, so that they train on the same examples and are scored alike."""
    shared: dict[str, Any] = {}
    unscored = not all(variant.settings.fraction_evaluate for variant in variants)
    partly = any(variant.settings.fraction_evaluate < 1 for variant in variants)
    if any((unscored and v.personal) or (partly and v.alone) for v in variants):
        shared["fraction-evaluate"] = 1.0
    patient = {bool(variant.settings.patience) for variant in variants}
    choosing = len(patient) > 1 or any(variant.tried for variant in variants)
    if choosing and base.get("validation", "auto") == "auto":
        shared["validation"] = VALIDATION
    return shared


def _varied(plan: Plan, entry: Entry) -> tuple[dict[str, list[Any]], ...]:
    """The sweep and the grid. What an algorithm says itself takes the place of the shared ones."""
    own = {*entry.settings, *entry.sweep, *entry.grid}
    with suppress(SettingsError):  # `_Maker` tells of it
        own |= {f"{OPTIONS}.{name}" for name in _options(entry.settings)}
    pairs = (plan.sweep, entry.sweep), (plan.grid, entry.grid)
    return tuple({k: v for k, v in shared.items() if k not in own} | its for shared, its in pairs)


def _points(varied: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(varied, point, strict=True)) for point in itertools.product(*varied.values()))


class _Maker:
    """Of one label's variants."""

    def __init__(self, plan: Plan, label: str, base: Mapping[str, Any]) -> None:
        self._plan, self._label, self._entry = plan, label, (entry := plan.algorithms[label])
        # A site that trains alone waits for no cohort.
        self._idle = {"fraction-train", "stragglers"} if entry.algorithm == "local" else set()
        self._idle -= {*entry.settings, *entry.sweep, *entry.grid}
        self._base = {name: value for name, value in base.items() if name not in self._idle}
        own = {"algorithm": entry.algorithm, **entry.settings}
        plain = entry.algorithm in (label, label.lower()) and not entry.settings
        self._own = ({} if plain else own) | naming.objects_in({**base, **own})

    def variants(
        self, swept: dict[str, Any], grid: list[dict[str, Any]]
    ) -> list[tuple[Variant, Variant]]:
        """Each without the values that it does not use, and then with them."""
        wholes = [self._made(swept | tried) for tried in grid]
        reads = [self._read(swept | tried, *made) for tried, made in zip(grid, wholes, strict=True)]
        row = {name: value for name, value in swept.items() if any(name in each for each in reads)}
        pairs = []
        for tried, (whole, method), read in zip(grid, wholes, reads, strict=True):
            used = {name: value for name, value in tried.items() if name in read}
            lean = whole if row | used == swept | tried else self._made(row | used)[0]
            first, second = (
                Variant(self._label, row, used, settings, method.personal, self._stem(point))
                for settings, point in ((lean, row | used), (whole, swept | tried))
            )
            pairs.append((first, second))
        return pairs

    def _stem(self, point: Mapping[str, Any]) -> str:
        return naming.stem(" ".join(filter(None, [self._label, spelt(point)])), self._own)

    def _read(self, point: Mapping[str, Any], settings: Settings, method: Method) -> set[str]:
        taken = settings.algorithm_options
        unread = {*method.unread(), *self._idle, *[OPTIONS] * (not taken)}
        return {n for n in point if n not in unread and ("." not in n or _option(n) in taken)}

    def _made(self, point: Mapping[str, Any]) -> tuple[Settings, Method]:
        """A built-in algorithm gets only those of the shared options that it has."""
        entry, base = self._entry, self._base
        own = entry.settings | {k: v for k, v in point.items() if "." not in k}
        values = {**base, **anchored(own, self._plan.paths_from)}
        values |= {"algorithm": entry.algorithm, "seed": 0, "out": ""}
        settings = Settings.parse(anchored(DEFAULTS | values, Path.cwd()))
        if _swept_options(point) and not isinstance(entry.algorithm, str | type):
            raise SettingsError("An object's options are fixed. To vary them, give its class.")
        offered = _options(base) | settings.algorithm_options | _swept_options(point)
        its = {*_options(entry.settings), *_swept_options(entry.sweep | entry.grid)}
        taken = {k: v for k, v in offered.items() if k in its or choice.takes(settings, k)}
        with isolated():
            return (settings := settings.replace(algorithm_options=taken)), method_for(settings)


def _options(values: Mapping[str, Any]) -> dict[str, Any]:
    return Settings.parse({OPTIONS: values.get(OPTIONS, "")}).algorithm_options


def _option(name: str) -> str:
    return name.removeprefix(f"{OPTIONS}.")


def _swept_options(point: Mapping[str, Any]) -> dict[str, Any]:
    return {_option(name): typed(value) for name, value in point.items() if "." in name}


def typed(value: Any) -> Any:
    """A number or a switch from the command line, where all is text."""
    with suppress(tomllib.TOMLDecodeError):
        if isinstance(value, str) and re.fullmatch(r"[-+\d.e]+|true|false", value):
            return tomllib.loads(f"value = {value}")["value"]
    return value


def _check(plan: Plan, base: Mapping[str, Any], variants: list[Variant]) -> None:
    stems: dict[str, Variant] = {}
    for variant in variants:
        if (other := stems.setdefault(variant.stem.lower(), variant)) is not variant:
            raise SettingsError(f"{other.name} and {variant.name} would share a folder.")
    firsts: dict[str, Variant] = {}
    for variant in variants:
        if odd := differing([firsts.setdefault(variant.group, variant), variant]):
            raise SettingsError(
                f"The grid of {variant.group} varies {odd[0]}, which decides the examples that are "
                "scored, so it cannot choose. Sweep that setting. An algorithm's own option is "
                f"{OPTIONS}.NAME."
            )
    offered = {*_options(base), *_swept_options(plan.sweep | plan.grid)}
    for text in (plan.sweep | plan.grid).get(OPTIONS, ()):
        offered |= {*_options({OPTIONS: text})}
    if unused := offered.difference(*(variant.settings.algorithm_options for variant in variants)):
        raise SettingsError(f"None of these algorithms has the option {min(unused)!r}.")
