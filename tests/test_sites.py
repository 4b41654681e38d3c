"""What sites and their server do, with the kit's own files but in one process."""

import json
import re
import shutil
import stat
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch
from federations import Blobs, blobs, distance
from flwr.app import RecordDict
from kits import deploy, edit, sent
from PIL import Image
from samples import (
    POOLED,
    SITE_KINDS,
    hospitals,
    image_folder,
    scans,
    table,
    table_rows,
    write,
)

from fedbloom import jobs, predict, simulate
from fedbloom.config import read_toml
from fedbloom.core.round import Round
from fedbloom.deploy import keys
from fedbloom.deploy.kit import ServerFile, SiteFile
from fedbloom.errors import DataError, QuorumError
from fedbloom.node.plan import Asked, Plan
from fedbloom.runs.folder import RunFolder
from fedbloom.server import preparation, sites


@pytest.mark.parametrize("options", [["--no-secure-aggregation"], []])
def test_sites_agree_on_classes_and_scaling_and_train_like_their_simulation(init, options):
    init("--algorithm", "scaffold", *options)
    model, replies = deploy()
    simulated = simulate(
        algorithm="scaffold", rounds=3, fraction_evaluate=1, progress=False, **POOLED
    )
    assert distance(model, simulated.state_dict) < 1e-6
    unmasked = {name for reply in replies for name in reply.content.array_records.get("arrays", ())}
    assert (
        {"moments", "update", "control", "ranks"} <= unmasked if options else unmasked == {"masked"}
    )


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("label", [{}, {"label_column": "Chol", "label_kind": "number"}])
def test_raw_exports_train_at_their_sites_like_their_folder(init, label, masked):
    options = [word for k, v in label.items() for word in (f"--{k.replace('_', '-')}", v)]
    init(*options, *["--no-secure-aggregation"] * (not masked), sites=hospitals())
    model, replies = deploy(out=str(Path("run").absolute()))
    simulated = simulate(
        dataset="hospitals", rounds=3, fraction_evaluate=1, test_fraction=0, **label
    )
    assert distance(model, simulated.state_dict) < 1e-6
    last, metric = RunFolder(Path("run")).history()[-1], "client-r2" if label else "client-auroc"
    assert last[metric] == pytest.approx(simulated.history[-1][metric], abs=1e-5)
    assert "severe" in str(replies)
    assert '"yes":' not in str(replies)  # how many smoke goes only into the sum
    assert not re.search(r"rare kind|H\d-0\d{3}", str(replies))
    here, there = (predict(run, "hospitals/west.xlsx") for run in ("run", simulated.folder))
    assert here.labels == (pytest.approx(there.labels, abs=1e-3) if label else there.labels)


def test_the_server_cannot_make_a_feature_of_an_identifier(init, monkeypatch):
    init(sites=hospitals())
    agree = sites.agree
    for forged in ({"features": ("Patient ID",)}, {"format": 1}):
        monkeypatch.setattr(sites, "agree", lambda *a, forged=forged: agree(*a).but(**forged))
        with pytest.raises(DataError, match=r"north: The (server names other|run is of an older)"):
            deploy()


def test_a_site_can_say_what_its_own_columns_hold(init):
    for name, seed in (("a", 0), ("b", 1)):
        days = [f"0{1 + i % 3}/0{1 + seed}/2024" for i in range(30)]
        table(f"{name}.csv", **{"first seen": days}, label=[i % 2 for i in range(30)])
    init(sites="a=a.csv,b=b.csv")
    with pytest.raises(DataError, match="a: DataError"):
        deploy()
    for file in Path("kit").glob("*/site.toml"):
        own = {"settings": {"column-kinds": {"first seen": "day-first"}}}
        file.write_text(tomli_w.dumps(read_toml(file) | own))
    deploy(out=str(Path("run").absolute()))
    days = 365.25 * json.loads(Path("run/data.json").read_text())["mean"][0]
    assert days == pytest.approx(4 * 365 + 1 + 31 / 2 + 1, abs=0.5)


def test_sites_agree_on_the_range_of_their_scans(init):
    scans("a", 0, 1000, np.uint16)
    scans("b", 300, 4000, np.uint16, seed=1)
    init("--min-examples", 5, sites="a=a,b=b")
    deploy(out=str(Path("run").absolute()))
    assert json.loads(Path("run/data.json").read_text())["levels"] == [0, 4096]


