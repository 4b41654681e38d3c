"""Knows a column of identifiers: by its name, or because it numbers the rows."""

import re
from enum import IntEnum
from functools import lru_cache

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.data.listing import Column, Texts
from fedbloom.data.schema import NUMBER


class Sign(IntEnum):
    """What a column's name says of it."""

    NOTHING = 0
    NUMBERING = 1  # row, No.: an identifier if no value repeats
    WHO = 2  # subject, name: an identifier, unless it has a few words such as yes and no
    INDEX = 3  # what an export adds: an identifier, unless it has fractions
    THING = 4  # ward_id, visit id
    PERSON = 5  # id, patient_nbr, MRN


_WHO = (
    "patient|pat|pt|subject|subj|usubj|person|participant|case|fall|sample|specimen|record|user|"
    "customer|client|member|donor|animal|student|paciente|lesion|患者|病人"
)
_SIGNS = {
    Sign.PERSON: rf"[pe]?id|mrn|ssn|姓名|病历号|住院号|id ?({_WHO})|(.* )?({_WHO})"
    r"(en|s)? ?(code ?)?(id|no|nr|nbr|num|number|nummer|code|key|name|ref|#|编号)",
    Sign.THING: r"(.* )?(id|uid|uuid|guid|identifier|编号)|id .*|(row|image|img|study|visit)id",
    Sign.INDEX: r"|#|idx|index|row ?number|unnamed \d+|index level \d+|序号",
    Sign.WHO: rf"{_WHO}|((first|last|full|sur) ?)?name",
    Sign.NUMBERING: r"row|(.* )?(no|nr|nbr|number|nummer|#)",
}


@lru_cache(16)
def sign(name: str) -> Sign:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|#|[^\W\dA-Za-z_]+", name)
    text = " ".join(words).lower()
    return next((s for s, pattern in _SIGNS.items() if re.fullmatch(pattern, text)), Sign.NOTHING)


def in_column(name: str, column: Column) -> bool:
    """For a name that leaves it open."""
    if column.form.kind == "category" and column.texts:
        return _in_categories(sign(name), column.texts)
    bare = column.form == NUMBER
    return bare and column.numbers is not None and _in_numbers(sign(name), column.numbers)


def _in_numbers(said: Sign, values: Vector) -> bool:
    if not (_whole(values[:100]) and _whole(values)):
        return False
    known = values[~np.isnan(values)]
    if said >= Sign.WHO:
        return said == Sign.INDEX or len(np.unique(known)) > 2
    if not (_distinct(known[:1000]) and _distinct(known)):
        return False
    steps = np.diff(known)
    # Among n whole numbers that are measured, within a range of n^2 / 20, ten pairs would be equal.
    counts = len(known) >= 20 and (abs(np.sign(steps).sum()) == len(steps) or _dense(known))
    return counts or said == Sign.NUMBERING


def _in_categories(said: Sign, texts: Texts) -> bool:
    values, rows = texts.values, len(texts.codes)
    if said == Sign.WHO:
        return len(values) >= min(10, rows) or all(re.search(r"\d|^$", text) for text in values)
    return said == Sign.INDEX or (said == Sign.NUMBERING and len(values) == rows)


def _whole(values: Vector) -> bool:
    return not (values % 1 > 0).any()


def _distinct(values: Vector) -> bool:
    return bool(np.diff(np.sort(values)).all())


def _dense(values: Vector) -> bool:
    return bool(np.ptp(values) < len(values) ** 2 / 20)
