"""A user's data as it is read from any source."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import IO, Any, TypeAlias

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.data import columns
from fedbloom.data.problems import Problems
from fedbloom.data.schema import Feature, Schema
from fedbloom.errors import DataError
from fedbloom.settings import Settings

Picture: TypeAlias = IO[bytes] | Vector  # a file, or (height, width[, channels]) values


@dataclass(frozen=True)
class Lazy(Sequence[str]):
    """Texts that are made when they are asked for, as few ever are."""

    size: int
    make: Callable[[int], str]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        chosen = range(self.size)[index]
        return [*map(self.make, chosen)] if isinstance(chosen, range) else self.make(chosen)


@dataclass(frozen=True)
class Texts:
    """A text for each row, as its position among the distinct `values`."""

    values: Sequence[str]
    codes: Vector

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Texts":
        index: dict[str, int] = {}
        codes = np.array([index.setdefault(text, len(index)) for text in texts], np.int64)
        return cls(list(index), codes)

    @classmethod
    def same(cls, text: str, count: int) -> "Texts":
        return cls([text], np.broadcast_to(0, count))

    @classmethod
    def joined(cls, parts: Sequence["Texts"]) -> "Texts":
        distinct = cls.of(value for part in parts for value in part.values)
        starts = accumulate((len(part.values) for part in parts), initial=0)
        codes = [part.codes + start for part, start in zip(parts, starts, strict=False)]
        return cls(distinct.values, distinct.codes[np.concatenate(codes)])

    def __getitem__(self, row: int) -> str:
        return self.values[int(self.codes[row])]

    def take(self, rows: Vector) -> "Texts":
        present, codes = np.unique(self.codes[rows], return_inverse=True)
        return Texts([self.values[code] for code in present.tolist()], codes)

    def tolist(self) -> list[str]:
        return [self.values[code] for code in self.codes.tolist()]

    def mapped(self, change: Callable[[str], str]) -> "Texts":
        distinct = Texts.of(map(change, self.values))
        return Texts(distinct.values, distinct.codes[self.codes])

    def first_rows(self) -> dict[str, int]:
        codes, rows = np.unique(self.codes, return_index=True)
        return {self.values[codes[i]]: int(rows[i]) for i in np.argsort(rows)}


@dataclass(frozen=True)
class Column:
    """A feature. One of yes and no, or an empty one, serves as numbers and as categories."""

    form: Feature
    numbers: Vector | None = None  # NaN is a gap
    texts: Texts | None = None  # empty text is a gap

    def serves(self, form: Feature) -> bool:
        if form.kind == "category":
            return self.texts is not None
        if self.numbers is None or self.form.kind == "empty":
            return self.numbers is not None
        if form.kind == "yes/no":
            return not ((self.numbers < 0) | (self.numbers > 1) | (self.numbers % 1 > 0)).any()
        units = {self.form.unit, form.unit}
        alike = len(units) == 1 or ("" in units and "%" not in units)
        return alike and (self.form.kind == "date") == (form.kind == "date")

    def take(self, rows: Vector) -> "Column":
        numbers = None if self.numbers is None else self.numbers[rows]
        return Column(self.form, numbers, self.texts and self.texts.take(rows))

    def as_texts(self) -> Texts:
        if self.texts or self.numbers is None:
            return self.texts or Texts.of([])
        values, codes = np.unique(self.numbers, return_inverse=True)
        return Texts([f"{value:.15g}" for value in values.tolist()], codes)


@dataclass(frozen=True)
class Images:
    """Images that have not been decoded yet."""

    names: Sequence[str]
    open: Callable[[int], Picture]
    stamp: str  # changes when any of them does

    def take(self, rows: Vector) -> "Images":
        names = Lazy(len(rows), lambda i: self.names[rows[i]])
        stamp = hashlib.sha256(self.stamp.encode() + rows.tobytes()).hexdigest()
        return Images(names, lambda i: self.open(int(rows[i])), stamp)


@dataclass(frozen=True)
class Listing:
    source: str
    places: Sequence[str]  # where each example stands, for messages
    labels: Texts | None
    inputs: Images | Mapping[str, Column]
    numbers: Vector | None = None  # the labels, if all are numbers
    owners: Texts | None = None
    identifiers: Mapping[str, Texts] = field(default_factory=dict)
    left_out: Mapping[str, str] = field(default_factory=dict)  # columns, each with the reason
    label: str = ""  # its column's name
    unnamed: int = 0  # how many columns the table has, if it has no header
    comma: bool = False  # as its decimal mark
    remarks: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.places)

    @property
    def columns(self) -> Mapping[str, Column]:
        return {} if isinstance(self.inputs, Images) else self.inputs

    def take(self, rows: Vector) -> "Listing":
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        return replace(
            self,
            places=Lazy(len(rows), lambda i: self.places[int(rows[i])]),
            labels=self.labels and self.labels.take(rows),
            inputs=self.inputs.take(rows) if isinstance(self.inputs, Images) else columns,
            numbers=None if self.numbers is None else self.numbers[rows],
            owners=self.owners and self.owners.take(rows),
            identifiers={name: texts.take(rows) for name, texts in self.identifiers.items()},
        )

    def agreeing(self, schema: Schema) -> "Listing":
        """Without the features that another file or site leaves out, and with its identifiers."""
        names = [*self.columns, *self.left_out]
        dropped, linking = (
            {names[i] for found in columns.match(wanted, names) for i in found}
            & self.columns.keys()
            for wanted in (schema.left_out, schema.identifiers)
        )
        if not dropped and linking <= self.identifiers.keys():
            return self
        return replace(
            self,
            inputs={name: column for name, column in self.columns.items() if name not in dropped},
            identifiers={n: self.columns[n].as_texts() for n in linking} | dict(self.identifiers),
        )

    def named_as(self, schema: Schema) -> "Listing":
        """With the schema's features, by its names and in its order."""
        if schema.images != isinstance(self.inputs, Images):
            kind = "images" if schema.images else "a table of features"
            raise DataError(f"{self.source} must be {kind}, like the rest of the data.")
        if schema.images:
            return self
        names = list(self.columns)
        found = columns.find_all(schema.features, names, self.source)
        chosen = {f: self.columns[names[i]] for f, i in zip(schema.features, found, strict=True)}
        for name, column in chosen.items():
            if not column.serves(form := schema.form(name)):
                raise DataError(
                    f"{self.source}: column {name!r} is of the kind {column.form.words}, and "
                    f"elsewhere of the kind {form.words}. Write it alike, or see column-kinds."
                )
        return replace(self, inputs=chosen)


