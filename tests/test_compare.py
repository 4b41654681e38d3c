import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from federations import same

from fedbloom.comparison.table import Outcome, Table
from fedbloom.runs.folder import RunFolder

SMALL = ["--rounds", 2, "--local-epochs", 1, "--model", "logistic"]


def summary(folder):
    with Path(folder, "summary.csv").open() as file:
        return {row["run"]: row for row in csv.DictReader(file)}


def test_algorithms_meet_the_same_conditions_and_finished_runs_are_skipped(cli):
    command = ["compare", "--algorithms", "fedavg,fedprox", "--seeds", "0,1", *SMALL]
    command += ["--proximal-mu", 0, "--fraction-train", 0.6, "--stragglers", 0.5]
    status, out, _ = cli(*command)
    (folder,) = Path("runs").iterdir()
    assert status == 0
    assert (folder / "summary.md").read_text() in out
    assert (folder / "compare.png").exists()
    models = {path.parent.name: torch.load(path) for path in folder.glob("*/model.pt")}
    assert same(models["fedavg_seed=1"], models["fedprox_seed=1"])  # mu = 0 is FedAvg
    assert not same(models["fedavg_seed=0"], models["fedavg_seed=1"])
    finals = [RunFolder(folder / f"fedavg_seed={s}").history()[-1]["accuracy"] for s in (0, 1)]
    row = summary(folder)["fedavg"]
    assert float(row["final-accuracy"]) == pytest.approx(np.mean(finals))
    assert float(row["final-accuracy-std"]) == pytest.approx(np.std(finals, ddof=1))
    assert float(row["bytes"]) == 2 * 3 * 2 * 4 * (64 * 10 + 10)  # rounds, clients, ways, float32

    (folder / "fedprox_seed=1/summary.json").unlink()  # as after a kill
    out = cli(*command)[1]
    assert (out.count("Already finished"), out.count("from round 2")) == (3, 1)
    status, _, err = cli(*command, "--alpha", 1, "--out", folder)
    assert (status, "alpha was 0.5" in err) == (2, True)
    assert f"such as {folder.absolute() / 'fedavg_seed=0'}" in cli("resume", folder)[2]
    assert cli("plot", folder, "--out", "all.png")[0] == 0
    assert Path("all.png").read_bytes().startswith(b"\x89PNG")


def test_a_sweep_from_a_file_goes_on_past_a_diverged_run(cli):
    Path("c.toml").write_text(
        'model = "mlp"\nmax-grad-norm = 0\nlocal-epochs = 1\nnum-server-rounds = 3\nout = "c"\n'
        '[compare]\nalgorithms = ["fedavg"]\nseeds = [0]\nsweep.learning-rate = [1e6, 0.01]\n'
    )
    status, out, _ = cli("compare", "c.toml")
    assert status == 0
    assert "| diverged" in out
    assert [row["diverged"] for row in summary("c").values()] == ["1", "0"]
    assert "Already diverged" in cli("compare", "c.toml")[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--algorithms fedavg,scafold", "Did you mean 'scaffold'"),
        ("--sweep alpha=1,0", "alpha cannot be '0'"),
        ("--sweep alpa=1", "Did you mean 'alpha'"),
        ("--sweep model=mlp,lennet", "Did you mean 'lenet'"),
        ("--dp-clip-norm 1 --dp-epsilon 8", "This stops scaffold"),
        ("--algorithms fedavg scaffold", "with commas"),
        ("--seed 1", "Did you mean '--seeds'"),
        ("--seeds 0,0", "twice"),
        ("--target 90", "target cannot be '90'"),
    ],
)
def test_the_whole_plan_is_checked_first(cli, options, message):
    assert message in cli("compare", *options.split())[2]
    assert not Path("runs").exists()


def test_rounds_to_the_target_say_how_many_runs_got_there():
    def run(*accuracies):
        return Outcome([{"round": i, "accuracy": a} for i, a in enumerate(accuracies, 1)], False)

    table = Table.of({"a|b": [run(0.5, 0.9, 0.7), run(0.1, 0.2, 0.3)]}, 0.8)
    cells = [cell.strip() for cell in table.markdown().splitlines()[2].split(" | ")]
    assert cells[:6] == [r"| a\|b", "2", "50.0 ± 28.3%", "60.0 ± 42.4%", "", "2.0 (1 of 2)"]
