import json
import multiprocessing
import random
import resource
import shutil
import time
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from federations import ALGORITHMS, Blobs, distance, followed, quick, same, without_times
from samples import table_rows, write

from fedbloom import load_model, simulate, simulation
from fedbloom.errors import FedbloomError, RunFolderError, SettingsError
from fedbloom.experiment import Experiment
from fedbloom.runs.folder import RunFolder

RICH = {"fraction_train": 0.6, "num_clients": 5, "server_momentum": 0.5, "stragglers": 0.4}
FIXTURES = Path(__file__).parent / "fixtures"


def resume(folder, task=Blobs, **settings):
    return simulate(task=task, resume=folder, progress=False, **settings)


def files(folder):
    return {p: p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_two_rounds_and_two_more_are_four(algorithm):
    whole = quick(algorithm=algorithm, rounds=4, **RICH)
    shutil.move(quick(algorithm=algorithm, rounds=2, **RICH).folder, "moved")
    resumed = resume("moved", rounds=4)
    assert same(resumed.state_dict, whole.state_dict)
    assert without_times(resumed.history) == without_times(whole.history)


def train_until_killed(settings, running):
    def listener(event, _):
        if "start" in event:
            running.send(True)

    followed(listener, **settings)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_twenty_kills_at_random_moments_change_nothing(algorithm, tmp_path):
    # Forked from a process that has imported everything, so that a start takes no time.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["test_resume", "torch._dynamo"])
    settings = {"task": Blobs, "algorithm": algorithm, "local_epochs": 1, "batch_size": 8} | RICH
    folder, rng = RunFolder(tmp_path / "killed"), random.Random(0)
    for kill in range(20):
        where = {"resume" if kill else "out": folder.path, "rounds": 10_000}
        ours, theirs = context.Pipe()
        process = context.Process(target=train_until_killed, args=(settings | where, theirs))
        process.start()
        assert ours.poll(120)
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
        process.join()
        assert process.exitcode == -9
    rounds = len(folder.history()) + 3
    assert rounds > 5
    resumed, whole = resume(folder.path, rounds=rounds), quick(**settings, rounds=rounds)
    assert same(resumed.state_dict, whole.state_dict)
    assert without_times(resumed.history) == without_times(whole.history)


def test_a_run_of_format_1_resumes(cli):
    """Users have such folders, so this fixture must never be written anew."""
    shutil.copytree(FIXTURES / "format-1", "old")
    before = RunFolder(Path("old")).history()
    assert cli("resume", "old", "--rounds", 4)[0] == 0
    assert cli("run", "old/config.toml", "--out", "new")[0] == 0
    assert RunFolder(Path("old")).history()[:2] == [
        row | {"seconds": ANY, "auroc": None} for row in before
    ]
    assert not Path("old/run.log").exists()  # no client lost its state
    assert distance(torch.load("old/model.pt"), torch.load("new/model.pt")) < 1e-5


@pytest.mark.parametrize(
    "change", [{"learning_rate": 0.5}, {"algorithm": "fednova"}, {"seed": 1}, {"num_clients": 3}]
)
def test_a_setting_that_changes_the_maths_is_refused(change):
    folder = quick().folder
    before = files(folder)
    with pytest.raises(SettingsError, match="would change the maths"):
        resume(folder, rounds=3, **change)
    assert files(folder) == before


def test_an_edited_config_is_noticed():
    config = quick().folder / "config.toml"
    config.write_text(config.read_text().replace("batch-size = 8", "batch-size = 9"))
    with pytest.raises(SettingsError, match="batch-size was 8"):
        resume(config.parent)


def test_changed_data_is_refused_but_moved_data_is_not():
    rows = [["length", "mass", "label"], *table_rows()]
    folder = quick(None, dataset=write("t.csv", rows)).folder
    Path("t.csv").rename("moved.csv")
    assert len(resume(folder, None, dataset="moved.csv", rounds=3).history) == 3
    rows[5][0] = "1.11"
    write("moved.csv", rows)
    with pytest.raises(RunFolderError, match="The data is not what"):
        resume(folder, None, rounds=4)


def test_a_tasks_changed_data_is_refused():
    class Shifted(Blobs):
        shift = 0

        def train_data(self, client_id):
            data = super().train_data(client_id)
            data.tensors[0][-1, -1] += self.shift * (client_id == 3)
            return data

    folder, Shifted.shift = quick(Shifted).folder, 1
    with pytest.raises(RunFolderError, match="The data is not what"):
        resume(folder, Shifted, rounds=3)


def test_data_that_changes_before_an_engine_restarts_is_refused():
    rows = [["length", "mass", "label"], *table_rows()]
    folder = RunFolder(quick(None, dataset=write("t.csv", rows)).folder)
    rows[5][0] = "1.11"
    write("t.csv", rows)
    reloaded = Experiment.tried(folder.settings())  # as a restarted ServerApp does
    with pytest.raises(RunFolderError, match="The data is not what"):
        simulation.Engine("local").run(folder, reloaded, print)


def from_the_future(path):
    np.savez(path, manifest=np.frombuffer(json.dumps({"format": 99}).encode(), np.uint8))


def with_a_flipped_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(b"model/0.weight") + 200] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (from_the_future, "format 99, from a newer fedbloom"),
        (with_a_flipped_bit, "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), "damaged"),
        (Path.unlink, "missing"),
    ],
)
def test_a_newer_or_damaged_checkpoint_is_explained_and_left(spoil, message):
    folder = quick().folder
    spoil(folder / "checkpoint/state.npz")
    with (folder / "config.toml").open("a") as config:
        config.write("a-later-setting = 1\n" * (spoil is from_the_future))
    before = files(folder)
    with pytest.raises(RunFolderError, match=message):
        resume(folder, rounds=3)
    assert files(folder) == before


