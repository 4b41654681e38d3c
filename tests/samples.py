"""Small data sets, as users have them on disk."""

import datetime
from pathlib import Path

import numpy as np
import torch
import xlsxwriter
from PIL import Image

from fedbloom.config import anchored
from fedbloom.settings import Settings
from fedbloom.tasks.supervised import Supervised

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


def workbook(path, sheets, merged=()):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for i, row in enumerate(rows):
                sheet.write_row(i, 0, row)
            for area in merged:
                sheet.merge_range(*area)
    return Path(path)


def table(path, **columns):
    return write(path, [list(columns), *zip(*(map(str, c) for c in columns.values()), strict=True)])


def load(dataset, **settings):
    values = {"dataset": str(dataset), "data-dir": "cache"} | settings
    return Supervised.load(Settings.parse(anchored(values, Path.cwd())))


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


def patients(count, seed):
    """Older people with pain are more often ill. Most came twice, and some values are missing."""
    rng, rows = np.random.default_rng(seed), []
    for i in range(count):
        if i % 5 in (0, 2, 4):
            who, age, sex = (
                f"H{seed}-{i:04}",
                int(rng.integers(30, 80)),
                str(rng.choice(["F", "M"])),
            )
        pain = str(rng.choice(["none", "mild", "severe"]))
        chol = round(150 + 2 * age + 30 * (sex == "M") + rng.normal(0, 8))
        row = {
            "Patient ID": who,
            "Seen": datetime.date(2024, 1, 13) + datetime.timedelta(int(rng.integers(300))),
            "Age": age if rng.random() > 0.05 else None,
            "Sex": sex,
            "Pain": "rare kind" if i < 3 else pain,
            "Smoker": bool(rng.random() < 0.4),
            "ST dep.": round(rng.exponential(), 1) if rng.random() > 0.03 else 9999.0,
            "Chol": chol,
            "Diagnosis": "ill" if age / 8 + 2 * (pain == "severe") + rng.normal() > 7.5 else "well",
        }
        rows.append(row)
    return rows


def hospitals(folder="hospitals"):
    """Three exports of `patients`, each saved in its own way. Returns --sites."""
    Path(folder).mkdir()
    north, south, west = (patients(count, seed) for seed, count in enumerate((120, 150, 90)))

    def texts(rows, gap, yes, no, day, mark):
        def text(value):
            if value is None or isinstance(value, bool):
                return {None: gap, True: yes, False: no}[value]
            if isinstance(value, datetime.date):
                return value.strftime(day)
            return str(value).replace(".", mark)

        return [list(rows[0]), *([*map(text, row.values())] for row in rows)]

    write(f"{folder}/north.csv", texts(north, "?", "yes", "no", "%Y-%m-%d", "."))
    rows = [row[::-1] for row in texts(south, "", "1", "0", "%d.%m.%Y", ",")]
    rows[0] = [name.upper() for name in rows[0]]
    write(f"{folder}/south.csv", [["Süd, März"], *rows], ";", "cp1252", "\r\n")
    workbook(f"{folder}/west.xlsx", {"Export": [list(west[0]), *([*r.values()] for r in west)]})
    return f"north={folder}/north.csv,south={folder}/south.csv,west={folder}/west.xlsx"


def scans(root, low, high, dtype, suffix="png", seed=0):
    """Returns them by class. Between them they reach from `low` to `high`."""
    found = np.random.default_rng(seed).integers(low, high + 1, (2, 6, 16, 16)).astype(dtype)
    found[:, :, 0, :2] = low, high
    for kind, i in np.ndindex(2, 6):
        Path(root, str(kind)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(found[kind, i]).save(f"{root}/{kind}/{i}.{suffix}")
    return found
