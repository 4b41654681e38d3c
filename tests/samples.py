"""Small data sets, as users have them on disk."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fedbloom.config import anchored
from fedbloom.settings import Settings
from fedbloom.tasks.classification import Classification

KINDS = ["bird", "cat", "dog"]


def picture(kind, seed, size=(16, 16)):
    """Each class is brightest in its own colour channel."""
    pixels = np.random.default_rng(seed).integers(120, size=(*size, 3), dtype=np.uint8)
    pixels[..., kind] += 120
    return Image.fromarray(pixels)


def image_folder(root, each=8, seed=0):
    """Returns the rows of a CSV that would lie in `root`."""
    rows = []
    for i in range(3 * each):
        path = Path(root, KINDS[i % 3], f"{i}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(i % 3, seed + i).save(path)
        rows.append([path.relative_to(root).as_posix(), KINDS[i % 3]])
    return rows


def table_rows(count=60, seed=0, kinds=(0, 1, 2)):
    """Two features of very different scale, and a label."""
    rng, rows = np.random.default_rng(seed), []
    for i in range(count):
        kind = kinds[i % len(kinds)]
        length, mass = rng.normal(3 * kind, 0.5), rng.normal(5000 - 1000 * (kind == 1), 200)
        rows.append([f"{length:.2f}", f"{mass:.1f}", KINDS[kind]])
    return rows


def write(path, rows, separator=",", encoding="utf-8", newline="\n"):
    Path(path).write_bytes("".join(separator.join(r) + newline for r in rows).encode(encoding))
    return Path(path)


def load(dataset, **settings):
    values = {"dataset": str(dataset), "data-dir": "cache"} | settings
    return Classification.load(Settings.parse(anchored(values, Path.cwd())))


def contents(task):
    """All that training sees."""
    parts = [task.train_data(c) for c in range(task.settings.num_clients)] + [task.test_data()]
    return [t.tolist() for part in parts for t in part.fetch(torch.arange(len(part)))]


SITE_KINDS = {"north": (0, 1), "south": (1, 2), "west": (0, 1, 2)}  # no site but one has all


def site_tables():
    """Writes NAME.csv for each site, each saved in its own way, and all.csv. Returns --sites."""
    pooled = [["length", "mass", "label", "site"]]
    for seed, (name, kinds) in enumerate(SITE_KINDS.items()):
        rows = table_rows(30 + 20 * seed, seed, kinds)
        pooled += [[*row, name] for row in rows]
        rows = [["length", "mass", "label"], *rows]
        if name == "south":
            rows = [[cell.replace(".", ",") for cell in reversed(row)] for row in rows]
        write(f"{name}.csv", rows, ";" if name == "south" else ",")
    write("all.csv", pooled)
    return ",".join(f"{name}={name}.csv" for name in SITE_KINDS)


POOLED = {"dataset": "all.csv", "partition": "natural", "client_column": "site", "test_fraction": 0}
