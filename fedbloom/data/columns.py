"""Finds a table's columns by their names, and decides what each is for."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fedbloom.errors import DataError, nearest
from fedbloom.settings import Settings

_PLAIN_LABELS = {"label", "labels", "class", "classname", "classlabel", "target", "标签"}
LABELS = {*_PLAIN_LABELS, "category", "species", "diagnosis", "outcome", "类别"}
PATHS = {
    *("imagepath", "path", "file", "filename", "filepath", "image", "images", "img", "imgpath"),
    *("imagename", "imagefile", "imagefilename", "picture", "photo", "路径", "图片", "文件名"),
}


def key(name: str) -> str:
    """A name without its case, spaces and punctuation, but with signs: CD4+ is not CD4-."""
    plain = unicodedata.normalize("NFKC", name).casefold().replace("\u2212", "-")
    return "".join(re.findall(r"[^\W_]|[+%<>=]|(?<=\w)-(?!\w)", plain)) or name.strip()


def bare(name: str) -> str:
    """Without its signs too."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name.strip()


def match(wanted: Sequence[str], names: Sequence[str]) -> list[list[int]]:
    """For each wanted name, the columns that have it exactly, or else loosely."""
    if not wanted:
        return []
    exact, loose = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
    taken, unmet = set(wanted), defaultdict[str, int](int)
    for i, name in enumerate(names):
        (exact[name] if name in taken else loose[key(name)]).append(i)
    for name in taken - exact.keys():
        unmet[key(name)] += 1
    return [exact.get(n) or (loose[key(n)] if unmet[key(n)] == 1 else []) for n in wanted]


def find_all(
    wanted: Sequence[str], names: Sequence[str], source: str, setting: str = "a feature"
) -> list[int]:
    matches = match(wanted, names)
    for name, found in zip(wanted, matches, strict=True):
        if not found:
            taken = set(wanted)
            others = [other for other in names if other not in taken]
            advice = nearest(name, others) if others else ""
            raise DataError(f"{source} has no column {name!r} ({setting}). {advice}".strip())
        if len(found) > 1:
            raise DataError(f"{source} has {len(found)} columns named {name!r}. Rename them.")
    return [found[0] for found in matches]


def position(label_column: str, width: int) -> int | None:
    """Where `first`, `last` or a number from 1 puts the label."""
    places = {"first": 1, "last": width}
    number = int(label_column) if label_column.isdecimal() else places.get(label_column.lower())
    return None if number is None else number - 1


def has_label(keys: Collection[str], settings: Settings) -> bool:
    usual = LABELS if "x" in keys else LABELS | {"y"}
    wanted = {bare(key(settings.label_column))} if settings.label_column else usual
    return len(keys) > 1 and not wanted.isdisjoint(map(bare, keys))


@dataclass(frozen=True)
class Roles:
    label: int | None
    path: int | None
    client: int | None
    group: int | None
    ignored: Collection[int]


def assign(
    header: Sequence[str],
    settings: Settings,
    source: str,
    features: Collection[int] | None,
    labelled: bool,
) -> Roles:
    """`features`, if given, are the columns that a model was trained on."""
    keys = [bare(name) for name in header]
    ignored = {i for found in match(settings.ignore_columns, header) for i in found}

    def pick(setting: str, name: str, usual: Collection[str] = ()) -> int | None:
        if name and not match([name], header)[0] and keys.count(bare(name)) == 1:
            return keys.index(bare(name))
        if name:
            return find_all([name], header, source, setting)[0]
        taken = {*ignored, *(features or ())}
        found = [i for i, k in enumerate(keys) if k in usual and i not in taken]
        if len(found) > 1:
            names = " and ".join(repr(header[i]) for i in found)
            raise DataError(f"{source} has both {names}. Say which is meant with {setting}.")
        return found[0] if found else None

    def optional(setting: str, name: str) -> int | None:
        """Data to test or to predict need not have it."""
        needed = features is None and not (setting == "group-column" and name == "none")
        return pick(setting, name) if name and (needed or bare(name) in keys) else None

    label = position(settings.label_column, len(header)) if labelled else None
    if labelled and (label is None or match([settings.label_column], header)[0]):
        # A `y` that is no coordinate is as likely a label as a `category` or a `species`.
        rival = "x" not in keys and _PLAIN_LABELS.isdisjoint(keys)
        label = pick("label-column", settings.label_column, LABELS | {"y"} if rival else LABELS)
    if labelled and (label is None or not 0 <= label < len(header)):
        raise DataError(
            f"{source} has the {len(header)} columns {', '.join(map(repr, header[:12]))}"
            f"{', ...' * (len(header) > 12)}. Set label-column to one of them."
        )
    if label in (features or ()):
        raise DataError(
            f"{source}: its label {header[label or 0]!r} is one of the model's features."
        )
    return Roles(
        label=label,
        path=None if features else pick("path-column", settings.path_column, PATHS),
        client=optional("client-column", settings.client_column),
        group=optional("group-column", settings.group_column),
        ignored=ignored,
    )
