"""Turns a table's cells into a listing: labels, identifiers, and either features or images."""

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.data import columns, declared, folders, footers, format1, identifiers, numbers, sheets
from fedbloom.data.identifiers import COUNTER, IDENTIFIER, RARE, Sign
from fedbloom.data.kinds import Reader
from fedbloom.data.labels import FEW_CLASSES
from fedbloom.data.listing import Column, Images, Listing, Reading, Texts
from fedbloom.data.problems import Problems
from fedbloom.data.schema import Feature
from fedbloom.data.sheets import Sheet
from fedbloom.data.spellings import GAPS
from fedbloom.errors import DataError

_NO_LABEL = "without a label"


class Contents:
    def __init__(
        self, sheet: Sheet, how: Reading, path: Path | None = None, images: Images | None = None
    ) -> None:
        """Its images are those that it lists beside `path`, or else `images`, one for each row."""
        self.sheet = sheet.with_gaps(how.settings.missing_values)
        self.how, self.path, self.images = how, path, images
        self.header, self.mark = list(sheet.header or ()), "."
        known, source = how.known, sheet.source
        wanted = columns.find_all(known.features, self.header, source) if known else None
        self.roles = r = columns.assign(self.header, how.settings, source, wanted, how.labelled)
        taken = {r.label, r.path, r.client, r.group, *r.ignored}
        rest = [i for i in range(len(self.header)) if i not in taken]
        if path is None:
            self.roles = r = replace(r, path=None)
        elif r.path is None and not wanted:
            self.roles = r = replace(r, path=self._ids_of_images(rest, path))
        pictures = images is not None or r.path is not None
        if known and known.images and not pictures:
            raise DataError(f"{source} has no column of image paths. Name it with path-column.")
        self.features = [] if pictures else rest if wanted is None else wanted

    def listing(self) -> Listing:
        lines, r, known = self.sheet.lines, self.roles, self.how.known
        if not (self.how.old and self.how.labelled):
            categories = (
                {c for form in known.forms.values() for c in form.categories} if known else ()
            )
            footer = footers.find(self.sheet, r.label, categories)
            self.sheet = self.sheet.without(footer, "of totals or notes")
        values = self._read_labels()
        if not len(self.sheet.lines):
            raise DataError(f"{self.sheet.source} has no row with a label.")
        self._check_short_rows()
        found = self._read_features()
        features = {name: column for name, column in found.items() if isinstance(column, Column)}
        inputs: Images | dict[str, Column] = features
        if self.how.old and self.how.labelled:
            cells = [self.sheet.columns[i] for i in self.features]
            inputs = format1.with_its_zeros(features, cells, self.mark)
        if self.images is not None:
            inputs = self.images.take(np.searchsorted(lines, self.sheet.lines))
        elif r.path is not None and self.path:
            names = sheets.as_text(self.sheet.columns[r.path]).to_pylist()
            inputs = folders.listed(names, self.path, self.sheet.places, self.how.problems)
        named = [i for i, name in enumerate(self.header) if self._links(i, found.get(name))]
        left_out = {self.header[i]: IDENTIFIER for i in named if i != r.path}
        left_out = {name: why for name, why in left_out.items() if name not in features}
        left_out |= {name: why for name, why in found.items() if isinstance(why, str)}
        return Listing(
            source=self.sheet.source,
            places=self.sheet.places,
            labels=self._labels,
            inputs=inputs,
            numbers=values,
            owners=None if r.client is None else sheets.texts(self.sheet.columns[r.client]),
            identifiers={self.header[i]: sheets.texts(self.sheet.columns[i]) for i in named},
            left_out=left_out | {self.header[i]: "ignored" for i in r.ignored},
            label="" if r.label is None else self.header[r.label],
            unnamed=0 if self.sheet.headed else len(self.header),
            comma=self.mark == ",",
            remarks=self.sheet.remarks,
        )

    def _ids_of_images(self, rest: list[int], path: Path) -> int | None:
        """A column such as image_id, if its first image is there."""
        for i in rest:
            name = self.header[i]
            if not (self.how.known or len(rest) == 1 or re.search("image|img", name.lower())):
                continue
            named = identifiers.sign(name) >= Sign.THING or columns.key(name) == "imageindex"
            if named and folders.Finder(path).find(str(self.sheet.columns[i][0].as_py())):
                return i
        return None

    def _read_labels(self) -> Vector | None:
        """Leaves out the rows that have none, and gives the others' as numbers if they are such."""
        s, known, label = self.how.settings, self.how.known, self.roles.label
        if label is not None:
            gaps = GAPS - {*map(str.lower, known.classes if known else s.classes)}
            unlabelled = sheets.among(self.sheet.columns[label], gaps)
            self.sheet = self.sheet.without(unlabelled, _NO_LABEL)
        asked = bool(known.label) if known else s.label_kind == "number"
        classes = not asked and (known or s.classes or s.label_kind == "class")
        numeric = [] if label is None or classes else [label]
        wary = bool(known and known.comma)
        self.mark = s.decimal or numbers.decimal_mark(self.sheet, self.features + numeric, wary)
        if not numeric:
            return None
        reader = self._reader(numeric[0], self.how.problems)
        reader.advice = "Mend it, or if the labels are classes set label-kind to class."
        reader.most_levels, reader.common = 2 * FEW_CLASSES, 2  # as in 2, 3, ... 10, J, Q, K
        column = reader.read(Feature(unit=reader.own_unit())) if asked else reader.judged()
        if not isinstance(column, Column) or column.form.kind != "number":
            return None
        assert column.numbers is not None
        values, unknown = column.numbers, np.isnan(column.numbers)
        if unknown.any() and not asked and len(np.unique(values)) <= FEW_CLASSES:
            return None  # such as 0, 1 and "unknown"
        self.sheet = self.sheet.without(unknown, _NO_LABEL)
        return values[~unknown]

    def _check_short_rows(self) -> None:
        """A cell that is lacking shifts the others. But some exports omit empty ends of rows."""
        if self.sheet.lengths is None or not self.features:
            return
        short = np.flatnonzero(self.sheet.lengths <= max(self.features))
        if len(short) > max(2, len(self.sheet.lines) / 10):
            said = f"took the missing ends of {len(short):,} short rows for gaps"
            self.sheet = replace(self.sheet, remarks=[*self.sheet.remarks, said])
            return
        for row in short[:5].tolist():
            cause = f"it has fewer cells than the table's {len(self.header)}. Add the empty ones."
            self.how.problems.add(self.sheet.places[row], cause)

    def _read_features(self) -> dict[str, Column | str]:
        known, found = self.how.known, dict[str, Column | str]()
        told = declared.forms(self.how.settings, self.header)
        for place, i in enumerate(self.features):
            name, reader = self.header[i], self._reader(i, self.how.problems)
            if name in found:
                raise DataError(f"{self.sheet.source} has two columns named {name!r}. Rename one.")
            if i and not name and not known:
                raise DataError(
                    f"{self.sheet.source}: column {i + 1} has values, but no name in the header. "
                    "Name it. If the header is another row, name its label with label-column."
                )
            if known:
                form = known.form(known.features[place])
                order = told[name].order if name in told else ""
                reader.advice = "Mend it, or if it stands for a gap name it in missing-values."
                found[name] = reader.read(
                    form.model_copy(update={"order": order}) if order else form
                )
            elif name in told:
                found[name] = reader.as_declared(told[name])
            else:
                found[name] = self._judged(reader)
        return found

    def _judged(self, reader: Reader) -> Column | str:
        if identifiers.sign(reader.name) >= Sign.THING and not reader.answers():
            return IDENTIFIER  # whatever it holds
        column = reader.judged()
        if isinstance(column, str):
            return IDENTIFIER if identifiers.sign(reader.name) >= Sign.WHO else column
        return identifiers.reason_against(reader.name, column) or column

    def _links(self, i: int, found: Column | str | None) -> bool:
        """Whether a column shows which rows belong together. One that is ignored still can."""
        r, name = self.roles, self.header[i]
        if i in (r.group, r.label, r.client, r.path):
            return i == r.group or (i == r.path and identifiers.sign(name) >= Sign.THING)
        if self.how.known:
            named = found is None and identifiers.sign(name) >= Sign.INDEX
            return named or columns.key(name) in self._known_identifiers
        found = found or self._judged(self._reader(i, Problems(ignored=True)))
        if isinstance(found, str):
            return found in (IDENTIFIER, COUNTER, RARE)
        return self._labels is not None and identifiers.gives_labels_away(found, self._labels)

    @cached_property
    def _known_identifiers(self) -> set[str]:
        return {*map(columns.key, self.how.known.identifiers if self.how.known else ())}

    @cached_property
    def _labels(self) -> Texts | None:
        label = self.roles.label
        return None if label is None else sheets.texts(self.sheet.columns[label])

    def _reader(self, i: int, problems: Problems) -> Reader:
        cells = self.sheet.columns[i]
        mark = self.mark if sheets.is_text(cells) else "."
        return Reader(self.header[i], cells, mark, self.sheet.places, problems)
