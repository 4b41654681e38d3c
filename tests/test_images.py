import io
import itertools
import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from federations import quick, same
from PIL import Image
from samples import KINDS, contents, image_folder, load, picture, scans, table_rows, write

from fedbloom import load_model, predict
from fedbloom.data import pixels, problems
from fedbloom.errors import DataError
from fedbloom.tasks.supervised import crop_and_flip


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
    assert pixels.measure(file).shape[1:] == shape[1:]
    return pixels.decode(file, shape).values


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bits_are_kept(format):
    image = Image.fromarray(np.uint16([[0, 25701, 65535]]))
    assert decoded(image, (3, 1, 3), format).tolist() == [[[0, 25701, 65535]]] * 3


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
    assert load("set", num_clients=2).data_schema.shape == (1, 64, 64)
    Image.new("RGB", (5, 7), (51, 51, 51)).save("set/0/colour.bmp")
    task = load("set", image_size=20, num_clients=2)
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
    whole = cached.read_bytes()
    for damaged in (whole[:-5], whole[:128] + bytes(len(whole) - 128), whole[:-5] + bytes(5)):
        cached.unlink()
        cached.write_bytes(damaged)
        assert contents(load("set")) == changed


def test_a_complete_cache_is_used_without_writing_beside_it():
    image_folder("set")
    first = contents(load("set"))
    (lock,) = Path("cache/images").glob("*.lock")
    lock.unlink()
    lock.mkdir()  # no lock can be taken now, even by root
    assert contents(load("set")) == first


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


def test_a_hugging_face_test_split_without_labels_gives_way_to_the_validation_split():
    import datasets

    def split(seed, count, hidden=False):
        rows = table_rows(count, seed)
        labels = [-1 if hidden else KINDS.index(row[2]) for row in rows]
        table = {"length": [float(row[0]) + seed / 1e3 for row in rows], "label": labels}
        return datasets.Dataset.from_dict(table).cast_column(
            "label", datasets.ClassLabel(names=KINDS)
        )

    parts = {"train": split(0, 60), "test": split(1, 12, hidden=True), "validation": split(2, 9)}
    datasets.DatasetDict(parts).save_to_disk("saved")
    data = load("hf:saved").data
    assert (len(data.train), len(data.test), data.schema.classes) == (60, 9, tuple(KINDS))


@pytest.mark.parametrize(
    ("low", "high", "dtype", "suffix", "levels"),
    [
        (0, 4095, np.uint16, "png", (0, 4096)),
        (0, 1023, np.uint16, "tif", (0, 1024)),
        (-1024, 3071, np.int32, "tif", (-1024, 3072)),  # Hounsfield units
        (0, 250, np.float32, "tif", (0, 256)),
    ],
)
def test_scans_keep_every_level_over_the_range_that_they_use(low, high, dtype, suffix, levels):
    made = scans("set", low, high, dtype, suffix)
    task = load("set", num_clients=1, test_fraction=0)
    assert task.data_schema.levels == levels
    seen = np.array(contents(task)[0]) * (levels[1] - levels[0]) + levels[0]
    assert sorted(np.rint(seen).ravel()) == sorted(made.ravel())


def test_predict_reads_scans_as_training_did():
    made = scans("set", 0, 4095, np.uint16)
    run = quick(None, dataset="set", data_dir="cache", num_clients=2)
    inputs = torch.tensor(made[1, 3] / 4096).float()[None, None]
    expected = load_model(run.folder)(inputs).softmax(1).detach()
    np.testing.assert_allclose(
        predict(run.folder, "set/1/3.png").probabilities, expected, atol=1e-5
    )


def test_the_range_of_scans_is_fitted_to_the_training_images_and_never_under_privacy():
    scans("set/train", 0, 1023, np.uint16)
    scans("set/test", 0, 4095, np.uint16, seed=1)
    assert load("set").data_schema.levels == (0, 1024)
    assert load("set", dp_clip_norm=1, dp_epsilon=1).data_schema.levels == ()


