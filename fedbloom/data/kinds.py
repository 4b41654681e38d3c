"""Reads one column of a table as what it holds: numbers, yes and no, dates, categories or text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from fedbloom.core.wire import Vector
from fedbloom.data import dates, numbers, sheets, spellings
from fedbloom.data.identifiers import FREE_TEXT, MANY, RARE
from fedbloom.data.listing import Column, Texts
from fedbloom.data.problems import Problems
from fedbloom.data.schema import NUMBER, Feature
from fedbloom.data.sheets import Cells
from fedbloom.data.spellings import FLAGS, NO_NUMBER

_JUDGED = 2000  # distinct values, by which a column's kind is known
_COMMON = 10
_LARGEST = 1e100  # its square can be summed


@dataclass
class Reader:
    name: str
    cells: Cells
    mark: str
    places: Sequence[str]
    problems: Problems
    advice: str = "Mend it, or see the settings missing-values, column-kinds and ignore-columns."
    most_levels: int = 12  # distinct values, which may be levels such as 1, 2 and 3+
    common: int = _COMMON  # rows. A level that so many hold is no slip

    def judged(self) -> Column | str:
        """The column, or why it is none for a model."""
        if self._plain is not None and not np.isnan(self._plain).all():
            return self._as_numbers(NUMBER)
        values, counts = self._known
        if not values:
            return Column(Feature(kind="empty"), np.full(len(self.cells), np.nan), self._texts())
        if self.answers():
            return self.read(Feature(kind="yes/no"))
        if any(character.isdecimal() for value in values for character in value):
            sample = pa.array(values, pa.string())
            dated = ~np.isnan(dates.parse(sample).years)
            if dated.all() or 2 * counts[dated & dates.in_full(sample)].sum() > counts.sum():
                return self.read(Feature(kind="date"))
            if self._are_numbers(sample, unit := numbers.common_unit(values[:100])):
                return self.read(Feature(unit=unit))
        if len(values) > MANY and 2 * counts[counts < _COMMON].sum() > counts.sum():
            words = sum(len(value.split()) for value in values) / len(values)
            return FREE_TEXT if words > 3.5 else RARE
        return self.read(Feature(kind="category"))

    def read(self, form: Feature) -> Column:
        if form.kind == "category":
            return Column(Feature(kind="category"), None, self._texts())
        return self._as_dates(form) if form.kind == "date" else self._as_numbers(form)

    def as_declared(self, form: Feature) -> Column:
        unit = self.own_unit() if form.kind == "number" else ""
        column = self.read(form.model_copy(update={"unit": unit}))
        held = [text for text in column.texts.values if text] if column.texts else []
        if form.categories and held and set(held).isdisjoint(form.categories):
            cause = f"column {self.name!r} holds {held[:3]}, and nothing that column-kinds lists."
            self.problems.add(self.places[0], cause)
        return column

    def answers(self) -> bool:
        """Whether it says yes and no, in words. A lone F is more often a woman than false."""
        values = self._known[0] if self._plain is None else []
        answers = {FLAGS.get(value.lower()) for value in values}
        return None not in answers and (len(answers) == 2 or any(len(text) > 1 for text in values))

    def own_unit(self) -> str:
        return "" if self._plain is not None else numbers.common_unit(self._known[0][:100])

    def _are_numbers(self, sample: Cells, unit: str) -> bool:
        """Whether what is no number is a slip, and not a level or a code."""
        values, counts = self._known
        good = ~np.isnan(numbers.parse(sample, self.mark, unit))
        meant = good | numbers.meant(sample)
        if len(values) <= self.most_levels:
            levels = not good.all() and (counts[~good] >= self.common).all()
            measured = any(re.search(r"\d[.,]\d", value) for value in values) and meant.all()
            return bool(measured or (not levels and 2 * counts[good].sum() >= counts.sum()))
        codes = sum(bool(re.match(r"[^\W\d].*\d", values[i])) for i in np.flatnonzero(~meant))
        most = 2 * counts[meant].sum() >= counts.sum() or meant.sum() >= 10 * (~meant).sum()
        return bool(most) and codes < _COMMON

    def _as_numbers(self, form: Feature) -> Column:
        found, texts = None if form.unit == "%" else self._plain, None
        if form.kind == "yes/no" or found is None:
            distinct, codes = self._coded
            found = numbers.parse(distinct, self.mark, form.unit)
            if form.kind == "yes/no" or (
                len(distinct) <= self.most_levels and np.isnan(found).all()
            ):
                answers = [FLAGS.get(text.lower(), np.nan) for text in distinct.to_pylist()]
                found = np.where(np.isnan(found), answers, found)
            like = f"a number like 1{self.mark}5" + (f" in {form.unit}" if form.unit else "")
            if form.kind == "yes/no":
                texts, like = self._texts(), "yes or no"
                found[(found != 0) & (found != 1)] = np.nan
            self._complain(self._slips(found)[codes], f"not {like}")
            found = found[codes]
        self._complain(abs(found) > _LARGEST, "which is too large")
        bare = Feature(kind=form.kind, unit=form.unit) if texts or form.unit else NUMBER
        return Column(bare, found, texts)

    def _as_dates(self, form: Feature) -> Column:
        distinct, codes = self._coded
        years, order, unclear = dates.parse(distinct, form.order)
        like = f"one that is {order}" if order else "one like 2024-01-31"
        self._complain(self._slips(years)[codes], f"not a date: give {like}")
        if unclear.any():
            row = int(unclear[codes].argmax())
            self.problems.add(
                self.places[row],
                f"column {self.name!r} holds {distinct[codes[row]].as_py()!r}, whose day may come "
                "first or second. Write it like 2024-01-31, or call the column 'day-first' or "
                "'month-first' in column-kinds.",
            )
        return Column(Feature(kind="date", order=order), years[codes])

    def _slips(self, found: Vector) -> Vector:
        """Which of the distinct values are neither read nor a gap."""
        unread = np.isnan(found)
        unread[unread] = ~sheets.among(self._coded[0].filter(unread), NO_NUMBER)
        return unread

    def _complain(self, wrong: Vector, what: str) -> None:
        for row in np.flatnonzero(wrong)[:3].tolist():  # a whole column would drown all else
            text = str(self.cells[row].as_py())[:40]
            cause = f"column {self.name!r} holds {text!r}, {what}. {self.advice}"
            self.problems.add(self.places[row], cause)

    def _texts(self) -> Texts:
        distinct, codes = self._coded
        return Texts(distinct.to_pylist(), codes).mapped(spellings.category)

    @cached_property
    def _plain(self) -> Vector | None:
        return numbers.plain(self.cells, self.mark)

    @cached_property
    def _coded(self) -> tuple[Cells, Vector]:
        return sheets.coded(self.cells)

    @cached_property
    def _known(self) -> tuple[list[str], Vector]:
        """The first distinct values that are no gap, and how many rows hold each."""
        distinct, codes = self._coded
        values = distinct[:_JUDGED].to_pylist()
        kept = [i for i, value in enumerate(values) if value.lower() not in NO_NUMBER]
        return [values[i] for i in kept], np.bincount(codes, minlength=len(values))[kept]
