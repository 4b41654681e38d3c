"""A site decides what runs, and what leaves it."""

import csv
import json
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import kits
import numpy as np
import pytest
from federations import distance
from kits import Recorded, deploy, edit, sent, station
from samples import SITE_KINDS, hospitals, table, table_rows, write
from scipy import stats

from fedbloom import jobs, load_model, predict, simulate
from fedbloom.config import read_toml
from fedbloom.core import wire
from fedbloom.data import scaling, withholding
from fedbloom.deploy import checks
from fedbloom.deploy.kit import SiteFile
from fedbloom.errors import DataError, QuorumError, RefusalError, SettingsError
from fedbloom.node.plan import _LOCAL, Asked, Plan
from fedbloom.runs.folder import RunFolder
from fedbloom.settings import DEFAULTS, FREE
from fedbloom.tasks import consensus

LIKE_SITES = {"rounds": 3, "fraction_evaluate": 1, "test_fraction": 0}


def test_every_setting_is_bound_unless_it_is_declared_free_or_is_the_machines_own():
    bound = DEFAULTS.keys() - FREE - _LOCAL
    assert {name for name in DEFAULTS if re.match("dp-|secure-agg", name)} <= bound
    assert {"algorithm", "model", "task", "label-column", "seed", "fraction-train"} <= bound


@pytest.mark.parametrize(
    "changes",
    [
        {"model": "planted:net"},
        {"algorithm": "scaffold"},
        {"seed": 1},
        {"fraction_train": 0.7},
        {"dp_clip_norm": 1.0, "dp_epsilon": 1.0, "fraction_evaluate": 0.0},
    ],
)
def test_another_run_is_refused_before_data_is_read_or_a_module_imported(
    init, changes, monkeypatch
):
    init()
    Path("planted.py").write_text("open('imported', 'w')")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(consensus, "SiteData", None)
    with pytest.raises(DataError, match="north: The run is not this site's plan") as caught:
        deploy(**changes)
    for name, value in changes.items():
        for told in (str(caught.value), Path("kit/west/state/site.log").read_text()):
            assert f"{name.replace('_', '-')} is {value!r} where the plan has" in told
    assert not Path("imported").exists()


def test_the_server_may_change_what_is_free(init):
    init()
    free = {"learning_rate": 0.05, "local_epochs": 1, "server_momentum": 0.5}
    model, _ = deploy(**free)
    expected = simulate(dataset="all.csv", client_column="site", **LIKE_SITES, **free)
    assert distance(model, expected.state_dict) < 1e-6


def test_approving_makes_the_refused_run_the_plan_and_no_other(init, cli):
    init()
    assert "none to approve" in cli("deploy", "approve", "kit/north", "--yes")[2]
    with pytest.raises(DataError):
        deploy(algorithm="fednova")
    assert "it has refused a run in which algorithm is" in checks.plan(*opened("north"))
    assert "that takes --yes" in cli("deploy", "approve", "kit/north")[2]
    for name in ("north", "south", "west"):
        status, out, _ = cli("deploy", "approve", f"kit/{name}", "--yes")
        assert (status, "algorithm is 'fednova' where the plan has 'fedavg'" in out) == (0, True)
    deploy(algorithm="fednova")
    with pytest.raises(DataError, match="algorithm is 'fedavg' where the plan has 'fednova'"):
        deploy()


def opened(name):
    return (home := Path("kit", name).absolute()), SiteFile.read(home)


def test_a_resumed_run_ends_with_an_error_if_a_site_refuses_it(init):
    init()
    deploy(out="run")
    edit("west/config.toml", algorithm="scaffold")
    with pytest.raises(DataError, match="west: The run is not this site's plan: algorithm"):
        deploy(folder=RunFolder(Path("run").absolute()))


def test_code_is_bound_by_its_checksum_with_all_that_it_imports(init, monkeypatch):
    Path("outer.py").write_text("from inner import net")
    Path("inner.py").write_text("import torch\nnet = lambda: torch.nn.Linear(2, 3)")
    monkeypatch.syspath_prepend(Path.cwd())
    init("--model", "outer:net")
    with Path("inner.py").open("a") as file:
        file.write("\nif __name__ != '__main__': open('imported', 'w')")
    with pytest.raises(DataError, match="the code of 'inner' has changed"):
        deploy()
    plan = Plan(opened("west")[1].site(opened("west")[0]))
    honest = Asked(settings=plan.written, **plan.trusted.model_dump())
    with pytest.raises(RefusalError, match="code of 'inner' at this site is not the server's"):
        plan.admit(honest)  # the site's own file has been changed
    assert "inner" not in sys.modules


