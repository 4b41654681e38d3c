"""Reads labels: as numbers, or as classes in an order that depends on nothing but the labels."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, TypeAlias

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.data.listing import Listing, Texts
from fedbloom.data.problems import Problems
from fedbloom.data.spellings import FLAGS
from fedbloom.errors import DataError, legible
from fedbloom.settings import Settings

Kind: TypeAlias = Literal["class", "number", "either"]
_NUMBER = re.compile(r"[-+]?\d{1,30}([.,]\d+)?")
FEW_CLASSES = 20  # distinct numbers, which are taken for classes


def clean(label: str) -> str:
    """As it is written, but for what spreadsheets add: 3.0 and "3,00" are 3, and 007 stays."""
    label = unicodedata.normalize("NFC", legible(label).strip()).replace("\xa0", " ")
    if not _NUMBER.fullmatch(label):
        return label
    return re.sub(r"\.00?$", "", label.replace(",", "."))


def value_of(label: str) -> str:
    """One spelling for a number's: 7 for 007, and 0.5 for 0.50."""
    if not _NUMBER.fullmatch(label):
        return label
    whole, _, fraction = label.partition(".")
    return f"{'-' * (label[0] == '-')}{abs(int(whole))}.{fraction}".rstrip("0").rstrip(".")


def loosely(label: str) -> str:
    """Labels that are the same in this spelling are probably one class."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".,;")


def ordered(names: Iterable[str]) -> tuple[str, ...]:
    """Numbers by value, then text alphabetically, with site2 before site10."""

    def rank(name: str) -> tuple[float, str, str]:
        padded = re.sub(r"\d+", lambda digits: digits[0].zfill(30), name.casefold())
        return float(name.replace(",", ".")) if _NUMBER.fullmatch(name) else np.inf, padded, name

    return tuple(sorted(set(names), key=rank))


def kind_of(listing: Listing, settings: Settings) -> Kind:
    if settings.label_kind == "number" and listing.numbers is None:
        raise DataError(f"label-kind is number, but the labels of {listing.source} are not.")
    if settings.label_kind == "number":
        return "number"
    if settings.label_kind == "class" or settings.classes or listing.numbers is None:
        return "class"
    values, counts = np.unique(listing.numbers, return_counts=True)
    if (values % 1).any():
        return "number" if len(values) > min(FEW_CLASSES, max(5, len(listing) / 2)) else "class"
    # Classes that are numbered leave no number out, and are of about one size.
    numbered = values[0] in (0, 1) and np.ptp(values) < len(values)
    even = counts.min() >= max(2, counts.mean() / 20)
    return "class" if len(values) <= FEW_CLASSES or (numbered and even) else "either"


def classes_of(listing: Listing, problems: Problems) -> tuple[str, ...]:
    """The labels that occur. Reports those that look like slips."""
    assert listing.labels is not None
    if (count := len(listing.labels.values)) > max(FEW_CLASSES, len(listing) / 2):
        raise DataError(
            f"{listing.source} has {count} different labels in {len(listing)} examples: these are "
            "not classes. Check label-column and label-kind."
        )
    first = listing.labels.mapped(clean).first_rows()
    _check_zeros(first, listing.places, problems)
    seen: dict[str, str] = {}
    for name, row in first.items():
        if "\n" in name or "\r" in name:  # an open quote has swallowed the rows below
            cause = "the label runs over several lines. Is a quote left open?"
            problems.add(listing.places[row], cause)
        elif (other := seen.setdefault(loosely(name), name)) != name:
            cause = f"the label {name!r} is spelt {other!r} elsewhere."
            problems.add(listing.places[row], f"{cause} If they are two, list all in classes.")
    return _merged(first)


def common_classes(sites: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """Of several sites or files, which must write their labels alike."""
    sites = {site: names for site, names in sites.items() if names}
    numeric = {s: all(map(_NUMBER.fullmatch, names)) for s, names in sites.items()}
    worded = [s for s, names in sites.items() if not any(map(_NUMBER.fullmatch, names))]
    spellings: dict[str | float, tuple[str, str]] = {}
    answers = all(name.lower() in FLAGS for names in sites.values() for name in names)
    for site, names in sites.items():
        clash = [(worded[0], sites[worded[0]][0])] if numeric[site] and worded else []
        for name in names:
            meaning = FLAGS[name.lower()] if answers else loosely(name)
            for where, other in (*clash, spellings.setdefault(meaning, (site, name))):
                if other != name and where != site:
                    raise DataError(
                        f"{where} has the label {other!r}, and {site} has {name!r}. Write the "
                        "labels alike, or if they all are classes list them in classes."
                    )
    return _merged(name for names in sites.values() for name in names)


def _merged(names: Iterable[str]) -> tuple[str, ...]:
    """A number keeps its leading zeros, which a workbook drops, but no trailing ones."""
    spellings = sorted(set(names), key=lambda name: (len(name.partition(".")[0]), -len(name), name))
    return ordered({value_of(name): name for name in spellings}.values())


def owners_of(listing: Listing, problems: Problems) -> tuple[tuple[str, ...], Vector | None]:
    """The clients that the client column names, and the number of each example's."""
    if listing.owners is None:
        return (), None
    owners = listing.owners.mapped(clean)
    _check_zeros(first := owners.first_rows(), listing.places, problems)
    empty = owners.codes == (owners.codes[first[""]] if "" in first else -1)
    for row in np.flatnonzero(empty).tolist():
        problems.add(
            listing.places[row], "the client is empty. Fill in its client-column, or remove it."
        )
    return (names := ordered(first)), positions(owners, names)


def _check_zeros(first: Mapping[str, int], places: Sequence[str], problems: Problems) -> None:
    """Side by side, 01 and 1 may be two codes."""
    spellings: dict[str, str] = {}
    for name in filter(str.isdecimal, first):
        if (other := spellings.setdefault(name.lstrip("0"), name)) != name:
            advice = "Spell them alike, or give them names that are not numbers."
            problems.add(places[first[name]], f"{name!r} may be {other!r} or not. {advice}")


def positions(texts: Texts, names: Sequence[str]) -> Vector:
    index = {value_of(name): i for i, name in enumerate(names)} | {
        n: i for i, n in enumerate(names)
    }
    known = [index.get(text, index.get(value_of(text), -1)) for text in texts.values]
    return np.array(known, np.int64)[texts.codes]


def numbered(listing: Listing, classes: Sequence[str], lacks: str, problems: Problems) -> Vector:
    """Each example's class. Without `classes`, its label as a number."""
    if not classes:
        if listing.numbers is None:
            raise DataError(f"The labels of {listing.source} must be numbers, like the others.")
        return listing.numbers
    assert listing.labels is not None
    found = positions(labels := listing.labels.mapped(clean), classes)
    for row in np.flatnonzero(found < 0).tolist():
        problems.add(listing.places[row], f"the label {labels[row][:60]!r} {lacks}.")
    return found
