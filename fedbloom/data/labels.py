"""Turns labels into class numbers, in an order that depends on nothing but the labels."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.data.listing import Listing, Problems
from fedbloom.errors import DataError, legible

_MISSING = {"na", "n/a", "#n/a", "nan", "null", "?"}
_NUMBER = re.compile(r"[-+]?\d{1,30}([.,]\d+)?")


def clean(label: str) -> str:
    """One spelling for what spreadsheets write in several: 3, 3.0, "3,00" and 03 are "3"."""
    label = unicodedata.normalize("NFC", legible(label).strip()).replace("\xa0", " ")
    if whole := re.fullmatch(r"([-+]?\d{1,30})([.,]0{1,2})?", label):
        return str(int(whole[1]))
    return label.replace(",", ".") if _NUMBER.fullmatch(label) else label


def loosely(label: str) -> str:
    """Labels that are the same in this spelling are probably one class."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".,;")


def ordered(names: Iterable[str]) -> tuple[str, ...]:
    """Numbers by value, then text alphabetically, with site2 before site10."""

    def rank(name: str) -> tuple[float, str, str]:
        padded = re.sub(r"\d+", lambda digits: digits[0].zfill(30), name.casefold())
        return float(name) if _NUMBER.fullmatch(name) else np.inf, padded, name

    return tuple(sorted(set(names), key=rank))


def classes_of(listing: Listing, problems: Problems) -> tuple[str, ...]:
    """The labels that occur. Reports those that look like slips."""
    texts = dict(zip(reversed(listing.labels), reversed(listing.places), strict=True))
    first = {clean(text): texts[text] for text in dict.fromkeys(listing.labels) if clean(text)}
    if len(first) > max(20, len(listing.labels) / 2):
        raise DataError(
            f"{listing.source} has {len(first)} different labels in {len(listing.labels)} "
            "examples: these are not classes. Check label-column. For regression, use a Task."
        )
    _check_spellings(listing.places, listing.labels, problems)
    seen: dict[str, str] = {}
    for name, place in first.items():
        if "\n" in name or "\r" in name:  # an open quote has swallowed the rows below
            problems.add(place, "the label runs over several lines. Is a quote left open?")
        elif name.casefold() in _MISSING:
            problems.add(place, f"the label {name!r} looks missing. If it is a class, set classes.")
        elif (other := seen.setdefault(loosely(name), name)) != name:
            advice = "If they are two classes, list all in classes."
            problems.add(place, f"the label {name!r} is spelt {other!r} elsewhere. {advice}")
    return ordered(first)


def owners_of(listing: Listing, problems: Problems) -> tuple[tuple[str, ...], Vector | None]:
    """The clients that the client column names, and the number of each example's."""
    if listing.owners is None:
        return (), None
    _check_spellings(listing.places, listing.owners, problems)
    names = [clean(text) for text in listing.owners]
    for place, name in zip(listing.places, names, strict=True):
        if not name:
            problems.add(place, "the client is empty.")
    index = {name: i for i, name in enumerate(ordered(names))}
    return tuple(index), np.array([index[name] for name in names])


def _check_spellings(places: Sequence[str], texts: Sequence[str], problems: Problems) -> None:
    """Side by side, 01 and 1, or 250.0 and 250.00, may be two codes. 1 and 1.0 are one number."""
    spellings: dict[str, str] = {}
    for text in dict.fromkeys(texts):
        name, spelling = clean(text), re.sub(r"[.,]0$", "", text.strip())
        if name.isdecimal() and (other := spellings.setdefault(name, spelling)) != spelling:
            advice = "Spell them alike, or give them names that are not numbers."
            problems.add(places[texts.index(text)], f"{text!r} may be {other!r} or not. {advice}")


def number(listing: Listing, classes: Sequence[str], lacks: str, problems: Problems) -> Vector:
    index = {name: i for i, name in enumerate(classes)}
    known = {text: index.get(clean(text), -1) for text in set(listing.labels)}
    numbers = np.array([known[text] for text in listing.labels], np.int64)
    for i in np.flatnonzero(numbers < 0).tolist():
        label, place = clean(listing.labels[i]), listing.places[i]
        problems.add(
            place, f"the label {label[:60]!r} {lacks}." if label else "the label is empty."
        )
    return numbers
