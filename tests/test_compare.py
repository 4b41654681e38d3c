import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from federations import Blobs, Bowls, same
from samples import table
from scipy import stats

from fedbloom import compare, simulate
from fedbloom.algorithms.fedprox import FedProx
from fedbloom.comparison import findings
from fedbloom.comparison.intervals import Difference
from fedbloom.comparison.outcomes import Outcome, groups_of
from fedbloom.comparison.plan import Plan
from fedbloom.comparison.summary import Summary
from fedbloom.comparison.variants import differing, needs, variants_of
from fedbloom.errors import SettingsError
from fedbloom.runs import overlay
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
    assert all(line in out for line in (folder / "summary.md").read_text().splitlines())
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
        ("--grid alpha=0.1,1", "it cannot choose"),
        ("--grid momentum=0,0.9 --sweep momentum=0", "both swept and in a grid"),
        ("--grid momentum=0,0.9 --validation 0", "validation is 0"),
        ("--grid momentum=", "grid.momentum cannot be []"),
        ("--grid algorithm-options.mu=1,2", "has the option 'mu'"),
        ("--grid epochs=1,2", "Did you mean 'local-epochs'?"),
        (f"--sweep batch-size={'1,' * 99} --sweep rounds={'1,' * 99}", "the most are 10,000"),
        ("--target 90", "target cannot be '90'"),
    ],
)
def test_the_whole_plan_is_checked_first(cli, options, message):
    assert message in cli("compare", *options.split())[2]
    assert not Path("runs").exists()


def made(base=(), **plan):
    return variants_of(Plan.parse(plan), dict(base))


def test_a_swept_setting_is_run_only_where_it_is_used():
    sweep = {"proximal-mu": [0.1, 1], "server-momentum": [0, 0.5]}
    assert [v.name for v in made(algorithms=["fedavg", "fedprox", "local"], sweep=sweep)] == [
        *(f"fedavg server-momentum={m}" for m in (0, 0.5)),
        *(f"fedprox proximal-mu={mu} server-momentum={m}" for mu in (0.1, 1) for m in (0, 0.5)),
        "local",
    ]
    sweep = {"partition": ["iid", "dirichlet"], "alpha": [0.1, 1]}
    assert len(made(algorithms=["fedavg"], sweep=sweep)) == 3


def test_each_algorithm_gets_only_its_own_options():
    names = ["fedavg", "fedadam", "moon"]
    found = made({"algorithm-options": "beta1 = 0.8, mu = 5"}, algorithms=names)
    assert [v.settings.algorithm_options for v in found] == [{}, {"beta1": 0.8}, {"mu": 5}]
    found = made(algorithms=names, grid={"algorithm-options": {"mu": ["1", 2]}})
    assert [v.settings.algorithm_options for v in found] == [{}, {}, {"mu": 1}, {"mu": 2}]
    with pytest.raises(SettingsError, match="has the option 'muu'"):
        made({"algorithm-options": "muu = 5"}, algorithms=names)


def test_what_stands_under_a_label_takes_the_place_of_the_shared():
    labelled = {
        "SCAFFOLD": {},
        "slow": {"algorithm": "fedavg", "learning_rate": 0.001},
        "a/b": {"algorithm": "fedprox", "grid": {"learning-rate": [3]}},
        "a b": FedProx(proximal_mu=2),
    }
    found = made({"momentum": 0}, algorithms=labelled, grid={"learning-rate": [1, 2]})
    assert [(v.label, v.settings.learning_rate) for v in found] == [
        *[("SCAFFOLD", 1), ("SCAFFOLD", 2), ("slow", 0.001), ("a/b", 3), ("a b", 1), ("a b", 2)]
    ]
    assert {v.settings.momentum for v in found} == {0}
    assert len({Path(v.stem).name for v in found}) == len(found)
    (edited,) = made(algorithms={"slow": {"algorithm": "fedavg", "learning_rate": 0.002}})
    assert edited.stem != found[2].stem


def summed_up(runs, target=None, **plan):
    """`runs` has for each variant its outcomes, by seed."""
    pairs = zip(made(**plan), runs, strict=True)
    outcomes = {(v, seed): run for v, own in pairs for seed, run in enumerate(own)}
    return Summary(groups_of(outcomes, "test"), "test", target)


def run(*accuracies, validation=None, **known):
    history = [{"round": i, "accuracy": a, "test-loss": 1} for i, a in enumerate(accuracies, 1)]
    for row, accuracy in zip(history, validation or (), strict=False):
        row |= {"validation-accuracy": accuracy, "validation-loss": 1 - accuracy}
    return Outcome(history, by_class={"test": [{"examples": 500}] * 10}, **known)