def test_an_image_of_which_only_a_part_would_be_seen_is_refused():
    image_folder("set")
    picture(0, 1).save("set/cat/pages.tif", save_all=True, append_images=[picture(1, 2)] * 2)
    bands = np.random.default_rng(0).integers(256, size=(16, 16, 4), dtype=np.uint8)
    Image.fromarray(bands).save("set/cat/bands.tif")
    bands[..., 3] = 255 * (bands[..., 3] > 50)
    Image.fromarray(bands).save("set/cat/cut-out.tif")
    with pytest.raises(DataError) as caught:
        load("set")
    _, first, second = str(caught.value).splitlines()
    assert "bands.tif: the image cannot be read: it has 4 bands" in first
    assert "pages.tif: the image cannot be read: it has 3 pages" in second


def test_train_and_test_are_never_taken_for_classes():
    for name in ("train", "test"):
        Path("set", name).mkdir(parents=True)
        picture(0, len(name)).save(f"set/{name}/1.png")
    with pytest.raises(DataError, match=r"no subfolders for the classes.*lists each image"):
        load("set")


@pytest.mark.parametrize("column", ["image_id", "id_code", "path"])
def test_a_list_of_ids_finds_its_images(column):
    rows = image_folder("set")
    ids = [[Path(name).stem, label] for name, label in rows]
    listed = write("set/list.csv", [[column, "label"], *ids])
    assert contents(load(listed)) == contents(load("set"))
    run = quick(None, dataset=listed, data_dir="cache", rounds=1).folder
    new = write("set/new.csv", [[column], ["4"], ["5"]])
    assert [Path(name).parts[-2:] for name in predict(run, new).inputs] == [
        ("cat", "4.png"),
        ("dog", "5.png"),
    ]
    picture(0, 99).save("set/dog/4.jpg")
    with pytest.raises(DataError, match=r"line 6: '4' may be .*4.png or .*4.jpg"):
        load(listed)


def test_a_patients_images_and_copies_of_one_stay_together():
    rows = image_folder("set", each=20)
    listed = [
        ["path", "Patient ID", "label"],
        *([n, f"p{i // 4}", k] for i, (n, k) in enumerate(rows)),
    ]
    data = load(write("set/list.csv", listed)).data
    assert len(data.test) == 12
    assert not set(data.train.rows // 4) & set(data.test.rows // 4)
    for name, label in rows:
        shutil.copy(f"set/{name}", f"set/{label}/copy of {Path(name).name}")
    task = load("set")
    *trained, tested, _ = contents(task)
    assert len(tested) == 24
    assert not any(image in part for part in trained[::2] for image in tested)


def medmnist(count, seed, grey=False):
    images = np.stack([picture(i % 3, seed + i) for i in range(count)])
    return images[..., 0] if grey else images, (np.arange(count) % 3).astype(np.uint8)[:, None]


@pytest.mark.parametrize("grey", [False, True])
def test_an_archive_as_medmnist_has_it(grey):
    parts = {
        "train": medmnist(30, 0, grey),
        "val": medmnist(6, 50, grey),
        "test": medmnist(9, 99, grey),
    }
    arrays = {
        f"{n}_{what}": a
        for n, p in parts.items()
        for what, a in zip(("images", "labels"), p, strict=True)
    }
    np.savez_compressed("set.npz", **arrays)
    task = load("set.npz", num_clients=1)
    inputs, labels, tested, _ = contents(task)
    images = np.rint(np.array(inputs) * 255).transpose(0, 2, 3, 1).reshape(30, -1).tolist()
    given = zip(parts["train"][0].reshape(30, -1).tolist(), parts["train"][1].ravel(), strict=True)
    assert sorted(zip(images, labels, strict=True)) == sorted(given)
    assert (len(tested), task.data_schema.shape) == (9, (1 if grey else 3, 16, 16))
    run = quick(None, dataset="set.npz", data_dir="cache", rounds=1).folder
    assert len(predict(run, "set.npz").labels) == 9


class Planted:
    def __reduce__(self):
        return Path("unpickled").touch, ()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"train_labels": np.array([Planted()] * 6)}, "Object arrays cannot be loaded"),
        ({"train_labels": np.ones((6, 14), np.uint8)}, "14 labels for each example"),
        ({"train_labels": np.arange(5)}, "6 examples, but 5 labels"),
        ({"train_images": np.zeros((6, 8, 8, 8), np.uint8)}, "volumes"),
        ({"train_images": np.zeros(2**21, np.uint8)}, "unpacks to 2,097,"),
    ],
)
def test_an_archive_that_cannot_be_used_is_refused(arrays, message, monkeypatch):
    monkeypatch.setattr(problems, "MAX_BYTES", 2**20)
    images, labels = medmnist(6, 0)
    np.savez_compressed("set.npz", **{"train_images": images, "train_labels": labels} | arrays)
    with pytest.raises(DataError, match=message):
        load("set.npz")
    assert not Path("unpickled").exists()