def test_two_cannot_write_one_folder(cli):
    with simulation.opened({"out": "busy"}):
        status, _, err = cli("resume", "busy")
    assert (status, "Another process is running" in err) == (1, True)


class Interrupted(Blobs):
    calls = 0

    def loss(self, output, target):
        Interrupted.calls += 1
        if Interrupted.calls == 40:
            raise KeyboardInterrupt
        return super().loss(output, target)


def test_ctrl_c_prints_the_command_that_resumes(cli):
    options = ["--task", "test_resume:Interrupted", "--algorithm", "scaffold", "--rounds", 3]
    status, _, err = cli("run", *options, "--out", "my run")
    assert status == 130
    assert f"fedbloom resume '{Path('my run').absolute()}'" in err
    assert cli("resume", "my run")[0] == cli("run", *options, "--out", "whole")[0] == 0
    assert same(torch.load("my run/model.pt"), torch.load("whole/model.pt"))


@pytest.mark.parametrize(("algorithm", "room"), [("fedavg", 3000), ("scaffold", 500)])
def test_a_full_disk_stops_the_run_with_the_checkpoint_whole(algorithm, room):
    """The limit on a file's size fails first the checkpoint, or first a client's state."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def listener(event, _):
        if event.get("row", {}).get("round") == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))

    settings = {"task": Blobs, "algorithm": algorithm, "rounds": 4, "local_epochs": 1}
    try:
        with pytest.raises(FedbloomError, match="File too large"):
            followed(listener, **settings, out="full")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert same(resume("full").state_dict, simulate(**settings, progress=False).state_dict)


def test_changed_data_behind_a_sliding_window_is_refused():
    series = torch.rand(30, 4)

    class Windows(torch.utils.data.Dataset):
        def __init__(self):
            self.series = series

        def __len__(self):
            return len(self.series) - 1

        def __getitem__(self, index):
            return self.series[index + 1] - self.series[index], index % 3

    class Forecast(Blobs):
        def train_data(self, client_id):
            return Windows()

    folder = quick(Forecast).folder
    series[-1] += 1
    with pytest.raises(RunFolderError, match="The data is not what"):
        resume(folder, Forecast, rounds=3)


@pytest.mark.parametrize("name", ["wrapped", "tuned"])
def test_a_released_run_goes_on_as_it_began_though_a_new_one_would_differ(name):
    """One stored a wrapper's names. The other froze its head, and scaled its table in its own way.

    Release 0.1 wrote these folders and its own second round, so they must never be written anew.
    """
    shutil.copytree(FIXTURES / "format-1-models", "old")
    stored = torch.load(f"old/{name}/model.pt")
    assert same(load_model(f"old/{name}").state_dict(), stored)
    found = simulate(resume=f"old/{name}", rounds=2).state_dict
    expected = torch.load(f"old/{name}-after-2.pt")
    assert distance(found, {k.removeprefix("module."): v for k, v in expected.items()}) < 1e-6