def test_rounds_to_the_target_say_how_many_runs_got_there():
    runs = [[run(0.5, 0.9, 0.7), run(0.1, 0.2, 0.3)]]
    (cells,) = findings.table(summed_up(runs, 0.8, algorithms=["fedavg"])).rows
    assert cells == ["fedavg", "2", "50.0 ± 28.3%", "60.0 ± 42.4%", "2.0 (1 of 2)"]


def test_a_run_that_learnt_nothing_sets_no_target():
    runs = [[run(0.5, 0.9)], [run(0.1, 0.11)], [run(0.6, 0.7, 0.815)]]
    rows = summed_up(runs, algorithms=["fedavg", "fedprox", "fednova"]).rows
    assert [(r["target"], r["rounds-to-target"]) for r in rows] == [
        (0.81, 2),
        (0.81, None),
        (0.81, 3),
    ]


def test_differences_are_paired_by_seed_and_by_swept_value():
    finals = np.random.default_rng(0).uniform(0.5, 0.9, (4, 5))
    runs = [[run(x) for x in own] for own in finals]
    runs[3][0] = run(0.1, diverged=True)
    rows = summed_up(runs, algorithms=["fedavg", "fednova"], sweep={"alpha": [1, 2]}).rows
    assert [row["against"] for row in rows] == [None, None, "fedavg alpha=1", "fedavg alpha=2"]
    for row, ours, theirs in [(rows[2], *finals[[2, 0]]), (rows[3], *finals[[3, 1], 1:])]:
        found = [row[f"difference{end}"] for end in ("", "-low", "-high")]
        expected = (ours - theirs).mean(), *stats.ttest_rel(ours, theirs).confidence_interval()
        assert found == pytest.approx(expected)


def test_runs_on_other_examples_are_not_paired():
    labelled = {"fedavg": {}, "other": {"algorithm": "fedavg", "alpha": 9}}
    assert summed_up([[run(0.5)], [run(0.6)]], algorithms=labelled).rows[1]["difference"] is None


@pytest.mark.parametrize(("test_sets", "final"), [((7, 7), 0.65), ((7, 8), 0.75)])
def test_seeds_choose_together_only_if_they_share_their_test_set(test_sets, final):
    scores = [[(0.6, 0.9), (0.7, 0.5)], [(0.8, 0.6), (0.9, 0.7)]]  # on the test set, and validation
    runs = [
        [run(x, validation=[v], test_checksum=t) for (x, v), t in zip(own, test_sets, strict=True)]
        for own in scores
    ]
    (row,) = summed_up(runs, algorithms=["fedavg"], grid={"momentum": [0, 0.5]}).rows
    assert row["final-accuracy"] == pytest.approx(final)


def test_under_patience_the_result_is_that_of_the_round_that_validated_best():
    runs = [[run(0.5, 0.6, 0.9, validation=v, patient=True)] for v in ([0, 1, 0], [1, 0, 0])]
    rows = summed_up(runs, algorithms=["fedavg", "fednova"]).rows
    assert [row["best-accuracy"] for row in rows] == [0.6, 0.5]
    assert rows[1]["difference"] == pytest.approx(-0.1)