def leaf(path, sizes, seed, width=256):
    rng = np.random.default_rng(seed)
    users = {
        user: {
            "x": (rng.integers(256, size=(n, width)) / 255).tolist(),
            "y": [i % 3 for i in range(n)],
        }
        for user, n in sizes.items()
    }
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    told = {"users": list(users), "num_samples": list(sizes.values()), "user_data": users}
    Path(path).write_text(json.dumps(told))
    return users


def test_leafs_users_are_the_clients():
    users = leaf("set/train/all_data_0_train_9.json", {"f10": 5, "f2": 7}, 0)
    leaf("set/train/all_data_1_train_9.json", {"f3": 4, "nobody": 0}, 1)
    leaf("set/test/all_data_0_test_9.json", {"f10": 2, "f2": 1}, 2)
    task = load("set")
    assert (task.data_schema.clients, task.data_schema.shape) == (("f2", "f3", "f10"), (1, 16, 16))
    assert ([*map(len, task.data.members)], len(task.data.test)) == ([7, 4, 5], 3)
    seen = sorted(np.reshape(contents(task)[0], (7, -1)).tolist())
    np.testing.assert_allclose(seen, sorted(users["f2"]["x"]), atol=1e-6)
    leaf("vectors.json", {"a": 20, "b": 30}, 3, width=60)
    assert load("vectors.json").data_schema.shape == (60,)
    assert len(load("vectors.json", partition="iid", num_clients=7).data.members) == 7


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_images_of_whole_numbers_in_any_type_are_not_taken_for_copies(dtype):
    x = np.random.default_rng(0).integers(2, 256, (60, 8, 8)).astype(dtype)
    y = np.arange(60) % 2
    np.savez("set.npz", x_train=x[:40], y_train=y[:40], x_test=x[40:], y_test=y[40:])
    task = load("set.npz")
    assert (len(task.data.test), task.data_schema.levels) == (20, (0, 256))
    assert "repeat" not in str(task.data_account)


def test_a_patients_folder_of_images_stays_together():
    for i in range(60):
        Path(folder := f"set/{KINDS[i // 30]}/patient{i // 3}").mkdir(parents=True, exist_ok=True)
        picture(0, i).save(f"{folder}/{i}.png")
    data = load("set").data
    assert len(data.test) == 12
    assert not set(data.train.rows // 3) & set(data.test.rows // 3)


def test_a_folder_for_each_site_is_asked_about_and_then_gives_the_clients():
    for seed, site in enumerate(("north", "south")):
        image_folder(f"set/{site}", seed=100 * seed)
    with pytest.raises(DataError, match=r"such as 'north'.*set client-column to folder"):
        load("set")
    data = load("set", client_column="folder", test_fraction=0).data
    assert (data.schema.clients, data.schema.classes) == (("north", "south"), tuple(KINDS))
    assert [*map(len, data.members)] == [24, 24]
    assert load("set", label_column="folder").data.schema.classes == ("north", "south")


@pytest.mark.parametrize(
    ("name", "together"),
    [
        ("patient{0:03}_slice{1}", True),
        ("person{0}_virus_{1}", True),
        ("sub-{0:02}/scan{1}", True),
        ("img{0}_{1}", False),
        ("case{0}{1}", False),
    ],
)
def test_images_whose_paths_name_one_patient_stay_together(name, together):
    for kind, patient, scan in itertools.product(range(2), range(4), range(5)):
        path = Path("set", KINDS[kind], f"{name.format(4 * kind + patient, scan)}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(kind, 20 * kind + 5 * patient + scan).save(path)
    data = load("set", num_clients=2, partition="iid").data
    train, test = ({*(part.rows // 5)} for part in (data.train, data.test))
    assert train.isdisjoint(test) == together
