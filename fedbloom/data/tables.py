"""Reads a CSV of image paths, or of numeric features, with a label column."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.data import columns, folders, numbers, sheets
from fedbloom.data.listing import Images, Listing, Problems
from fedbloom.data.sheets import Sheet, key
from fedbloom.errors import DataError
from fedbloom.settings import Settings


def read(
    path: Path,
    settings: Settings,
    problems: Problems,
    features: Sequence[str] | None = None,
    labelled: bool = True,
) -> Listing:
    """`features` are the columns to read: none for images. By default the header decides."""

    def is_header(keys: Collection[str]) -> bool:
        if labelled:
            return columns.has_label(keys, settings)
        wanted = {*map(key, features or ())} or {key(settings.path_column), *columns.PATHS}
        return not wanted.isdisjoint(keys)

    advice = "no header names the columns that the model was trained on."
    if labelled:
        name = repr(settings.label_column or "label")
        advice = f"no header names a column {name}. Name the labels' column with label-column."
    sheet = sheets.read(path, settings.encoding, is_header, advice)
    where = columns.assign(sheet.header, settings, str(path), features, labelled)
    if where.path is None and not where.features:
        raise DataError(f"{path} has no column of image paths (path-column), nor of features.")

    places, texts = [], (where.label, where.path, where.client)
    kept: dict[int, list[str]] = {i: [] for i in texts if i is not None}
    unnamed = [i for i, name in enumerate(sheet.header) if not name and i]
    for place, cells in _rows(sheet):
        places.append(place)
        if any(cells[len(sheet.header) :]):
            problems.add(place, f"it has more cells than the header's {len(sheet.header)}.")
        elif where.features and any(cells[i] for i in unnamed):
            problems.add(place, "it has a value in a column without a name.")
        for i, values in kept.items():
            values.append(cells[i])
    if not places:
        raise DataError(f"{path} has no rows below its header.")

    inputs: Images | Vector
    if where.path is None:
        inputs = _features(sheet, where.features, len(places), settings.decimal, problems)
    else:
        files = [path.parent / name.replace("\\", "/") for name in kept[where.path]]
        inputs = folders.image_files(files)
    return Listing(
        source=str(path),
        places=places,
        labels=[] if where.label is None else kept[where.label],
        inputs=inputs,
        features=tuple(features or (sheet.header[i] for i in where.features)),
        owners=None if where.client is None else kept[where.client],
    )


def _rows(sheet: Sheet) -> Iterator[tuple[str, list[str]]]:
    for line, cells in sheet.rows():
        yield f"{sheet.path}, line {line}", cells + [""] * (len(sheet.header) - len(cells))


def _features(sheet: Sheet, chosen: list[int], count: int, mark: str, problems: Problems) -> Vector:
    if not mark:
        cells = ((place, row[i]) for place, row in _rows(sheet) for i in chosen)
        mark = numbers.decimal_mark(cells, sheet.separator)
    values, faults = np.zeros((count, len(chosen))), dict.fromkeys(chosen, 0)
    for out, (place, row) in zip(values, _rows(sheet), strict=True):
        texts = [row[i] for i in chosen]
        if mark == "." and "_" not in "".join(texts):  # Python would take 1_000 for a number
            with contextlib.suppress(ValueError):
                out[:] = texts
                if np.isfinite(out).all():
                    continue
        for j, (i, text) in enumerate(zip(chosen, texts, strict=True)):
            number = numbers.parse(text, mark)
            out[j] = number or 0
            faults[i] += number is None
            if number is None and faults[i] <= 5:  # a column of text would drown all else
                what = f"holds {text[:40]!r}, not a number like 1{mark}5" if text else "is empty"
                advice = "Mend it, or name the column in ignore-columns."
                problems.add(place, f"column {sheet.header[i]!r} {what}. {advice}")
    return values
