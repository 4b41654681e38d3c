"""Decides what each column of a table is for."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fedbloom.data.sheets import key
from fedbloom.errors import DataError, nearest
from fedbloom.settings import Settings

LABELS = {
    *("label", "labels", "class", "classname", "classlabel", "target", "category"),
    *("species", "diagnosis", "outcome", "标签", "类别"),
}
PATHS = {
    *("imagepath", "path", "file", "filename", "filepath", "image", "images", "img", "imgpath"),
    *("imagename", "imagefile", "imagefilename", "picture", "photo", "路径", "图片", "文件名"),
}
_INDEX = re.compile(r"|#|id|idx|index|row|rowid|rownumber|unnamed\d+|序号")


@dataclass(frozen=True)
class Columns:
    label: int | None
    path: int | None
    client: int | None
    features: list[int]


def has_label(keys: Collection[str], settings: Settings) -> bool:
    wanted = {key(settings.label_column)} if settings.label_column else LABELS
    return len(keys) > 1 and not wanted.isdisjoint(keys)


def assign(
    header: Sequence[str],
    settings: Settings,
    source: str,
    features: Sequence[str] | None,
    labelled: bool = True,
) -> Columns:
    """`features`, if given, are the columns that a model was trained on, in its order."""
    keys = [key(name) for name in header]

    def named(setting: str, name: str) -> int:
        found = [i for i, cell in enumerate(header) if cell == name]
        found = found or [i for i, k in enumerate(keys) if k == key(name)]
        if not found:
            raise DataError(f"{source} has no column {name!r} ({setting}). {nearest(name, header)}")
        if len(found) > 1:
            raise DataError(f"{source} has {len(found)} columns named {name!r}. Rename them.")
        return found[0]

    def pick(setting: str, name: str, usual: Collection[str]) -> int | None:
        if name:
            return named(setting, name)
        found = [i for i, k in enumerate(keys) if k in usual and i not in ignored]
        if len(found) > 1:
            names = " and ".join(repr(header[i]) for i in found)
            raise DataError(f"{source} has both {names}. Say which is meant with {setting}.")
        return found[0] if found else None

    unwanted = set(map(key, settings.ignore_columns))
    ignored = {i for i, k in enumerate(keys) if k in unwanted}
    if features is None:
        for name in settings.ignore_columns:
            named("ignore-columns", name)
    label = pick("label-column", settings.label_column, LABELS) if labelled else None
    path = None if features else pick("path-column", settings.path_column, PATHS)
    if features is not None:  # data to test or to classify, which needs no clients
        return Columns(label, path, None, [named("a feature", name) for name in features])
    client = pick("client-column", settings.client_column, ())
    rest = [i for i in range(len(header)) if i not in {label, path, client, *ignored}]
    rest = [i for i in rest if not _INDEX.fullmatch(keys[i])]
    chosen = [named("a feature", header[i]) for i in rest if path is None]
    return Columns(label, path, client, chosen)


def positions(features: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Where the wanted ones are among a table's features."""
    keys = [key(name) for name in features]
    if missing := [name for name in wanted if name not in features and keys.count(key(name)) != 1]:
        raise DataError(
            f"The model was trained on a column {missing[0]!r}, which is not among the table's "
            "features."
        )
    return [features.index(name) if name in features else keys.index(key(name)) for name in wanted]