def tampering(kind, **changes):
    def tamper(message):
        record = message.content.config_records[jobs.KEY]
        if (job := json.loads(record[jobs.KEY]))["kind"] == kind:
            record[jobs.KEY] = json.dumps(job | changes)

    return tamper


@pytest.mark.parametrize("kind", ["moments", "train", "evaluate"])
def test_a_server_that_asks_for_a_sum_unmasked_gets_nothing(init, kind):
    init("--node-timeout", 1, sites=hospitals())
    try:
        deploy(tamper=tampering(kind, party=None))
    except (DataError, QuorumError) as error:
        assert kind != "evaluate", error
    asked = [line for line in sent("north") if line["kind"] == kind]
    assert asked
    assert all("all sums are masked" in str(line) and not line["arrays"] for line in asked)


@pytest.mark.parametrize("changes", [{"clients": []}, {"noise": 1e-9}, {"round": 4}])
def test_a_site_never_adds_zeros_that_would_bare_another(init, changes):
    init()
    with pytest.raises(QuorumError):
        deploy(tamper=tampering("train", **changes))
    assert not any(line["stage"] for line in sent("north") if line["kind"] == "train")


@pytest.mark.parametrize("changes", [{"noise": 0.5}, {"noise": 0}, {"masked_range": [-7.99, 1]}])
def test_a_site_adds_no_less_noise_than_its_plan_has(init, changes):
    init("--dp-clip-norm", 1, "--dp-noise-multiplier", 1)
    with pytest.raises(QuorumError, match="noise"):
        deploy(tamper=tampering("train", **changes))


def test_the_rounds_are_bound_where_they_decide_the_noise(init):
    init("--dp-clip-norm", 1, "--dp-epsilon", 1)
    with pytest.raises(DataError, match="num-server-rounds is 1 where the plan has 3"):
        deploy(num_server_rounds=1)


def test_the_server_cannot_name_a_file(init):
    def tamper(message):
        message.content.config_records[jobs.KEY][wire.STATE_TO] = str(Path.cwd() / "outside")

    init("--algorithm", "scaffold")
    with pytest.raises(QuorumError):
        deploy(tamper=tamper)
    assert not Path("outside.npz").exists()


def test_a_masked_run_goes_on_without_one_of_four_sites(init, monkeypatch):
    for seed, name in enumerate("abcd"):
        write(
            f"{name}.csv", [["length", "mass", "label"], *table_rows(60 if seed % 3 else 30, seed)]
        )
    init("--node-timeout", 5, sites=",".join(f"{name}={name}.csv" for name in "abcd"))
    rows = []

    def listener(event):
        if "row" in event:  # b leaves, and of the others only c holds out enough to be scored
            rows.append(event["row"])
            monkeypatch.setattr(Recorded, "get_node_ids", lambda _: [2, 4, 5])

    deploy(listener)
    assert [row["clients"] for row in rows] == [4, 3, 3]
    assert "client-loss" not in rows[-1]


def test_stragglers_at_sites_are_as_in_their_simulation(init):
    settings = {"stragglers": 0.9, "local_epochs": 1, "batch_size": 8}
    init(*(f"--{name.replace('_', '-')}={value}" for name, value in settings.items()))
    expected = simulate(dataset="all.csv", client_column="site", **LIKE_SITES, **settings)
    assert distance(deploy()[0], expected.state_dict) < 1e-6


def test_approving_an_unmasked_run_changes_no_key(init):
    init("--no-secure-aggregation")
    plan = Plan(opened("west")[1].site(opened("west")[0]))
    asked = Asked(
        settings=plan.written | {"seed": 1}, sites=plan.trusted.sites | {"north": "other"}
    )
    with pytest.raises(RefusalError):
        plan.admit(asked)
    plan.approve(asked)
    assert read_toml(Path("kit/west/trusted.toml"))["sites"] == plan.trusted.sites


