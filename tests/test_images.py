import io
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from federations import quick, same
from PIL import Image
from samples import KINDS, contents, image_folder, load, picture, table_rows, write

from fedbloom.data import pixels
from fedbloom.errors import DataError
from fedbloom.tasks.classification import crop_and_flip


def test_a_folder_and_an_untidy_csv_train_to_the_same_model():
    rows = image_folder("folder")
    Path("folder/cat/.DS_Store").write_text("x")
    Path("elsewhere/图片").mkdir(parents=True)
    listed = [["", "Image Path", "Label"]]
    for i, (name, label) in enumerate(reversed(rows)):
        shutil.copy(f"folder/{name}", f"elsewhere/图片/飞机 {i}.png")
        listed.append([str(i), f".\\图片\\飞机 {i}.png", label])
    write("elsewhere/list.csv", listed, ";", "gbk", "\r\n")
    a, b = (
        quick(None, dataset=path, data_dir="cache") for path in ("folder", "elsewhere/list.csv")
    )
    assert same(a.state_dict, b.state_dict)


@pytest.mark.parametrize(
    "names", [("train", "val"), ("Training", "Testing"), ("seg_train", "seg_test")]
)
def test_train_and_test_subfolders_are_the_split(names):
    image_folder(f"set/{names[0]}")
    image_folder(f"set/{names[1]}", each=2, seed=100)
    data = load("set").data
    assert (len(data.train), len(data.test), data.schema.classes) == (24, 6, tuple(KINDS))
    image_folder("set/more")
    with pytest.raises(DataError, match="has 'more' beside"):
        load("set")


def decoded(image, shape, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    assert pixels.measure(file)[1:] == shape[1:]
    return pixels.decode(file, shape)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled_not_clipped(format):
    image = Image.fromarray(np.uint16([[0, 257 * 100, 65535]]))
    assert decoded(image, (3, 1, 3), format).tolist() == [[[0, 100, 255]]] * 3


def test_transparency_shows_white():
    image = Image.fromarray(np.uint8([[[10, 20, 30, 255], [10, 20, 30, 0]]]))
    assert decoded(image, (3, 1, 2)).tolist() == [[[10, 255]], [[20, 255]], [[30, 255]]]


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
def test_exif_rotation_is_undone(format):
    upright, exif = picture(0, 0, (2, 5)), Image.Exif()
    exif[0x0112] = 6  # "turn me a quarter clockwise"
    turned = upright.transpose(Image.Transpose.ROTATE_90)
    found = decoded(turned, (3, 2, 5), format, exif=exif, lossless=True)
    np.testing.assert_array_equal(found, np.asarray(upright).transpose(2, 0, 1))


def test_sizes_and_channels_suit_the_images():
    for i in range(8):
        Path(f"set/{i % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (100 + i, 300), 51).save(f"set/{i % 2}/{i}.png")
    assert load("set").data_schema.shape == (1, 64, 64)
    Image.new("RGB", (5, 7), (51, 51, 51)).save("set/0/colour.bmp")
    task = load("set", image_size=20)
    assert torch.allclose(task.train_data(0)[0][0], torch.full((3, 20, 20), 0.2))


def test_images_are_decoded_once_until_a_file_changes(monkeypatch):
    image_folder("set")
    calls, decode = [], pixels.decode
    monkeypatch.setattr(pixels, "decode", lambda *args: calls.append(1) or decode(*args))
    first = contents(load("set"))
    again = load("set")
    assert (contents(again), len(calls)) == (first, 24)
    assert isinstance(again.data.train.inputs.base, np.memmap)

    picture(1, 999).save("set/cat/1.png")
    changed = contents(load("set"))
    assert changed != first
    (cached,) = (p for p in Path("cache/images").glob("*.npy") if "sums" not in p.name)
    cached.write_bytes(cached.read_bytes()[:-5])
    assert contents(load("set")) == changed


def test_bad_images_are_reported_together():
    rows = image_folder("set")
    Path("set/text.png").write_text("not a picture")
    Path("set/cut.png").write_bytes(Path("set/cat/1.png").read_bytes()[:200])
    header = b"IHDR" + struct.pack(">IIBBBBB", 12_000, 12_000, 8, 0, 0, 0, 0)
    chunk = struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header))
    Path("set/huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunk + b"\0\0\0\0IDAT")
    bad = [[name, "cat"] for name in ("gone.png", "text.png", "cut.png", "huge.png")]
    write("set/list.csv", [["image_path", "label"], *bad, [rows[0][0], ""], *rows])
    with pytest.raises(DataError) as caught:
        load("set/list.csv")
    causes = [
        "No such file",
        "not in one of the formats",
        "truncated",
        "limit of",
        "label is empty",
    ]
    lines = str(caught.value).splitlines()
    for number, cause in enumerate(causes, 2):
        assert any(f"list.csv, line {number}:" in line and cause in line for line in lines)


def test_augmenting_shifts_and_mirrors_each_image_by_itself():
    torch.manual_seed(0)
    image = torch.rand(2, 8, 8)
    padded = torch.nn.functional.pad(image, [1] * 4)
    crops = [padded[:, i : i + 8, j : j + 8] for i in range(3) for j in range(3)]
    possible = torch.stack(crops + [crop.flip(2) for crop in crops])
    matches = (crop_and_flip(image.expand(400, -1, -1, -1))[:, None] == possible).flatten(2).all(2)
    assert matches.any(1).all()
    assert matches.any(0).all()


def test_a_hugging_face_set_of_images_reads_like_its_folder():
    import datasets

    rows = image_folder("set")
    features = datasets.Features(
        {"img": datasets.Image(), "label": datasets.ClassLabel(names=KINDS)}
    )
    table = {
        "img": [str(Path("set", r[0]).absolute()) for r in rows],
        "label": [r[1] for r in rows],
    }
    datasets.Dataset.from_dict(table, features).save_to_disk("saved")
    assert contents(load("hf:saved")) == contents(load("set"))


def test_a_hugging_face_table_trains_under_a_flower_datasets_partitioner():
    from flwr_datasets.partitioner import PathologicalPartitioner

    Path("tables").mkdir()
    for split, seed in (("train", 0), ("test", 1)):
        write(f"tables/{split}.csv", [["length", "mass", "label"], *table_rows(seed=seed)])
    assert contents(load("hf:tables")) == contents(
        load("tables/train.csv", test_data="tables/test.csv")
    )
    partitioner = PathologicalPartitioner(3, "label", 2, class_assignment_mode="deterministic")
    result = quick(None, dataset="hf:tables", partition=partitioner, num_clients=None, rounds=8)
    assert result.history[-1]["clients"] == 3
    assert result.history[-1]["accuracy"] > 0.9
