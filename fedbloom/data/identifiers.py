"""Knows a column of identifiers: by its name, or by its values."""

import re
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.data.listing import Column, Texts
from fedbloom.data.schema import NUMBER

# Why a column is no feature.
IDENTIFIER, COUNTER, RARE = "identifier", "numbers the rows", "too many different values"
FREE_TEXT, SPLIT = "free text", "names a split, which only test-data can give"
MANY = 20  # different values


class Sign(IntEnum):
    """What a column's name says of it."""

    NOTHING = 0
    NUMBERING = 1  # row, No.: an identifier if no value repeats
    WHO = 2  # subject, name: an identifier, unless it has a few words such as yes and no
    INDEX = 3  # what an export adds: an identifier, unless it has fractions
    THING = 4  # ward_id, visit id
    PERSON = 5  # id, patient_nbr, MRN


_PEOPLE = "patient|paciente|subject|subj|person|participant|user|pseudonym|患者|病人"
_WHO = f"{_PEOPLE}|case|sample|specimen|record|customer|client|member|donor|animal|student"
_OWNERS = f"{_WHO}|pat|pt|usubj|fall|lesion|nhs|chart|account"  # of a number or an id
_SIGNS = {
    Sign.PERSON: r"[per]?id( ?(no|nr|nbr|num|number))?|mrn|ssn|seqn|姓名|病历号|住院号|"
    rf"id ?({_OWNERS})|patient\w+id|(.* )?"
    rf"({_OWNERS})(en|s)? ?(code ?)?(id|no|nr|nbr|num|number|nummer|code|key|name|ref|#|编号)",
    Sign.THING: r"(.* )?(id|uid|uuid|guid|identifier|编号)|id .*|hospital (no|number)|"
    r"\w*(row|image|img|study|visit|stay|encounter|admission)id",
    Sign.INDEX: r"|#|idx|index|row ?number|unnamed \d+|index level \d+|序号",
    Sign.WHO: rf"{_WHO}|((first|last|full|sur) ?)?name",
    Sign.NUMBERING: r"row|(.* )?(no|nr|nbr|number|nummer|#)",
}
_SPLITS = {"", "train", "training", "test", "testing", "val", "valid", "validation"}


@lru_cache(16)
def sign(name: str) -> Sign:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|#|[^\W\dA-Za-z_]+", name)
    text = " ".join(words).lower()
    return next((s for s, pattern in _SIGNS.items() if re.fullmatch(pattern, text)), Sign.NOTHING)


def in_path(path: str) -> str:
    """The number of the patient that it names, as patient003_slice2.png does, or empty text."""
    found = re.search(rf"(?<![a-z])({_PEOPLE}|pid|case|sub|pat|pt)[-_ ]?(\d+)", path.lower())
    return found[2] if found else ""


def reason_against(name: str, column: Column) -> str:
    """Why it is no feature, where its name leaves that open. Empty text if it is one."""
    if column.form.kind == "category" and column.texts:
        if {"train", "test"} <= set(column.texts.values) <= _SPLITS:
            return SPLIT
        return IDENTIFIER if _in_categories(name, column.texts) else ""
    values = _whole_numbers(column)
    return "" if values is None else _in_numbers(sign(name), values)


def gives_labels_away(column: Column, labels: Texts) -> bool:
    """Many whole numbers that repeat, each mostly with one label, in no order: patients?"""
    values = _whole_numbers(column)
    if values is None or not _one_label_each(values[:2000], labels.codes[:2000]):
        return False
    known = ~np.isnan(values)
    _, first = np.unique(values[known], return_index=True)
    if not (MANY <= len(first) <= known.sum() / 2 and _one_label_each(values, labels.codes)):
        return False
    each = labels.codes[known][first]
    return bool((np.diff(each) != 0).mean() > _unequal_by_chance(each) / 2)


def _one_label_each(values: Vector, labels: Vector) -> bool:
    order = np.argsort(values)
    again, allowed = np.diff(values[order]) == 0, max(0.02, _unequal_by_chance(labels) / 4)
    return bool((np.diff(labels[order])[again] != 0).sum() <= allowed * again.sum())


def _unequal_by_chance(labels: Vector) -> float:
    return float(1 - np.square(np.bincount(labels) / len(labels)).sum())


def _in_numbers(said: Sign, values: Vector) -> str:
    known = values[~np.isnan(values)]
    if said >= Sign.WHO:
        return IDENTIFIER if said == Sign.INDEX or len(np.unique(known)) > 2 else ""
    if not (len(known) and _distinct(known[:1000]) and _distinct(known)):
        return ""
    if said == Sign.NUMBERING:
        return IDENTIFIER
    in_order = abs(np.sign(np.diff(known)).sum()) == len(known) - 1
    # Among n whole numbers that are measured, within a range of n^2 / 20, ten pairs would be equal.
    close = np.ptp(known) < len(known) ** 2 / 20
    return COUNTER if (len(known) >= MANY and close) or (len(known) >= 50 and in_order) else ""


def _in_categories(name: str, texts: Texts) -> bool:
    said, values, rows = sign(name), [text for text in texts.values if text], len(texts.codes)
    if said == Sign.WHO:
        least = 3 if re.fullmatch(_PEOPLE, name.strip().lower()) else 10
        return len(values) >= min(least, rows) or all(re.search(r"\d", text) for text in values)
    return said == Sign.INDEX or (said == Sign.NUMBERING and len(values) == rows) or _serial(values)


def _serial(values: Sequence[str]) -> bool:
    """Such as P001, P002 and so on."""
    stems = {re.sub(r"\d+", "0", text) for text in values} if len(values) > MANY else set()
    return len(stems) == 1 and bool(re.fullmatch(r"[^\W\d]+[-_ ]?0", stems.pop()))


def _whole_numbers(column: Column) -> Vector | None:
    if column.form != NUMBER or (values := column.numbers) is None:
        return None
    return None if any((part % 1 > 0).any() for part in (values[:100], values)) else values


def _distinct(values: Vector) -> bool:
    return bool(np.diff(np.sort(values)).all())