@dataclass(frozen=True)
class Reading:
    """How a listing is to be read."""

    settings: Settings
    problems: Problems
    known: Schema | None = None  # if given, its features are read as it says, and no others
    labelled: bool = True

    @property
    def old(self) -> bool:
        """Whether it is for a run that is stored in format 1."""
        return self.known is not None and self.known.format == 1


Read: TypeAlias = Callable[[Reading], Listing]


def joined(parts: Sequence[Listing], schema: Schema) -> Listing:
    """One listing of several, under the schema's names."""
    first, *_ = parts = [part.agreeing(schema).named_as(schema) for part in parts]
    if len(parts) == 1:
        return first
    starts = list(accumulate(map(len, parts), initial=0))

    def through(get: Callable[[Any, int], Any]) -> Callable[[int], Any]:
        return lambda row: get(parts[i := bisect_right(starts, row) - 1], row - starts[i])

    inputs: Images | Mapping[str, Column] = {
        name: _column([part.columns[name] for part in parts], schema.form(name))
        for name in first.columns
    }
    if schema.images:
        stamps = "".join(part.inputs.stamp for part in parts if isinstance(part.inputs, Images))
        names = Lazy(starts[-1], through(lambda part, i: part.inputs.names[i]))
        opener = through(lambda part, i: part.inputs.open(i))
        inputs = Images(names, opener, hashlib.sha256(stamps.encode()).hexdigest())
    return Listing(
        source=", ".join(part.source for part in parts),
        places=Lazy(starts[-1], through(lambda part, i: part.places[i])),
        labels=_texts([part.labels for part in parts]),
        inputs=inputs,
        numbers=_numbers([part.numbers for part in parts]),
        owners=_texts([part.owners for part in parts]),
        identifiers=identifiers_of(parts),
        remarks=[f"{part.source}: {remark}" for part in parts for remark in part.remarks],
    )


def _column(parts: Sequence[Column], form: Feature) -> Column:
    return Column(form, _numbers([c.numbers for c in parts]), _texts([c.texts for c in parts]))


def _numbers(parts: Sequence[Vector | None]) -> Vector | None:
    known = [part for part in parts if part is not None]
    return np.concatenate(known) if len(known) == len(parts) else None


def _texts(parts: Sequence[Texts | None]) -> Texts | None:
    known = [part for part in parts if part is not None]
    return Texts.joined(known) if len(known) == len(parts) else None


def identifiers_of(parts: Sequence[Listing]) -> dict[str, Texts]:
    """A file that lacks one has gaps there."""
    names = {columns.key(name): name for part in reversed(parts) for name in part.identifiers}
    held = [{columns.key(name): texts for name, texts in p.identifiers.items()} for p in parts]
    gaps = [Texts.same("", len(part)) for part in parts]
    return {
        name: Texts.joined([own.get(key, gap) for own, gap in zip(held, gaps, strict=True)])
        for key, name in names.items()
    }
