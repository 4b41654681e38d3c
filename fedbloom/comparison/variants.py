"""Which runs a plan is made of: each variant of each algorithm, with each seed."""

import hashlib
import itertools
import math
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedbloom import choice
from fedbloom.comparison.plan import OPTIONS, SPLITTING, Entry, Plan
from fedbloom.config import anchored
from fedbloom.errors import SettingsError
from fedbloom.isolation import isolated
from fedbloom.method import Method, method_for
from fedbloom.settings import DEFAULTS, VALIDATION, Settings

MOST_RUNS = 10_000
_LONGEST_NAME = 225  # bytes: a folder's may have 255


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
    def split(self) -> list[Any]:
        """Where this is equal, a seed scores the same examples."""
        values, unread = self.settings.values(), self.settings.unread()
        return [values[name] for name in SPLITTING if name not in unread]

    def folder(self, seed: int) -> str:
        return f"{self.stem}_seed={seed}"

    def values(self, seed: int) -> dict[str, Any]:
        return self.settings.values() | {"seed": seed, **self.settings.objects}


def spelt(point: Mapping[str, Any]) -> str:
    """An option goes by its short name, unless a setting has that."""
    names = (name if _option(name) in DEFAULTS else _option(name) for name in point)
    return " ".join(f"{name}={value}" for name, value in zip(names, point.values(), strict=True))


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
        for swept, tried in itertools.product(_points(sweep), [*_points(grid)]):
            try:
                variant, duplicate = _variant(label, plan.algorithms[label], base, swept, tried)
            except SettingsError as error:
                error.add_note(f"This stops {label}, so nothing was run.")
                raise
            # Release 0.1 ran every value for every algorithm. One of those runs will do.
            found.setdefault(variant.name, duplicate if begun(duplicate) else variant)
    variants = [*found.values()]
    _check(plan, base, variants)
    return variants


def needs(variants: list[Variant], base: Mapping[str, Any]) -> dict[str, Any]:
    """Settings that all runs get, so that they train on the same examples and are scored alike."""
    shared: dict[str, Any] = {}
    unscored = not all(variant.settings.fraction_evaluate for variant in variants)
    if unscored and any(variant.personal for variant in variants):
        shared["fraction-evaluate"] = 1.0
    patient = {bool(variant.settings.patience) for variant in variants}
    choosing = len(patient) > 1 or any(variant.tried for variant in variants)
    if choosing and base.get("validation", "auto") == "auto":
        shared["validation"] = VALIDATION
    return shared


def default_folder(base: Mapping[str, Any]) -> Path:
    """Named after the shared settings, so that repeating a command finds its runs again."""
    return Path.cwd() / "runs" / f"compare-{_digest(base)}"


def _varied(plan: Plan, entry: Entry) -> tuple[dict[str, list[Any]], ...]:
    """The sweep and the grid. What an algorithm says itself takes the place of the shared ones."""
    own = {*entry.settings, *entry.sweep, *entry.grid}
    with suppress(SettingsError):  # `_variant` tells of it
        own |= {f"{OPTIONS}.{name}" for name in _options(entry.settings)}
    pairs = (plan.sweep, entry.sweep), (plan.grid, entry.grid)
    return tuple({k: v for k, v in shared.items() if k not in own} | its for shared, its in pairs)


def _points(varied: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(varied, point, strict=True)) for point in itertools.product(*varied.values()))


def _variant(
    label: str, entry: Entry, base: Mapping[str, Any], swept: dict[str, Any], tried: dict[str, Any]
) -> tuple[Variant, Variant]:
    """Without the values that it does not use, and then with them."""
    whole, method = _made(entry, base, swept | tried)
    taken = whole.algorithm_options
    unread = {*method.unread(), *[OPTIONS] * (not taken)}
    unread |= {n for n in swept | tried if n.startswith(f"{OPTIONS}.") and _option(n) not in taken}
    used = [{k: v for k, v in point.items() if k not in unread} for point in (swept, tried)]
    settings = whole if used == [swept, tried] else _made(entry, base, used[0] | used[1])[0]

    def named(settings: Settings, point: Mapping[str, Any]) -> Variant:
        stem = _stem(label, entry, point, method)
        return Variant(label, used[0], used[1], settings, method.personal, stem)

    return named(settings, used[0] | used[1]), named(whole, swept | tried)


def _made(
    entry: Entry, base: Mapping[str, Any], point: Mapping[str, Any]
) -> tuple[Settings, Method]:
    """A built-in algorithm gets only those of the shared options that it has."""
    values = {**base, **entry.settings, **{k: v for k, v in point.items() if "." not in k}}
    values |= {"algorithm": entry.algorithm, "seed": 0, "out": ""}
    settings = Settings.parse(anchored(DEFAULTS | values, Path.cwd()))
    offered = _options(base) | settings.algorithm_options | _swept_options(point)
    own = {*_options(entry.settings), *_swept_options(entry.sweep | entry.grid)}
    taken = {k: v for k, v in offered.items() if k in own or choice.takes(settings, k)}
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


def _stem(label: str, entry: Entry, point: Mapping[str, Any], method: Method) -> str:
    """A label stands for other runs once its settings are edited, so those add a digest."""
    stem = re.sub(r"[^\w.=-]+", "_", " ".join(filter(None, [label, spelt(point)])))
    own = {"label": label, "algorithm": method.settings.algorithm, **entry.settings}
    if not isinstance(entry.algorithm, str):
        own[OPTIONS] = method.settings.algorithm_options
    plain = label == entry.algorithm or label.lower() == entry.algorithm
    if plain and not entry.settings and len(stem.encode()) <= _LONGEST_NAME:
        return stem
    return f"{stem.encode()[:150].decode(errors='ignore')}_{_digest(own | dict(point))}"


def _digest(values: Mapping[str, Any]) -> str:
    texts = sorted((k, re.sub(r" at 0x\w+", "", str(value))) for k, value in values.items())
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:8]


def _check(plan: Plan, base: Mapping[str, Any], variants: list[Variant]) -> None:
    stems: dict[str, Variant] = {}
    for variant in variants:
        if (other := stems.setdefault(variant.stem.lower(), variant)) is not variant:
            raise SettingsError(f"{other.name} and {variant.name} would share a folder.")
    offered = {*_options(base), *_swept_options(plan.sweep | plan.grid)}
    for text in (plan.sweep | plan.grid).get(OPTIONS, ()):
        offered |= {*_options({OPTIONS: text})}
    if unused := offered.difference(*(variant.settings.algorithm_options for variant in variants)):
        raise SettingsError(f"None of these algorithms has the option {min(unused)!r}.")
