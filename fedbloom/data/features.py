"""Turns a table's columns into a model's inputs, as the schema says.

The inputs are each number, date and yes/no in the order of the features; then each category of
each feature that has some; and last, for each feature with `gaps`, whether it is missing.
"""

import numpy as np
import psutil
import torch

from fedbloom.core.wire import Vector
from fedbloom.data.examples import checksum
from fedbloom.data.listing import Column, Listing
from fedbloom.data.problems import Problems
from fedbloom.data.schema import Feature, Schema
from fedbloom.errors import DataError

_ROWS = 2**13  # at a time
FARTHEST = 1e15  # deviations. Beyond that, a model's sums may not be finite


def encode(listing: Listing, schema: Schema, problems: Problems) -> tuple[Vector, int]:
    """The inputs, and a checksum of the values that they were made from."""
    columns = listing.named_as(schema).columns
    forms = [schema.form(name) for name in columns]
    values = [*map(_values, columns.values(), forms)]
    numeric = np.flatnonzero([form.kind != "category" for form in forms])
    gapped = np.flatnonzero([form.gaps for form in forms])
    log = np.array([schema.log or form.log for form in forms])[numeric]
    mean, std = (
        np.array(given or [usual] * len(forms))[numeric, None]
        for given, usual in ((schema.mean, 0.0), (schema.std, 1.0))
    )
    if (needed := 4 * len(listing) * schema.shape[0]) > psutil.virtual_memory().available:
        raise DataError(
            f"{listing.source} makes {schema.shape[0]:,} inputs a row, which need {needed:,} bytes "
            "and more than are free. Name columns of many categories in ignore-columns."
        )
    inputs, total = np.zeros((len(listing), *schema.shape), np.float32), 0
    for start in range(0, len(listing), _ROWS):
        block = np.stack([column[start : start + _ROWS] for column in values])
        total, out = checksum(block.T, start=total), inputs[start : start + _ROWS]
        scaled = (block[numeric] - mean) / std
        scaled[log] = torch.from_numpy(scaled[log]).asinh().numpy()
        for i, row in np.argwhere(far := abs(scaled) > FARTHEST)[:5].tolist():
            name, value = schema.features[numeric[i]], block[numeric[i], row]
            cause = f"column {name!r} holds {value:g}, which is far beyond the training data."
            problems.add(listing.places[start + row], cause)
        out[:, : len(numeric)] = np.where(far | np.isnan(scaled), 0, scaled).T
        first = len(numeric)
        for i in (i for i, form in enumerate(forms) if form.categories):
            rows = np.flatnonzero(block[i] >= 0)
            out[rows, first + block[i, rows].astype(np.int64)] = 1
            first += len(forms[i].categories)
        out[:, first:] = np.isnan(block[gapped]).T
    return inputs, total


def unseen(listing: Listing, schema: Schema) -> dict[str, int]:
    """For each feature, how many rows hold a category that the model does not know."""
    found = listing.named_as(schema).columns
    kinds = {name: form for name, form in schema.forms.items() if form.kind == "category"}
    counts = {name: int((_values(found[name], form) == -1).sum()) for name, form in kinds.items()}
    return {name: count for name, count in counts.items() if count}


def _values(column: Column, form: Feature) -> Vector:
    """A category's position, or -1 if it has none. NaN is a gap."""
    if form.kind != "category":
        assert column.numbers is not None
        return column.numbers
    assert column.texts is not None
    index = {name: float(i) for i, name in enumerate(form.categories)} | {"": np.nan}
    return np.array([index.get(text, -1.0) for text in column.texts.values])[column.texts.codes]
