"""What a site, or one file of several, tells of its data, and the schema that all then agree on."""

import statistics
from collections.abc import Mapping, Sequence

from pydantic import BaseModel, Field, NonNegativeInt

from fedbloom.data import columns, declared, labels
from fedbloom.data.listing import Images, Listing, Reading
from fedbloom.data.schema import FORMAT, Feature, Scale, Schema
from fedbloom.errors import DataError, nearest
from fedbloom.settings import Settings


class Findings(BaseModel):
    """Once the features are agreed."""

    count: NonNegativeInt = 0  # of examples
    held: NonNegativeInt = 0  # of those, for evaluation
    scored: bool = False  # whether these are enough to send their scores
    validation: NonNegativeInt = 0  # and the same two for its validation examples
    validated: bool = False
    patients: NonNegativeInt = 0  # that it trains on
    # Of training rows alone, and none of it under differential privacy:
    categories: dict[str, tuple[str, ...]] = {}  # by column, the common ones
    gaps: tuple[str, ...] = ()  # the columns that have some
    levels: tuple[float, ...] = ()  # the darkest and the brightest, roughly, in deep images


class Holdings(BaseModel):
    count: NonNegativeInt = 0
    label: str = ""  # its column
    label_kind: labels.Kind = "class"
    classes: tuple[str, ...] = ()  # only if the settings list none
    withheld: int = Field(default=0, exclude=True)  # how many more it has, which it does not tell
    shape: tuple[int, ...] = ()  # of its images
    features: dict[str, Feature] = {}
    left_out: dict[str, str] = {}  # columns, each with the reason
    identifiers: tuple[str, ...] = ()
    unnamed: NonNegativeInt = 0
    comma: bool = False
    absent: tuple[str, ...] = ()  # columns that the settings name, and it has not

    @classmethod
    def of(cls, listing: Listing, how: Reading) -> "Holdings":
        kind, images = labels.kind_of(listing, how.settings), isinstance(listing.inputs, Images)
        told = kind == "class" and not how.settings.classes
        return cls(
            count=len(listing),
            label=listing.label,
            label_kind=kind,
            classes=labels.classes_of(listing, how.problems) if told else (),
            shape=(0, 0, 0) if images else (),
            features={name: column.form for name, column in listing.columns.items()},
            left_out=dict(listing.left_out),
            identifiers=tuple(listing.identifiers),
            unnamed=listing.unnamed,
            comma=listing.comma,
            absent=_absent(listing, how.settings),
        )


def agree(sites: Mapping[str, Holdings], settings: Settings) -> Schema:
    """One schema for all, with nothing fitted yet."""
    (first, sample), *_ = sites.items()
    for name, site in sites.items():
        if bool(site.shape) != bool(sample.shape):
            raise DataError(f"Of {first} and {name}, one has images and the other a table.")
    _check_names(sites, settings)
    schema = Schema(
        format=FORMAT,
        classes=(classes := _classes(sites, settings)),
        label=None if classes else Scale(),
        shape=(shape := _shape([site.shape for site in sites.values()])),
        decoded=shape,
        identifiers=tuple(dict.fromkeys(n for site in sites.values() for n in site.identifiers)),
        left_out=tuple(left_out(sites)),
        label_column=sample.label,
        comma=any(site.comma for site in sites.values()),
        unnamed=sample.unnamed,
    )
    return schema if shape else schema.with_features(_features(sites, settings))


def _absent(listing: Listing, settings: Settings) -> tuple[str, ...]:
    others = [*listing.left_out, settings.client_column]
    named = (
        (settings.ignore_columns, others),
        (list(settings.column_kinds), [*others, *listing.columns, listing.label]),
    )
    return tuple(
        name
        for wanted, names in named
        for name, found in zip(wanted, columns.match(wanted, names), strict=True)
        if not found
    )


def _check_names(sites: Mapping[str, Holdings], settings: Settings) -> None:
    """A column that all are told of must be in one file at least, and a site's own in its file."""
    for where, site in sites.items():
        for name in site.absent:
            common = name in settings.ignore_columns or name in settings.column_kinds
            if not common or all(name in other.absent for other in sites.values()):
                setting = "column-kinds" if name in settings.column_kinds else "ignore-columns"
                advice = nearest(name, [other for other in site.features if other != name])
                raise DataError(f"{where} has no column {name!r} ({setting}). {advice}")