def test_each_site_is_held_against_training_alone_on_the_same_examples(cli):
    """Far's rule is the reverse of the others', so one model for all must fail there."""
    Path("sites").mkdir()
    x = np.random.default_rng(0).normal(size=(4, 300)).round(3)
    labels = {"near": x[0] > 0, "=next": x[1] > 0, "far": x[2, :90] < 0, "sick": x[3, :80] < 9}
    for own, (name, sick) in zip(x, labels.items(), strict=True):
        table(f"sites/{name}.csv", x=own[: len(sick)], label=np.where(sick, "ill", "well"))
    table("sites/tiny.csv", x=x[3, -30:], label=np.where(x[3, -30:] > 0, "ill", "well"))
    options = ["--algorithms", "local,fedavg,pooled", "--learning-rate", 0.3, "--out", "c"]
    status, out, err = cli("compare", "--dataset", "sites", *SMALL, *options)
    assert (status, err) == (0, "")
    assert "fedavg's accuracy is worse at far" in out

    def rows(name):
        return [*csv.DictReader(Path("c", name).read_text().splitlines())]

    far = [row for row in rows("per-client.csv") if row["client"] == "far"]
    assert len(far) == 9
    assert len({(row["seed"], row["examples"]) for row in far}) == 3
    alone, federated, pooled = (
        np.array([float(row["accuracy"]) for row in far if row["algorithm"] == name])
        for name in ("local", "fedavg", "pooled")
    )
    gains = {row["client"]: row for row in rows("gains.csv") if row["metric"] == "accuracy"}
    found = [
        float(gains["far"][k]) for k in ("alone", "federated", "pooled", "gain-low", "gain-high")
    ]
    interval = stats.ttest_rel(federated, alone).confidence_interval()
    assert found == pytest.approx([alone.mean(), federated.mean(), pooled.mean(), *interval])
    assert gains.keys() == {"'=next", "far", "near", "sick", "tiny"}
    assert "one class in 3 of 3 seeds" in gains["sick"]["note"]
    assert gains["tiny"]["note"] == "it holds out fewer than min-examples in 3 of 3 seeds"
    for row in (row for row in gains.values() if row["gain-low"]):
        unclear = float(row["gain-low"]) <= 0 <= float(row["gain-high"])
        assert ("the interval includes zero" in row["note"]) == unclear
    recalls = [RunFolder(Path("c/fedavg_seed=0")).rows("per-class-at-clients.csv", "class")]
    recalls.append(RunFolder(Path("c/local_seed=0")).rows("per-class.csv", "class"))
    assert len({tuple(row["examples"] for row in own) for own in recalls}) == 1


def test_a_used_folder_keeps_each_earlier_summary():
    def go(*algorithms):
        compare(algorithms=algorithms, seeds=[0], task=Bowls, num_clients=2, rounds=1, out="c")
        return {path.name: path.read_bytes() for path in Path("c").iterdir() if path.is_file()}

    first, second = go("fedavg"), go("fednova")
    assert {path.name: path.read_bytes() for path in Path("c/earlier/1").iterdir()} == first
    assert go("fednova")["summary.csv"] == second["summary.csv"]
    assert not Path("c/earlier/2").exists()


def test_a_released_comparison_goes_on_with_its_runs_and_its_split(cli):
    """Release 0.1 ran FedAvg for each mu, and held nothing out for its patience."""
    shutil.copytree(Path(__file__).parent / "fixtures/released-comparison", "c")
    before, text = summary("c"), Path("c/summary.md").read_text()
    options = ["--algorithms", "fedavg,fedprox", "--sweep", "proximal-mu=0,1", "--patience", 5]
    status, out, _ = cli("compare", *options, *SMALL, "--seeds", "0", "--out", "c")
    assert (status, out.count("Already finished"), out.count("Finished")) == (0, 3, 0)
    assert Path("c/earlier/1/summary.md").read_text() == text
    finals = [row["final-accuracy"] for row in summary("c").values()]
    assert finals == [
        row["final-accuracy"] for name, row in before.items() if name != "fedavg proximal-mu=1"
    ]
    assert cli("compare", *options, *SMALL, "--seeds", "0,1", "--out", "c")[0] == 0
    assert RunFolder(Path("c/fedprox_proximal-mu=1_seed=1")).settings().validation == 0


def test_python_takes_objects_and_follows_each_round():
    seen, shared = [], {"task": Blobs(), "rounds": 2, "local_epochs": 1, "progress": False}
    algorithms = {"plain": "fedavg", "<mine>": FedProx(proximal_mu=2)}
    found = compare(algorithms=algorithms, seeds=range(2), on_round=seen.append, **shared)
    lines = summary(found.folder).values()
    assert [{k: "" if v is None else str(v) for k, v in r.items()} for r in found.table] == [*lines]
    assert [(r["seed"], r["run"], r["round"]) for r in seen] == [
        (seed, name, round_) for seed in (0, 1) for name in algorithms for round_ in (1, 2)
    ]
    alone = simulate(algorithm="fedprox", proximal_mu=2, seed=1, **shared)
    assert seen[-1]["test-loss"] == alone.history[-1]["test-loss"]
    assert all(part in found._repr_html_() for part in ("&lt;mine&gt;", "<table>", "<img"))
    groups = overlay.groups_in([found.folder, alone.folder])
    assert sorted(map(len, groups.values())) == [1, 2, 2]


class Weighted(Bowls):
    def __init__(self, centre):
        super().__init__([(1, centre)], [1])

    def test_data(self):
        return self.train_data(0)

    def metrics(self, output, target):
        return {"dice": output.mean(), "client": 1.0, "run": 2.0}


