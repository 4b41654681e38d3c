"""The data sets that have a name."""

import socket
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from fedbloom.data.examples import Data, Examples
from fedbloom.data.schema import Schema
from fedbloom.errors import DataError, explained

_IDX = "the four unpacked *-ubyte files"
_TORCHVISION = {  # name: (class, folder, content)
    "mnist": ("MNIST", "MNIST/raw", _IDX),
    "fashion-mnist": ("FashionMNIST", "FashionMNIST/raw", _IDX),
    "cifar10": ("CIFAR10", "cifar-10-batches-py", "the files of cifar-10-python.tar.gz"),
    "cifar100": ("CIFAR100", "cifar-100-python", "the files of cifar-100-python.tar.gz"),
}


def load(name: str, data_dir: Path) -> Data:
    if name == "digits":
        return _digits()
    train, test = (_torchvision(name, data_dir, train) for train in (True, False))
    classes = tuple(map(str, range(10))) if name == "mnist" else tuple(train.classes)
    examples = _examples(train)
    shape = examples.inputs.shape[1:]
    return Data(Schema(classes=classes, shape=shape, decoded=shape), examples, _examples(test))


def _digits() -> Data:
    """scikit-learn's file. Importing that package would take longer than the default run."""
    package = Path(str(getattr(find_spec("sklearn"), "origin", "sklearn/"))).parent
    table = np.loadtxt(package / "datasets/data/digits.csv.gz", np.int64, delimiter=",")
    pixels, labels = table[:, :-1], table[:, -1]
    images = (pixels / 16).astype(np.float32).reshape(-1, 1, 8, 8)
    test = np.arange(len(labels)) % 5 == 0  # the same for every seed, as with the other sets
    schema = Schema(classes=tuple(map(str, range(10))), shape=(1, 8, 8), decoded=(1, 8, 8))
    train, held = (Examples.whole(images[rows], labels[rows]) for rows in (~test, test))
    return Data(schema, train, held)


def _torchvision(name: str, data_dir: Path, train: bool) -> Any:
    from torchvision import datasets

    class_name, folder, content = _TORCHVISION[name]
    reader = getattr(datasets, class_name)
    advice = f"Put {content} in {data_dir / folder}, or set data-dir to where you have them."
    with explained(DataError, f"Cannot download or read {name}", advice), ExitStack() as stack:
        with suppress(RuntimeError):  # not there yet
            return reader(data_dir, train=train)
        data_dir.mkdir(parents=True, exist_ok=True)
        stack.callback(socket.setdefaulttimeout, socket.getdefaulttimeout())
        socket.setdefaulttimeout(30)  # torchvision sets none, and would hang
        with FileLock(data_dir / f"{name}.lock"):
            return reader(data_dir, train=train, download=True)


def _examples(dataset: Any) -> Examples:
    pixels = np.asarray(dataset.data)
    images = pixels[:, None] if pixels.ndim == 3 else pixels.transpose(0, 3, 1, 2)
    return Examples.whole(images, np.asarray(dataset.targets, np.int64))