def left_out(sites: Mapping[str, Holdings]) -> dict[str, str]:
    """What one site leaves out, all do."""
    found, used = {}, {columns.key(name) for site in sites.values() for name in site.features}
    for where, site in sites.items():
        for name, why in site.left_out.items():
            alone = len(sites) > 1 and columns.key(name) in used
            found[columns.key(name)] = name, f"{why} in {where}" if alone else why
    return dict(found.values())


def _classes(sites: Mapping[str, Holdings], settings: Settings) -> tuple[str, ...]:
    """None, if the label is a number."""
    kinds = {site.label_kind: name for name, site in sites.items()}
    if "number" in kinds:
        return ()
    if name := kinds.get("either"):
        raise DataError(
            f"The label {sites[name].label or 'y'!r} of {name} has many whole numbers, which may "
            "be classes or a number to predict. Set label-kind to class or number."
        )
    told = {name: site.classes for name, site in sites.items()}
    classes = tuple(map(labels.clean, settings.classes)) or labels.common_classes(told)
    if len(classes) < 2 and len(sites) == 1:
        raise DataError(
            f"{next(iter(sites))} has only the class {classes[0]!r}; it needs two or more."
        )
    return checked(classes)


def checked(classes: tuple[str, ...]) -> tuple[str, ...]:
    if len(classes) < 2:
        raise DataError(
            f"The sites name only the classes {list(classes)}, and there must be two or more. A "
            "site withholds one that fewer than min-examples patients have: list all in classes."
        )
    return classes


def _shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    if not shapes[0]:
        return ()
    sides = shapes[0][1:]
    if any(shape[1:] != sides for shape in shapes):
        sides = (statistics.median_low(max(shape[1:]) for shape in shapes),) * 2
    return (max(shape[0] for shape in shapes), *sides)


def _features(sites: Mapping[str, Holdings], settings: Settings) -> dict[str, Feature]:
    unwanted = list(left_out(sites))
    kept = {name: _without(site, unwanted) for name, site in sites.items()}
    (first, names), *_ = ((name, list(forms)) for name, forms in kept.items())
    forms: dict[str, dict[str, Feature]] = {name: {} for name in names}
    for site, own in kept.items():
        theirs, matches = list(own), columns.match(names, list(own))
        met = {i for found in matches for i in found[:1]}
        odd = [name for name, found in zip(names, matches, strict=True) if len(found) != 1]
        if odd := odd + [name for i, name in enumerate(theirs) if i not in met]:
            raise DataError(
                f"Only one of {first} and {site} has the columns {odd[:10]}. Name them alike, or "
                "leave them out with ignore-columns. Or if one holds no examples, move it out."
            )
        for name, (i,) in zip(names, matches, strict=True):
            forms[name][site] = own[theirs[i]]
    if not forms:
        why = ", ".join(f"{name!r} ({reason})" for name, reason in left_out(sites).items())
        but = f" Left out: {why[:300]}. To keep one, say what it is in column-kinds." * bool(why)
        raise DataError(
            f"{first} has no column of image paths (path-column), nor of features.{but}"
        )
    agreed = {name: _one_form(name, by_site) for name, by_site in forms.items()}
    for name, form in declared.forms(settings, names).items():
        agreed[name] = agreed[name].model_copy(update={"categories": form.categories})
    return agreed


def _without(site: Holdings, unwanted: Sequence[str]) -> dict[str, Feature]:
    names = [*site.features, *site.left_out]
    dropped = {names[i] for found in columns.match(unwanted, names) for i in found}
    return {name: form for name, form in site.features.items() if name not in dropped}


def _one_form(name: str, sites: Mapping[str, Feature]) -> Feature:
    """An empty column fits any, and yes and no fit both numbers and categories."""
    if len(forms := set(sites.values())) == 1:
        return forms.pop()
    said = {form.words: (site, form) for site, form in sites.items() if form.kind != "empty"}
    if "category" in said:
        said.pop("yes/no", None)
    if "yes/no" in said or any(form.unit not in ("", "%") for _, form in said.values()):
        said.pop("number", None)  # each file then checks that its numbers are 1 and 0
    (words, (site, form)), *others = said.items()
    if others:
        raise DataError(
            f"The column {name!r} is of the kind {words} in {site}, and {others[0][0]} in "
            f"{others[0][1][0]}. Write it alike, or say what it is in column-kinds."
        )
    orders = {form.order for form in sites.values()} - {""}
    return Feature(kind=form.kind, unit=form.unit, order=orders.pop() if len(orders) == 1 else "")