def test_a_deployment_of_release_0_1_goes_on_with_its_preparation(init):
    shutil.copytree(Path(__file__).parent / "fixtures/format-1-data", ".", dirs_exist_ok=True)
    init("--model", "logistic", "--algorithm", "scaffold", sites="a=a.csv,b=b.csv")
    for name in "ab":
        shutil.move(f"state-{name}", f"kit/{name}/state")
        Path(f"kit/{name}/trusted.toml").unlink()  # that release had none
    folder = RunFolder(Path("sites").absolute())
    agreement = sites.agreed(folder)
    preparation.reopen(folder, {"rounds": 2}, lambda s, _: agreement.experiment(s))
    model, _ = deploy(folder=folder)
    assert distance(model, torch.load("sites-after-2.pt")) < 1e-6


def test_sites_with_images_agree_on_one_shape(init):
    for i, name in enumerate("ab"):
        image_folder(name, seed=100 * i)
    shutil.rmtree("b/cat")
    for path in Path("b").glob("*/*.png"):
        Image.open(path).convert("L").resize((20, 24)).save(path)
    init("--min-examples", 5, sites="a=a,b=b")
    model, _ = deploy()
    assert (model["0.weight"].shape[1], len(model["11.bias"])) == (3, 3)


class AtSites(Blobs):
    def train_data(self, client_id):
        return blobs(int(self.site_data.read_text()), client_id)

    def augment(self, inputs):
        if self.site_data.with_suffix(".broken").exists():
            raise OSError("cannot open Jane Doe.dcm")
        return inputs


def test_an_exceptions_text_stays_at_its_site(init):
    for name, count in zip("abc", (20, 27, 34), strict=True):
        Path(name).write_text(str(count))
    init("--task", "test_sites:AtSites", sites="a=a,b=b,c=c")
    events = []

    def listener(event):
        events.append(event)
        if "row" in event:
            Path("b.broken").touch()

    _, replies = deploy(listener)
    assert [event["row"]["clients"] for event in events if "row" in event] == [3, 2, 2]
    assert "client 1 (b) is left out: OSError; the site's own log" in str(events)
    assert "Jane" not in str([events, replies])
    assert "Jane Doe.dcm" in Path("kit/b/state/site.log").read_text()


def test_faults_in_a_sites_file_stay_there_and_check_explains_them(init, cli):
    init("--port", 1)
    write("west.csv", [["length", "mass", "label"], ["Jane Doe", "1", "cat"], *table_rows()])
    with pytest.raises(DataError, match="west: DataError; the site's own log") as caught:
        deploy()
    assert "Jane" not in str(caught.value)
    config = Path("kit/west/site.toml")
    config.write_text(config.read_text().replace("fl.example.org", "127.0.0.1"))
    status, out, _ = cli("deploy", "check", "kit/west")
    assert status == 1
    assert "line 2: column 'length' holds 'Jane Doe'" in out
    assert "FIX  server: 127.0.0.1:1 does not answer" in out


def test_a_site_takes_no_path_from_the_server(init):
    init()
    plan = Plan(SiteFile.read(Path("kit/west")).site(Path("kit/west").absolute()))
    paths = {"dataset": "/etc", "test-data": "/etc", "data-dir": "/etc", "debug": True}
    told = plan.admit(Asked(settings=plan.written | paths, sites=plan.trusted.sites))
    assert "/etc" not in str(told)
    assert not told.debug


def with_names(init, *options):
    """Each site's table also has two columns that its folder says to ignore."""
    for seed, site in enumerate("ab"):
        rows = [
            [f"Patient {i % 20}", str(1950 + i), *r] for i, r in enumerate(table_rows(60, seed))
        ]
        write(f"{site}.csv", [["name", "born", "length", "mass", "label"], *rows])
    init("--ignore-columns", "name,born", *options, sites="a=a.csv,b=b.csv")


@pytest.mark.parametrize(
    "changes",
    [
        {"label-column": "name", "feature-scaling": "none", "ignore-columns": "label"},
        {"ignore-columns": "name"},
        {"path-column": "name"},
        {"classes": ""},
        {"encoding": "utf-16"},
        {"decimal": ","},
        {"group-column": "born"},
        {"column-kinds": "name = 'category'"},
        {"label-kind": "class"},
        {"task": "test_sites:AtSites", "ignore-columns": "", "classes": ""},
    ],
)
def test_the_server_cannot_choose_what_a_site_reads(init, changes):
    with_names(init, "--secure-aggregation", "--classes", "bird,cat,dog")
    with pytest.raises(
        DataError, match=r"a: The run is not this site's plan: .* where the plan has"
    ):
        deploy(**changes)
    assert "not this site's plan" in Path("kit/a/state/site.log").read_text()
    kept = [path.read_bytes() for path in Path("kit/server").rglob("*") if path.is_file()]
    assert not any(b"Patient" in content for content in kept)


