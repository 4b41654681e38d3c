"""Kills, power cuts, damaged files and awkward terminals."""

import os
import shutil
import signal
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch
from federations import Blobs, followed, quick, same
from samples import image_folder, table_rows, write

from fedbloom import predict, simulate
from fedbloom.runs.folder import RunFolder

SMALL = ["--rounds", "2", "--local-epochs", "1", "--model", "logistic"]
COMPARE = ["compare", "--algorithms", "scaffold", "--seeds", "0", *SMALL, "--out", "c"]
RUN, FOLDER = ["run", "--algorithm", "scaffold", *SMALL, "--out"], Path("c/scaffold_seed=0")
LATIN = os.fsdecode("café".encode("latin-1"))


@pytest.mark.parametrize("command", [COMPARE, [*RUN, FOLDER]])
@pytest.mark.parametrize("left", [[], ["config.toml.part"], ["data.json"]])
def test_the_same_command_goes_on_after_a_stop_before_the_config(cli, command, left, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(RunFolder, "write", interrupted)
        assert cli(*command)[0] == 130
    for name in left:  # as a kill leaves them
        (FOLDER / name).write_text("{")
    assert "repeat the command that started it" in cli("resume", FOLDER)[2]
    assert cli(*command)[0] == cli(*RUN, "whole")[0] == 0
    assert same(torch.load(FOLDER / "model.pt"), torch.load("whole/model.pt"))


def test_a_folder_with_a_users_own_files_is_still_refused(cli):
    for name in ("a/data.json", "b/checkpoint/mine.pt"):
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text("mine")
        assert "is not empty" in cli(*RUN, name[0])[2]
        assert Path(name).read_text() == "mine"


def test_a_finished_run_needs_no_checkpoint_to_be_compared(cli):
    assert cli(*COMPARE)[0] == 0
    table = Path("c/summary.csv").read_text()
    shutil.rmtree(FOLDER / "checkpoint")
    for _ in range(2):
        assert "Already finished" in cli(*COMPARE)[1]
    assert Path("c/summary.csv").read_text() == table
    assert "alpha was 0.5" in cli(*COMPARE, "--alpha", 1)[2]
    assert "cannot be extended" in cli(*COMPARE, "--rounds", 3)[2]


def test_a_power_cut_keeps_every_state_that_the_checkpoint_names(monkeypatch):
    """The cut keeps the bytes, and the names in a folder, that had been synced, and no others."""
    contents, names, fsync = {}, {}, os.fsync

    def recorded(descriptor):
        fsync(descriptor)
        path = Path(f"/proc/self/fd/{descriptor}").resolve()
        if path.is_dir():
            names[path] = {entry.name: entry.stat().st_ino for entry in path.iterdir()}
        else:
            contents[path.stat().st_ino] = path.read_bytes()

    def survivors(source, target):
        target.mkdir()
        for name, inode in names.get(source, {}).items():
            if (source / name).is_dir():
                survivors(source / name, target / name)
            else:
                (target / name).write_bytes(contents.get(inode, b""))

    def cut(event, folder):
        if event.get("row", {}).get("round") == 2:
            survivors(folder.path.resolve(), Path("after"))

    monkeypatch.setattr(os, "fsync", recorded)
    whole = followed(cut, task=Blobs, algorithm="scaffold", rounds=4, local_epochs=1)
    resumed = simulate(task=Blobs, resume="after", progress=False)
    assert same(resumed.state_dict, torch.load(whole.path / "model.pt"))
    assert not Path("after/run.log").exists()


@pytest.mark.parametrize("name", ["model.pt", "data.json", "summary.json"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_truncated_file_is_one_line_and_can_be_written_again(cli, name, kept):
    table = ["--dataset", write("t.csv", [["length", "mass", "label"], *table_rows()])]
    assert cli(*COMPARE, *table)[0] == 0
    expected, path = cli("predict", FOLDER, "t.csv"), FOLDER / name
    whole = path.read_bytes()
    path.write_bytes(whole[: int(kept * len(whole))])
    if name == "summary.json":
        assert cli(*COMPARE, *table)[0] == 0
    else:
        for command in (
            ["predict", FOLDER, "t.csv"],
            ["run", *table, "--weights", FOLDER / "model.pt"],
        ):
            status, _, err = cli(*command)
            assert (status > 0, len(err.splitlines()), name in err) == (True, 1, True)
        assert cli("resume", FOLDER)[0] == 0
    assert (path.read_bytes(), cli("predict", FOLDER, "t.csv")) == (whole, expected)


def shell(command, **env):
    return subprocess.run(["bash", "-c", command], env=os.environ | env, capture_output=True)


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_output_that_cannot_hold_the_labels(encoding):
    write("狗.csv", [["a", "b", "label"], *([a, b, f"狗{c}"] for a, b, c in table_rows())])
    done = shell(
        f"fedbloom compare --algorithms fedavg --seeds 0,1 --dataset 狗.csv {' '.join(SMALL)}"
        " --out c && fedbloom predict c/fedavg_seed=0 狗.csv",
        PYTHONIOENCODING=encoding,
    )
    assert Path("c/compare.png").exists()
    assert (
        done.stderr.decode() == f"Error: The labels cannot be printed in {encoding}: use --out.\n"
    )


def test_folder_names_that_are_not_utf_8(cli, monkeypatch):
    image_folder(f"{LATIN}/set", each=10)
    monkeypatch.chdir(LATIN)
    Path("set/cat").rename(f"set/{LATIN}")
    result = quick(None, dataset="set", model="logistic", partition="iid", rounds=9)
    assert len(simulate(resume=result.folder, rounds=10).history) == 10
    assert set(predict(result.folder, f"set/{LATIN}").labels) == {r"caf\xe9"}
    assert cli("predict", result.folder, "set", "--out", "found.csv")[0] == 0
    status, _, err = cli("run", "--dataset", "set", "--out", "../elsewhere")
    assert (status, err.endswith("caf\\xe9/set is not UTF-8. Rename it.\n")) == (2, True)
    assert not Path("../elsewhere").exists()


@pytest.mark.parametrize("reader", ["| head -1", ">&-"])
def test_a_run_ends_whole_when_its_reader_leaves(reader):
    done = shell(f"set -o pipefail; fedbloom run {' '.join(SMALL)} --out r {reader}")
    assert (done.returncode, done.stderr) == (0, b"")
    assert RunFolder(Path("r")).summary()["status"] == "finished"


@pytest.mark.parametrize("module", ["pydantic", "torch._C", "sklearn"])
def test_ctrl_c_while_a_library_loads_is_one_line(module):
    Path("sitecustomize.py").write_text(
        "import signal, sys\nclass Finder:\n    def find_spec(self, name, *_):\n"
        f"        if name == {module!r}: signal.raise_signal(signal.SIGINT)\n"
        "sys.meta_path.insert(0, Finder())\n"
    )
    hear = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    env = os.environ | {"PYTHONPATH": str(Path.cwd())}
    done = subprocess.run(["fedbloom", "run"], env=env, preexec_fn=hear, capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"Interrupted.\n")