def test_a_new_run_loads_the_data_anew_and_a_bad_site_file_ends_no_site(init, monkeypatch):
    init("--no-secure-aggregation")
    kept, loads, load = {name: station(name) for name in SITE_KINDS}, [], consensus.SiteData
    monkeypatch.setattr(kits, "station", kept.get)
    monkeypatch.setattr(consensus, "SiteData", lambda *args: loads.append(args[1]) or load(*args))
    deploy()
    first = loads.count(0)
    deploy(num_server_rounds=6)
    assert loads.count(0) == 2 * first  # and not for each round
    edit("north/site.toml", min_exampels=5)
    with pytest.raises(DataError, match="north: SettingsError"):
        deploy()


def test_a_first_row_that_may_be_a_patient_is_never_sent_as_names(init):
    for name in "ab":
        rows = [
            [f"P {i}", "Bern" if i % 2 else "Chur", "ill" if i % 3 else "well"] for i in range(60)
        ]
        write(f"{name}.csv", [["Jane Doe", "Nowhereville", "Huntington"], *rows])
    init("--label-column", "last", sites="a=a.csv,b=b.csv")
    with pytest.raises(DataError, match="a: DataError"):
        deploy()
    assert "Jane" not in str(sent("a"))


def test_a_server_cannot_have_a_site_train_on_one_batch(init):
    init("--no-secure-aggregation")
    alone, _ = deploy()
    model, _ = deploy(tamper=tampering("train", work_shares=dict.fromkeys("012", 1e-9)))
    assert distance(model, alone) == 0


def test_a_key_that_the_server_swaps_is_refused(init, cli):
    init()
    Path("kit/west/node.key").unlink()
    cli("deploy", "key", "kit/west")
    shutil.copy("kit/west/west.pub", "kit/server/sites")
    with pytest.raises(DataError, match=r"north: .*the key of 'west' has changed"):
        deploy()


def test_a_key_that_was_not_known_is_settled_by_the_first_run(init, cli):
    init("--own-keys", "west")
    cli("deploy", "key", "kit/west")
    public = Path(shutil.copy("kit/west/west.pub", "kit/server/sites")).read_text().strip()
    assert "trusts west with the key that the first run brings" in checks.plan(*opened("north"))
    deploy()
    assert read_toml(Path("kit/north/trusted.toml"))["sites"]["west"] == public


@pytest.mark.parametrize("rows", [1, 9, 60])
def test_a_site_of_too_few_patients_sends_nothing_and_check_says_why(init, cli, rows):
    init("--port", 1)
    own = [[f"p{i % 9}", *row] for i, row in enumerate(table_rows(rows))]
    write("west.csv", [["patient_id", "length", "mass", "label"], *own])
    with pytest.raises(DataError, match="west: This site trains on fewer patients than its min-ex"):
        deploy()
    assert [line["content"]["notes"].keys() for line in sent("west")] == [{"fatal"}]
    edit("west/site.toml", host="127.0.0.1")
    assert re.search("FIX  data: .* min-examples, 10", cli("deploy", "check", "kit/west")[1])


def planted():
    """Hospitals where one patient has a class, a town and a measurement of her own."""
    Path("set").mkdir()
    for seed, name in enumerate("abc"):
        rng = np.random.default_rng(seed)
        who = np.minimum(np.arange(150), 138)  # she has twelve rows
        hers = (who == 138) & (name == "b")
        x = rng.normal(size=150)
        table(
            f"set/{name}.csv",
            name=[f"Jane Doe {name}{i}" for i in who],
            town=np.where(hers, "Nowhereville", rng.choice(["Bern", "Chur"], 150)),
            x=x,
            rare=np.where(hers, [f"7654.3{i % 4}11 copies" for i in range(150)], ""),
            label=np.where(hers, "Huntington", np.where(x > 0, "ill", "well")),
        )
    return ",".join(f"{name}=set/{name}.csv" for name in "abc")