@pytest.mark.parametrize(
    "forged", [{"features": ("born", "mass")}, {"classes": ("bird", "cat", "dog", "Patient 1")}]
)
def test_nor_can_it_through_the_agreed_schema(init, forged, monkeypatch):
    with_names(init, "--classes", "bird,cat,dog")
    agree = sites.agree
    monkeypatch.setattr(sites, "agree", lambda *args: agree(*args).but(**forged))
    with pytest.raises(DataError, match="a: The server names other"):
        deploy()


def test_a_sites_own_label_column_holds_whatever_the_server_says(init):
    with_names(init)
    for path in Path("kit").glob("*/site.toml"):
        path.write_text(
            path.read_text().replace("[settings]", '[settings]\nlabel-column = "label"')
        )
    _, replies = deploy(**{"label-column": "name"})
    assert '"bird"' in str(replies)
    assert "Patient" not in str(replies)


def test_a_site_that_insists_sends_nothing_unmasked(init):
    init()
    edit("*/config.toml", secure_aggregation=False)
    with pytest.raises(DataError, match="north: This site insists on secure-aggregation"):
        deploy()


def test_a_site_whose_data_changes_is_left_out(init):
    init()
    notes = []

    def listener(event):
        notes.append(event.get("note", ""))
        if event.get("row", {}).get("round") == 1:
            Path("west.csv").write_text(Path("west.csv").read_text() + "1,2,cat\n")

    deploy(listener)
    assert any("(west) is left out: The site's data has changed" in note for note in notes)


def test_waiting_for_sites_has_a_deadline_and_names_them(init):
    init("--node-timeout", 0.1)
    with pytest.raises(QuorumError, match="still missing: south"):
        deploy(offline=["south"])


def test_each_secret_is_in_one_folder_and_private(init, cli):
    init("--own-keys", "west")
    secrets = [
        p for p in Path("kit").rglob("*") if p.is_file() and b"PRIVATE KEY" in p.read_bytes()
    ]
    assert sorted(map(str, secrets)) == [
        "kit/north/node.key",
        "kit/server/server.key",
        "kit/south/node.key",
    ]
    subprocess.run(["git", "init", "-q"], check=True)
    assert not subprocess.check_output(["git", "status", "--porcelain", "kit"])
    assert "Put the public keys of west in" in cli("deploy", "start", "kit/server")[2]
    assert cli("deploy", "key", "kit/west")[0] == 0
    assert "remove it first" in cli("deploy", "key", "kit/west")[2]
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("kit").rglob("*.key")} == {0o600}
    prints = [
        {keys.fingerprint(Path("kit", n, f)) for f in ("node.key", f"{n}.pub")} for n in SITE_KINDS
    ]
    assert len(set.union(*prints)) == len(SITE_KINDS) == sum(map(len, prints))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--host h --sites a,../b", "sites cannot be '../b'"),
        ("--host h --sites a,Server", "none can be 'server'"),
        ("--host h --sites a", "at least 2"),
        ("--host {env.HOME} --sites a,b", "host cannot be"),
        ("--host https://h:1 --sites a,b", "without a scheme or a port"),
        ("--host h --sites a,b --dataset a.csv", "--dataset does not apply"),
        ("--host h --sites a,b --algorithm scafold", "Did you mean 'scaffold'"),
    ],
)
def test_a_bad_kit_is_not_written(cli, options, message):
    assert message in cli("deploy", "init", "kit", *options.split())[2]
    assert not Path("kit").exists()


def test_a_kit_of_format_1_is_read():
    """Users have such files, so these texts must never change."""
    Path("server.toml").write_text(
        'format = 1\nhost = "h"\nport = 9443\nlisten = "0.0.0.0"\nsites = ["a", "b"]\n'
    )
    Path("site.toml").write_text(
        'format = 1\nhost = "h"\nport = 9443\nname = "b"\nclient-id = 1\ndata = "b.csv"\n'
        'require-secure-aggregation = true\n[settings]\nignore-columns = ["name", "day"]\n'
    )
    assert ServerFile.read(Path()).sites == ["a", "b"]
    site = SiteFile.read(Path()).site(Path.cwd())
    assert (site.data, site.require_secure_aggregation) == (str(Path.cwd() / "b.csv"), True)
    assert (site.own, site.min_examples) == ({"ignore-columns": ["name", "day"]}, 10)


@pytest.mark.parametrize("options", [["--no-secure-aggregation"], []])
def test_private_sites_send_no_loss_and_no_statistics(init, options):
    init("--dp-clip-norm", 1, "--dp-noise-multiplier", 1, "--fraction-train", 0.7, *options)
    rows = []
    _, replies = deploy(lambda event: rows.extend([event["row"]] if "row" in event else []))
    assert [set(row) for row in rows] == [{"round", "epsilon", "seconds"}] * 3
    assert "moments" not in str(replies)
    assert set(re.findall(r'"loss_sum": ([^,]+)', str(replies))) == {"0.0"}


