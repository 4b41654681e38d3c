"""Turns a table's cells into a listing: labels, identifiers, and either features or images."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.data import columns, declared, folders, identifiers, numbers, sheets
from fedbloom.data.identifiers import Sign
from fedbloom.data.kinds import IDENTIFIER, Reader
from fedbloom.data.listing import Column, Images, Listing, Reading, Texts
from fedbloom.data.problems import Problems
from fedbloom.data.schema import Feature
from fedbloom.data.sheets import Sheet
from fedbloom.data.spellings import GAPS
from fedbloom.errors import DataError

_TOTALS = {"total", "total:", "totals", "grand total", "sum", "summe", "average", "合计", "总计"}
_NO_LABEL = "without a label"


class Contents:
    def __init__(
        self, sheet: Sheet, how: Reading, path: Path | None = None, images: Images | None = None
    ) -> None:
        """Its images are those that it lists beside `path`, or else `images`, one for each row."""
        self.sheet, self.how, self.path, self.images = sheet, how, path, images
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
        lines, r = self.sheet.lines, self.roles
        if not (self.how.old and self.how.labelled):
            self._drop_footer()
        values = self._read_labels()
        if not len(self.sheet.lines):
            raise DataError(f"{self.sheet.source} has no row with a label.")
        found = self._read_features()
        left_out = {name: why for name, why in found.items() if isinstance(why, str)}
        inputs: Images | dict[str, Column]
        inputs = {name: column for name, column in found.items() if isinstance(column, Column)}
        if self.images is not None:
            inputs = self.images.take(np.searchsorted(lines, self.sheet.lines))
        elif r.path is not None and self.path:
            names = sheets.as_text(self.sheet.columns[r.path]).to_pylist()
            inputs = folders.listed(names, self.path, self.sheet.places, self.how.problems)
        named = self._identifiers(left_out)
        left_out |= {self.header[i]: "ignored" for i in r.ignored}
        return Listing(
            source=self.sheet.source,
            places=self.sheet.places,
            labels=self._texts(r.label),
            inputs=inputs,
            numbers=values,
            owners=self._texts(r.client),
            identifiers={self.header[i]: sheets.texts(self.sheet.columns[i]) for i in named},
            left_out={self.header[i]: IDENTIFIER for i in named if i != r.path} | left_out,
            label="" if r.label is None else self.header[r.label],
            unnamed=0 if self.sheet.headed else len(self.header),
            remarks=self.sheet.remarks,
        )

    def _ids_of_images(self, rest: list[int], path: Path) -> int | None:
        """A column such as image_id, if its first image is there."""
        for i in rest:
            name = self.header[i]
            likely = self.how.known or len(rest) == 1 or re.search("image|img", name.lower())
            named = identifiers.sign(name) >= Sign.THING or columns.key(name) == "imageindex"
            first = str(self.sheet.columns[i][0].as_py()) if likely and named else ""
            if first and folders.Finder(path).find(first):
                return i
        return None

    def _drop_footer(self) -> None:
        """Below its rows, a spreadsheet often sums them up, or has a note in its first column."""
        count, (first, *rest) = len(self.sheet.lines), self.sheet.columns
        if count <= 10:
            return
        footer = np.zeros(count, bool)
        for cells in filter(sheets.is_text, [first, *rest[:2], *rest[-1:]]):
            if sheets.among(cells[-3:], _TOTALS).any():
                found = sheets.among(cells, _TOTALS)
                footer |= found & ~found[:-3].any()
        for row in reversed(
            range(count - 3, count) if len(rest) > 1 and sheets.is_text(first) else ()
        ):
            worded = not re.fullmatch(r"\S*\d\S*", first[row].as_py())  # and so no id
            if not (footer[row] or (worded and all(sheets.blank(c[row:][:1])[0] for c in rest))):
                break
            footer[row] = True
        self.sheet = self.sheet.without(footer, "of totals or notes")

    def _read_labels(self) -> Vector | None:
        """Leaves out the rows that have none, and gives the others' as numbers if they are such."""
        s, known, label = self.how.settings, self.how.known, self.roles.label
        if label is not None:
            gaps = GAPS - {*map(str.lower, known.classes if known else s.classes)}
            self.sheet = self.sheet.without(
                sheets.among(self.sheet.columns[label], gaps), _NO_LABEL
            )
        asked = bool(known.label) if known else s.label_kind == "number"
        classes = not asked and (known or s.classes or s.label_kind == "class")
        numeric = [] if label is None or classes else [label]
        self.mark = s.decimal or numbers.decimal_mark(self.sheet, self.features + numeric)
        if not numeric:
            return None
        reader = self._reader(numeric[0], self.how.problems)
        reader.advice = "Mend it, or if the labels are classes set label-kind to class."
        column = reader.read(Feature(unit=reader.own_unit())) if asked else reader.judged()
        if not isinstance(column, Column) or column.form.kind != "number":
            return None
        assert column.numbers is not None
        values, unknown = column.numbers, np.isnan(column.numbers)
        if unknown.any() and not asked and len(np.unique(values)) <= 20:
            return None  # such as 0, 1 and "unknown"
        self.sheet = self.sheet.without(unknown, _NO_LABEL)
        return values[~unknown]

    def _read_features(self) -> dict[str, Column | str]:
        known, found = self.how.known, dict[str, Column | str]()
        told = declared.forms(self.how.settings, self.header)
        for place, i in enumerate(self.features):
            name, reader = self.header[i], self._reader(i, self.how.problems)
            if name in found or (i and not name and not known):
                what = (
                    f"two columns named {name!r}" if name else "values in a column without a name"
                )
                raise DataError(f"{self.sheet.source} has {what}. Give each its own name.")
            if known:
                form = known.form(known.features[place])
                order = told[name].order if name in told else ""
                form = form.model_copy(update={"order": order}) if order else form
                found[name] = column = reader.read(form)
                if self.how.old and self.mark == "," and column.numbers is not None:
                    found[name] = Column(form, column.numbers + 0.0)  # its checksum has no -0
            elif name in told:
                form = told[name]
                unit = reader.own_unit() if form.kind == "number" else ""
                found[name] = reader.read(form.model_copy(update={"unit": unit}))
            else:
                found[name] = self._judged(reader)
        return found

    def _judged(self, reader: Reader) -> Column | str:
        if identifiers.sign(reader.name) >= Sign.THING and not reader.answers():
            return IDENTIFIER  # whatever it holds
        column = reader.judged()
        if isinstance(column, str):
            return IDENTIFIER if identifiers.sign(reader.name) >= Sign.WHO else column
        return IDENTIFIER if identifiers.in_column(reader.name, column) else column

    def _identifiers(self, left_out: dict[str, str]) -> list[int]:
        """Also among the columns that are ignored: they still show which rows belong together."""
        r, known, features = self.roles, self.how.known, set(self.features)

        def identifies(i: int) -> bool:
            name = self.header[i]
            if i == r.group or i in features:
                return i == r.group or left_out.get(name) == IDENTIFIER
            if i in (r.label, r.path, r.client):
                return i == r.path and identifiers.sign(name) >= Sign.THING
            if known:
                listed = columns.key(name) in map(columns.key, known.identifiers)
                return listed or identifiers.sign(name) >= Sign.INDEX
            return self._judged(self._reader(i, Problems())) == IDENTIFIER

        return [i for i in range(len(self.header)) if identifies(i)]

    def _reader(self, i: int, problems: Problems) -> Reader:
        cells = self.sheet.columns[i]
        mark = self.mark if sheets.is_text(cells) else "."
        return Reader(self.header[i], cells, mark, self.sheet.places, problems)

    def _texts(self, i: int | None) -> Texts | None:
        return None if i is None else sheets.texts(self.sheet.columns[i])