def test_the_server_of_a_masked_run_receives_no_name_no_rare_value_and_only_noise(init, cli):
    init("--algorithm", "scaffold", sites=planted())
    model, replies = deploy(out="run")
    texts = [reply.content.config_records[jobs.KEY][jobs.KEY] for reply in replies]
    kept = [path.read_bytes().decode("latin-1") for path in Path("run").rglob("*.*")]
    assert not re.search(r"jane|nowhere|huntington|7654\.3|copies", " ".join(texts + kept), re.I)
    assert "chur" in " ".join(texts)
    assert {json.loads(text)["loss_sum"] for text in texts} == {0}
    assert json.loads(Path("run/data.json").read_text())["mean"][2] == 0
    assert "worst-client-accuracy" not in RunFolder(Path("run")).history()[-1]

    arrays = [(r.metadata.src_node_id, r.content.array_records["arrays"]) for r in replies]
    assert {name for _, record in arrays for name in record} == {"masked"}
    for node in {node for node, _ in arrays}:
        vectors = [own["masked"].numpy() for n, own in arrays if n == node and own]
        values = 2 * sum(tensor.numel() for tensor in model.values())  # the update and c_i
        assert 8 * values <= vectors[-2].nbytes <= 8 * (values + 6)  # and the loss
        for vector in (*vectors[-3:], vectors[-2] - vectors[-3]):
            for byte in vector.view(np.uint8).reshape(-1, 8).T:
                assert stats.chisquare(np.bincount(byte, minlength=256)).pvalue > 1e-9

    (results,) = Path("kit/b/results").iterdir()
    assert cli("predict", results, "set/b.csv")[0] == 0  # with the unit that it withheld
    simulated = simulate(dataset="set", algorithm="scaffold", **LIKE_SITES)
    assert distance(model, simulated.state_dict) < 1e-6


def test_a_rare_class_trains_once_the_plan_lists_it(init):
    init("--classes", "ill,well,Huntington", sites=planted())
    model, _ = deploy()
    assert len(model["5.bias"]) == 3
    simulated = simulate(dataset="set", classes="ill,well,Huntington", **LIKE_SITES)
    assert distance(model, simulated.state_dict) < 1e-6


def test_a_site_that_holds_out_too_few_sends_no_scores(init):
    init("--no-secure-aggregation")  # north holds out 6 of its 30
    events = []
    deploy(events.append)
    assert "evaluate" not in [line["kind"] for line in sent("north")]
    assert "and send no scores: north." in str(events)
    expected = simulate(dataset="all.csv", client_column="site", **LIKE_SITES).history[-1]
    last = [event["row"] for event in events if "row" in event][-1]
    assert last["client-loss"] == pytest.approx(expected["client-loss"])


def test_every_message_that_leaves_is_recorded_in_full(init):
    init(sites=hospitals())
    _, replies = deploy()
    own = [reply.content for reply in replies if reply.metadata.src_node_id == 2]
    lines = sent("north")
    assert [line["content"] for line in lines] == [json.loads(c[jobs.KEY][jobs.KEY]) for c in own]
    assert [set(line["arrays"]) for line in lines] == [set(c["arrays"]) for c in own]
    second = [line for line in lines if (line["kind"], line["round"]) == ("train", 2)]
    assert [line["stage"] for line in second] == ["keys", "share", "mask", "confirm", "unmask"]
    assert all(line["masked"] and line["run"] == lines[0]["run"] for line in second)
    assert second[2]["bytes"] > 8 * 40_000 > second[0]["bytes"]
    assert (lines[0]["kind"], lines[0]["masked"]) == ("survey", False)


def test_each_site_keeps_the_model_and_its_own_scores(init):
    init("--min-examples", 5, sites=hospitals())
    model, _ = deploy(out="run")
    counts, hits = [], []
    for name in ("north", "south", "west"):
        (folder,) = Path("kit", name, "results").iterdir()
        assert distance(load_model(folder).state_dict(), model) == 0
        (row,) = csv.DictReader((folder / "scores.csv").read_text().splitlines())
        counts.append(int(row["examples"]))
        hits.append(int(row["examples"]) * float(row["accuracy"]))
        assert sent(name)[-1]["content"]["notes"] == {}
    assert sum(hits) / sum(counts) == pytest.approx(
        RunFolder(Path("run")).history()[-1]["client-accuracy"]
    )
    assert (
        predict(folder, "hospitals/west.xlsx").labels
        == predict("run", "hospitals/west.xlsx").labels
    )