def give_each_site(weights):
    for file in Path("kit").glob("*/site.toml"):
        file.write_text(tomli_w.dumps(read_toml(file) | {"settings": {"weights": str(weights)}}))


def test_sites_that_start_from_a_run_take_its_columns_and_scaling(init):
    rows = [["mass", "length", "label"], *([b, a, c] for a, b, c in table_rows(seed=9))]
    weights = simulate(dataset=write("first.csv", rows), rounds=1).folder / "model.pt"
    init("--weights", weights)
    give_each_site(Path(shutil.copy(weights, "handed-over.pt")).absolute())  # with no data.json
    model, _ = deploy()
    simulated = simulate(weights=weights, rounds=3, fraction_evaluate=1, **POOLED)
    assert distance(model, simulated.state_dict) < 1e-6


def test_an_agreement_of_release_0_1_gets_the_input_that_its_model_had(init):
    for i, name in enumerate("ab"):
        image_folder(name, each=2, seed=100 * i)
    init("--model", "squeezenet1_1", "--min-examples", 2, sites="a=a,b=b")
    deploy(**{"num-server-rounds": 1})
    stored = json.loads((path := next(Path("kit").rglob("sites.json"))).read_text())
    del stored["fitted"]
    stored["data"]["shape"] = [3, 16, 16]  # the images' own; SqueezeNet needs 17
    path.write_text(json.dumps(stored))
    assert sites.agreed(RunFolder(path.parent)).data.shape == (3, 17, 17)


def test_a_column_that_the_run_of_the_weights_lacked_is_left_out_and_named(init):
    rows = [["mass", "label"], *(row[1:] for row in table_rows(seed=9))]
    weights = simulate(dataset=write("first.csv", rows), rounds=1).folder / "model.pt"
    init("--weights", weights)
    give_each_site(Path(shutil.copy(weights, "handed-over.pt")).absolute())
    events = []
    model, _ = deploy(events.append)
    assert model["1.weight"].shape[1] == 1
    assert "Left out: length (unknown to the weights)." in str(events)


def test_what_one_site_leaves_out_or_ignores_is_as_in_the_folder(init):
    Path("set").mkdir()
    x = np.random.default_rng(0).normal(size=(2, 120))
    table(
        "set/a.csv", x=x[0], y=x[1], note=[f"n{i}" for i in range(120)], extra=x[0], label=x[0] > 0
    )
    x = x[:, :60].repeat(2, 1) + 0.5  # pairs of rows that are equal but for the note
    table("set/b.csv", x=x[0], y=x[1], note="pq" * 60, label=x[0] > 0)
    init("--ignore-columns", "extra", sites="a=set/a.csv,b=set/b.csv")
    settings = {"rounds": 3, "fraction_evaluate": 1, "test_fraction": 0, "ignore_columns": "extra"}
    assert distance(deploy()[0], simulate(dataset="set", **settings).state_dict) < 1e-6


def stop_after_first_sum(lost):
    """The server dies once it has unmasked round 1, before its checkpoint."""
    folder = RunFolder(Path("kit/server/run").absolute())

    def die(*_):
        raise KeyboardInterrupt

    def lose(message):
        if jobs.job_in(message).kind == "train" and jobs.job_in(message).clients == lost:
            message.content = RecordDict()

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Round, "close", die)
        deploy(out=str(folder.path), tamper=lose)
    return folder


def test_a_sum_is_not_repeated_without_a_site_that_was_in_it(init):
    init("--node-timeout", 0.1)
    folder = stop_after_first_sum([])
    with pytest.raises(QuorumError, match="cannot be repeated without west"):
        deploy(folder=folder, offline=["west"])
    assert [(x["kind"], x["stage"]) for x in sent("north")].count(("train", "unmask")) == 1
    assert distance(deploy(folder=folder)[0], deploy()[0]) == 0


def test_nor_with_one_that_was_not(init):
    init()
    deploy(folder=(folder := stop_after_first_sum([2])))
    assert [row["clients"] for row in folder.history()] == [2, 3, 3]


def test_the_last_scores_say_which_site_they_lack(init):
    init("--min-examples", 1)
    said = []

    def lose(message):
        if (job := jobs.job_in(message)).kind == "evaluate" and job.clients == [2]:
            message.content = RecordDict()

    deploy(lambda event: said.append(event.get("summary", "")), tamper=lose)
    assert "The last scores at the clients lack 1 of them: 2 (west)." in "".join(said)