def test_an_objects_arguments_make_other_runs_and_no_file_claims_to_repeat_them(cli):
    shared = {"num_clients": 1, "rounds": 1, "local_epochs": 1, "learning_rate": 0.5}
    first, second, again = (
        compare(algorithms=["fedavg"], seeds=[0], task=Weighted(centre), **shared)
        for centre in (2, 6, 2)
    )
    assert [found.table[0]["dice"] for found in (first, second, again)] == [1, 3, 1]  # half way
    assert first.table[0]["folders"] == again.table[0]["folders"] != second.table[0]["folders"]
    assert "Dice" in (first.folder / "summary.tex").read_text()
    assert "Repeat that call" in (first.folder / "report.html").read_text()
    assert "Repeat the call in Python" in cli("compare", first.folder / "summary.toml")[2]


def test_a_tasks_metric_takes_no_column_of_the_clients_table():
    task = Weighted(2)
    task.counts = [5]
    found = compare(algorithms=["fedavg"], seeds=[0], task=task, num_clients=1, fraction_evaluate=1)
    (row,) = found.per_client
    assert (row["client"], row["own-client"], found.table[0]["run"]) == ("0", 1, "fedavg")


def test_alone_each_site_trains_in_every_round_and_every_site_is_scored():
    base = {"fraction-train": 0.2, "stragglers": 0.5, "fraction-evaluate": 0.5}
    local, fedavg = found = made(base, algorithms=["local", "fedavg"])
    assert (local.settings.fraction_train, local.settings.stragglers) == (1, 0)
    assert fedavg.settings.fraction_train == 0.2
    assert needs(found, base) == {"fraction-evaluate": 1}


def test_a_best_round_is_held_against_best_rounds():
    runs = [[run(0.6, 0.3, validation=[1, 0], patient=patient)] for patient in (False, True)]
    assert summed_up(runs, algorithms=["fedavg", "fednova"]).rows[1]["difference"] == 0


def test_a_grid_stays_in_one_row_though_only_part_of_it_uses_a_swept_value():
    grid, sweep = {"aggregation": ["mean", "median"]}, {"tolerate": [1, 2]}
    groups = [variant.group for variant in made(algorithms=["fedavg"], grid=grid, sweep=sweep)]
    assert groups == [f"fedavg tolerate={f}" for f in (1, 1, 2, 2)]


def test_a_private_run_that_validates_on_the_test_set_is_not_paired_with_a_plain_one():
    private = {"algorithm": "fedavg", "dp-clip-norm": 1, "dp-epsilon": 1}
    found = made({"validation": 0.2}, algorithms={"fedavg": {}, "private": private})
    assert differing(found) == ["differential privacy"]


def test_equal_gaps_of_one_example_are_no_clear_gain():
    ours, theirs = dict.fromkeys(range(3), 0.55), dict.fromkeys(range(3), 0.5)
    assert Difference.of(ours, theirs, 1 / 20).verdict("accuracy") == 0
    assert Difference.of(ours, theirs, 1 / 200).verdict("accuracy") == 1


def test_options_override_all_of_a_file_whose_paths_start_at_it(cli):
    Path("sub").mkdir()
    x = np.random.default_rng(0).normal(size=80).round(3)
    for path, count in (("a.csv", 40), ("sub/a.csv", 80)):
        table(path, x=x[:count], label=(x[:count] > 0).astype(int))
    Path("sub/c.toml").write_text(
        '[compare]\nseeds = [0]\nsweep.dataset = ["a.csv"]\ngrid.learning_rate = [1, 2]\n'
        "[compare.algorithms.fedavg]\nrounds = 9\n[compare.algorithms.scaffold]\n"
    )
    options = ["--algorithms", "fedavg", "--learning-rate", 0.5, *SMALL, "--out", "c"]
    assert "Read 80 rows" in cli("compare", "sub/c.toml", *options)[1]
    (folder,) = RunFolder(Path("c")).inner_runs()
    settings = RunFolder(folder).settings()
    assert (settings.learning_rate, settings.num_server_rounds) == (0.5, 2)
    assert "Read 80 rows" in cli("compare", "c/summary.toml")[1]

    options[1] = "local,fedavg"  # which needs other examples held out than the stored run has
    assert "nothing was run" in cli("compare", "sub/c.toml", *options)[2]
    assert RunFolder(Path("c")).inner_runs() == [folder]


def test_the_one_seed_that_did_not_diverge_does_not_make_a_method_the_best():
    runs = [[run(0.9), run(0.1, diverged=True)], [run(0.7), run(0.8)]]
    first, *_ = findings.finding(summed_up(runs, algorithms=["scaffold", "fedavg"]))
    assert first.startswith("fedavg has the best accuracy")