def test_sites_are_added_and_removed_without_touching_the_others_data_or_keys(init, cli):
    init()
    deploy()
    handed_over = Path(shutil.move("kit/south", "south"))

    def others():
        files = [*Path("kit/north").rglob("*"), *handed_over.rglob("*")]
        return {
            p: p.read_bytes() for p in files if p.is_file() and p != Path("kit/north/trusted.toml")
        }

    before = others()
    write("east.csv", [["length", "mass", "label"], *table_rows(seed=7)])
    assert cli("deploy", "add", "kit", "east=east.csv")[0] == 0
    assert cli("deploy", "remove", "kit/server", "west")[0] == 0
    assert others() == before
    assert not Path("kit/server/sites/west.pub").exists()
    shutil.move(handed_over, "kit/south")
    with pytest.raises(
        DataError, match=r"start:\n  south: .* the sites are \['east', 'north', 'south'\]"
    ):
        deploy()
    assert cli("deploy", "approve", "kit/south", "--yes")[0] == 0
    model, _ = deploy()
    Path("set").mkdir()
    for name in ("east", "north", "south"):
        shutil.copy(f"{name}.csv", "set")
    assert distance(model, simulate(dataset="set", **LIKE_SITES).state_dict) < 1e-6
    assert "a name of its own" in cli("deploy", "add", "kit", "North")[2]
    assert "no site 'west'" in cli("deploy", "remove", "kit", "west")[2]


def test_masks_are_on_from_three_sites(init, cli):
    init(sites="a,b")
    assert not read_toml(Path("kit/a/config.toml"))["secure-aggregation"]
    command = ["deploy", "init", "three", "--host", "h", "--sites", "a,b,c"]
    error = cli(*command, "--algorithm", "test_own_algorithms:Median")[2]
    assert "unless --no-secure-aggregation" in error
    cli(*command)
    assert read_toml(Path("three/a/site.toml"))["require-secure-aggregation"]


@pytest.mark.parametrize(("ahead", "fine"), [(10, False), (4, True), (-60, True), (-310, False)])
def test_a_clock_must_be_within_flowers_window(ahead, fine):
    if fine:
        assert checks.check_clock(ahead) is None
        return
    with pytest.raises(SettingsError, match="5 s ahead and 305 s behind"):
        checks.check_clock(ahead)


def test_sites_that_write_their_labels_differently_are_refused_before_round_1(init):
    x = np.random.default_rng(0).normal(size=60)
    table("a.csv", x=x, label=["yes", "no"] * 30)
    table("b.csv", x=x, label="10" * 30)
    init(sites="a=a.csv,b=b.csv")
    with pytest.raises(DataError, match="a has the label 'no', and b has '0'"):
        deploy()


def test_the_record_shows_what_the_server_chose(init):
    init(sites=hospitals())
    deploy(batch_size=7)
    asked = {line["kind"]: line["asked"] for line in sent("north")}
    assert asked["train"]["batch-size"] == 7
    assert asked["findings"]["data_schema"]["classes"] == ["ill", "well"]
    assert len(asked["moments"]["windows"]) == len(asked["moments"]["measured"]) > 0


def test_a_simulation_says_when_a_client_could_not_be_a_site(cli):
    planted()
    write("set/d.csv", [line.split(",") for line in Path("set/a.csv").read_text().split("\n")[:6]])
    _, out, err = cli("run", "--dataset", "set", "--rounds", 1, "--out", "run")
    assert len(json.loads(Path("run/data.json").read_text())["classes"]) == 3
    assert "d has fewer patients than min-examples" in out + err


def test_two_passes_of_the_scaling_do_not_single_out_a_far_value():
    values, whose = np.r_[np.arange(40.0), 999_999, np.nan], np.arange(42)
    told = partial(withholding.summed, whose, 10)
    windows = np.array([[0, np.inf], [0, 1000]])
    counts, totals, _ = scaling.moments([values, values], windows, told)
    assert counts.tolist() == [41, 31]
    assert totals[0] - totals[1] == 999_999 + sum(range(31, 40))
