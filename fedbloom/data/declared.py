"""What the setting column-kinds says of a table's columns."""

from collections.abc import Sequence
from typing import Any

from fedbloom.data import columns, spellings
from fedbloom.data.schema import Feature, Scale
from fedbloom.settings import Settings, number_range


def _by_column(settings: Settings, names: Sequence[str]) -> dict[str, Any]:
    kinds = settings.column_kinds
    matches = columns.match(list(kinds), names)
    return {
        names[i]: kind for kind, found in zip(kinds.values(), matches, strict=True) for i in found
    }


def forms(settings: Settings, names: Sequence[str]) -> dict[str, Feature]:
    return {name: _form(kind) for name, kind in _by_column(settings, names).items()}


def scales(settings: Settings, names: Sequence[str]) -> dict[str, Scale]:
    """A range spans four deviations."""
    ranges = {name: number_range(kind) for name, kind in _by_column(settings, names).items()}
    return {n: Scale(mean=sum(r) / 2, std=(r[1] - r[0]) / 4) for n, r in ranges.items() if r}


def _form(kind: Any) -> Feature:
    if isinstance(kind, list):
        names = dict.fromkeys(spellings.category(str(name)) for name in kind)
        return Feature(kind="category", categories=tuple(filter(None, names)))
    if kind in ("day-first", "month-first"):
        return Feature(kind="date", order=kind)
    return Feature(kind="number" if number_range(kind) else kind)
