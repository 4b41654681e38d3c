"""Reads examples that are kept as arrays: MedMNIST's .npz, and LEAF's JSON."""

import json
import math
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.data import folders
from fedbloom.data.listing import Column, Images, Lazy, Listing, Read, Reading, Texts
from fedbloom.data.problems import check_size
from fedbloom.data.schema import NUMBER
from fedbloom.errors import DataError, explained

_NAMES = (("{}_images", "{}_labels"), ("x_{}", "y_{}"), ("X_{}", "y_{}"))
_UNSPLIT = (("images", "labels"), ("x", "y"), ("X", "y"))
_OWN_TASK = "Write a Task for it."


def npz(path: Path) -> tuple[Read, Read | None]:
    """Its training examples, and those for testing or else for validation."""
    check_size(path, path.stat().st_size)
    with explained(DataError, f"{path} is not a NumPy archive"), zipfile.ZipFile(path) as archive:
        check_size(path, sum(part.file_size for part in archive.infolist()), unpacked=True)
        names = [name.removesuffix(".npy") for name in archive.namelist()]

    def split(*words: str) -> list[tuple[str, ...]]:
        return [tuple(name.format(word) for name in pair) for word in words for pair in _NAMES]

    train, test = (
        [partial(_from_npz, path, x, y) for x, y in pairs if x in names and y in names]
        for pairs in ([*split("train"), *_UNSPLIT], split("test", "val"))
    )
    if not train:
        raise DataError(f"{path} has {names[:12]}, but needs train_images and train_labels.")
    return train[0], next(iter(test), None)


def _from_npz(path: Path, inputs: str, labels: str, how: Reading) -> Listing:
    with explained(DataError, f"Cannot read {path}"), np.load(path, allow_pickle=False) as archive:
        x, y = archive[inputs], archive[labels]
    return _listing(f"{path}, {inputs}", x, y, folders.stamp([path]))


def leaf(paths: Sequence[Path], how: Reading) -> Listing:
    """Its users are the clients."""
    users: list[tuple[str, Any]] = []
    for path in paths:
        check_size(path, path.stat().st_size)
        advice = "It needs users, and user_data with x and y for each."
        with explained(DataError, f"{path} is not in LEAF's JSON", advice):
            found = json.loads(path.read_bytes(), object_hook=_compact)
            held = [(str(user), found["user_data"][str(user)]) for user in found["users"]]
            if odd := [user for user, data in held if len(data["x"]) != len(data["y"])]:
                raise DataError(f"{path}: the user {odd[0]!r} has not as many y as x.")
            users += [(user, data) for user, data in held if len(data["y"])]
    source = str(paths[0] if len(paths) == 1 else paths[0].parent)
    with explained(DataError, f"{source} has no examples, or their shapes differ", _OWN_TASK):
        wide = any(data["x"].dtype.kind == "f" for _, data in users)
        parts = (d["x"] / 255 if wide and d["x"].dtype == np.uint8 else d["x"] for _, d in users)
        x, y = np.concatenate([*parts]), np.concatenate([data["y"] for _, data in users])
    owners = Texts.of(user for user, data in users for _ in data["y"])
    if x.dtype.kind == "U" and x.ndim == 1 and (finder := folders.Finder(paths[0])).find(x[0]):
        images = folders.image_files(
            [(finder.find(name) or [Path(name)])[0] for name in x.tolist()]
        )
        return replace(_labelled(source, images, y), owners=owners)
    return replace(_listing(source, x, y, folders.stamp(paths)), owners=owners)


def _compact(entry: dict[str, Any]) -> dict[str, Any]:
    """A user's examples as an array. Squares of values from 0 to 1, as in FEMNIST, are images."""
    if isinstance(entry.get("x"), list):
        x = entry["x"] = np.array(entry["x"])
        side = math.isqrt(x.shape[1]) if x.ndim == 2 and x.dtype.kind in "if" else 0
        if side >= 8 and side**2 == x.shape[1] and 0 <= x.min() <= x.max() <= 1:
            x = x.reshape(-1, side, side).astype(np.float32)
            whole = np.rint(255 * x)
            entry["x"] = whole.astype(np.uint8) if np.allclose(255 * x, whole, 0, 0.02) else x
    return entry


def _listing(source: str, x: Vector, y: Vector, stamp: str) -> Listing:
    if x.dtype.kind not in "buif" or x.ndim < 2 or not len(x):
        raise DataError(f"{source} holds no numbers for each example. {_OWN_TASK}")
    if len(x) != len(np.atleast_1d(y)):
        raise DataError(f"{source} has {len(x):,} examples, but {len(np.atleast_1d(y)):,} labels.")
    if x.ndim == 2:
        columns = np.where(np.isfinite(x), x, np.nan).astype(np.float64).T.copy()
        return _labelled(source, {str(i + 1): Column(NUMBER, c) for i, c in enumerate(columns)}, y)
    if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] not in (1, 3):
        x = x.transpose(0, 2, 3, 1)
    if x.ndim > 4 or (x.ndim == 4 and x.shape[3] not in (1, 3)):
        raise DataError(f"{source} has the shape {x.shape}: volumes, or many bands. {_OWN_TASK}")
    x = x[..., 0] if x.ndim == 4 and x.shape[3] == 1 else x
    if x.dtype.kind == "b" or (x.ndim == 4 and x.dtype != np.uint8):  # Pillow has colour in bytes
        if not 0 <= x.min() <= (top := x.max()) <= 255:
            raise DataError(f"{source} is in colour, and not within 0 to 1 or 0 to 255.")
        x = np.rint(x * np.float32(255 if top <= 1 else 1)).astype(np.uint8)
    pictures = x if x.dtype in (np.uint8, np.uint16) else x.astype(np.float32)
    names = Lazy(len(x), lambda i: f"{source}, example {i + 1}")
    return _labelled(source, Images(names, pictures.__getitem__, stamp), y)


def _labelled(source: str, inputs: Images | dict[str, Column], y: Vector) -> Listing:
    y = y.reshape(len(y), -1)
    if y.shape[1] > 1 and not (np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all()):
        raise DataError(f"{source} has {y.shape[1]} labels for each example. {_OWN_TASK}")
    y = y[:, 0] if y.shape[1] == 1 else y.argmax(1)
    places = Lazy(len(y), lambda i: f"{source}, example {i + 1}")
    numbers = y.astype(np.float64) if y.dtype.kind in "uif" else None
    if numbers is not None and not np.isfinite(numbers).all():
        row = int(np.isfinite(numbers).argmin())
        raise DataError(f"{places[row]}: the label is {y[row]}.")
    return Listing(source, places, Texts.of(y.astype(str).tolist()), inputs, numbers)
