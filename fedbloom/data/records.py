"""A listing whose labels are numbered and whose images are decoded, on its way to `Examples`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.data import cache, features, fitting, labels, scaling, withholding
from fedbloom.data.examples import Examples, checksum
from fedbloom.data.groups import Links
from fedbloom.data.holdings import Findings
from fedbloom.data.listing import Images, Listing, Reading
from fedbloom.data.problems import Problems
from fedbloom.data.schema import Schema


@dataclass(frozen=True)
class Records:
    listing: Listing
    how: Reading
    labels: Vector  # class numbers, or floats
    size: cache.Size
    images: cache.Decoded | None

    @classmethod
    def of(
        cls, listing: Listing, classes: Sequence[str], lacks: str, size: cache.Size, how: Reading
    ) -> "Records":
        numbers = labels.numbered(listing, classes, lacks, how.problems)
        size = replace(size, old=how.old)
        images = _decoded(listing, size, how)
        if how.old and images and how.known and images.pixels.shape[1:] != how.known.decoded:
            images = _decoded(listing, replace(size, shape=how.known.decoded), how)  # for `order`
        return cls(listing, how, numbers, size, images)

    @property
    def order(self) -> Vector:
        """Images are ordered by content, so that they train alike however they are listed."""
        if self.images is None:
            return np.arange(len(self.labels))
        return np.lexsort((self.images.prints, self.labels))

    @property
    def values(self) -> list[Vector]:
        """What is equal in two copies of an example."""
        if self.images:
            return [self.images.prints, self.labels]
        columns = self.listing.columns.values()
        found = (c.texts.codes if c.numbers is None and c.texts else c.numbers for c in columns)
        return [values for values in found if values is not None]

    def links(self, owners: Vector | None) -> Links:
        ids = self.listing.identifiers
        return Links(ids, self.values, bool(self.images), owners, self.how.settings)

    def findings(self, rows: Vector, whose: Vector | None, draft: Schema) -> Findings:
        """Of these rows. If they are a site's, `whose` gives each one's patient."""
        if self.how.settings.private:
            return Findings()
        if self.images:
            known = (extremes := self.images.extremes[rows])[~np.isnan(extremes)]
            return Findings(levels=fitting.rounded(known.min(), known.max()) if len(known) else ())
        # Anywhere else, it is only that a category of one row teaches nothing.
        least = 2 if whose is None else self.how.settings.min_examples
        whose = np.arange(len(rows)) if whose is None else whose
        categories, gaps = {}, []
        for name, column in self.listing.columns.items():
            form, texts = draft.form(name), column.texts
            if form.kind == "category" and texts:
                missing = "" in texts.values and texts.values.index("") in texts.codes[rows]
                if not form.categories:
                    categories[name] = fitting.commonest(
                        withholding.common(texts, rows, whose, least)
                    )
            else:
                missing = column.numbers is not None and bool(np.isnan(column.numbers[rows]).any())
            if missing:
                gaps.append(name)
        return Findings(categories=categories, gaps=tuple(gaps))

    def moments(
        self, rows: Vector, whose: Vector | None, names: Sequence[str], windows: Vector
    ) -> Vector:
        """As `fitting.Moments`. A site adds up only what `withholding.summed` allows."""
        found = [self.listing.columns[name].numbers for name in names] + [self.labels]
        chosen = (values[rows] for values in found[: len(windows)] if values is not None)
        least = self.how.settings.min_examples
        if whose is None:
            return scaling.moments(chosen, windows)
        return scaling.moments(chosen, windows, partial(withholding.summed, whose, least))

    def examples(self, schema: Schema) -> Examples:
        """In their `order`."""
        rows, targets = self.order, self.labels
        # Whether a value is too far for a scale of the server's choice would tell of it.
        too_far = Problems(ignored=True) if self.how.settings.private else self.how.problems
        if schema.label:
            targets = (targets - schema.label.mean) / schema.label.std
            for row in np.flatnonzero(far := abs(targets) > features.FARTHEST)[:3].tolist():
                cause = f"the label {self.labels[row]:g} is far beyond the training data."
                too_far.add(self.listing.places[row], cause)
            targets = np.where(far, 0, targets).astype(np.float32)[:, None]
        if self.images is None:
            inputs, total = features.encode(self.listing, schema, too_far)
            return Examples(inputs, rows, targets, checksum(self.labels, start=total))
        images = self.images
        levels = schema.levels if images.pixels.dtype == np.uint16 else ()
        for row in [] if levels else np.flatnonzero(images.clipped).tolist():
            self.how.problems.add(self.listing.places[row], cache.OUT_OF_RANGE)
        if levels or images.pixels.shape[1:] != schema.decoded:
            size = replace(self.size, shape=schema.decoded, framing=schema.framing, levels=levels)
            images = _decoded(self.listing, size, self.how) or images
        total = checksum(images.sums[rows], self.labels[rows])
        return Examples(images.pixels, rows, targets[rows], total)


def _decoded(listing: Listing, size: cache.Size, how: Reading) -> cache.Decoded | None:
    if not isinstance(listing.inputs, Images):
        return None
    folder = Path(how.settings.data_dir).expanduser() / "images"
    return cache.decoded(listing, size, folder, how.problems)
