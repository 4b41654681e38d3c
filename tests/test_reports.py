import base64
import re
import shlex
import tomllib
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from federations import Blobs, quick, same
from kits import deploy
from matplotlib.colors import to_hex
from samples import hospitals, site_tables, table
from sklearn.metrics import accuracy_score, roc_auc_score

from fedbloom import compare, load_model, simulate
from fedbloom.errors import DivergedError, SettingsError
from fedbloom.experiment import Experiment
from fedbloom.reports.formats import Table
from fedbloom.runs import curves, figures
from fedbloom.runs.folder import RunFolder

HOSTILE = '<img src=x onerror=a()>" & $\\input{y}%_μ'
SMALL = {"rounds": 2, "local_epochs": 1, "model": "logistic", "progress": False}


class Read(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.texts, self.pictures = set(), [], []
        self.feed(Path(folder, "report.html").read_text())
        self.text = "\n".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        for name, value in attributes:
            assert re.fullmatch("lang|charset|(data-)?name|content|http-equiv|class|alt|src", name)
            if name == "src":
                assert value.startswith("data:image/")
                self.pictures.append(base64.b64decode(value.partition(",")[2]))

    def handle_data(self, data):
        if data.strip() and self.lasttag not in ("style", "title"):
            self.texts.append(data)


def test_a_runs_report_opens_with_its_finding_and_ends_with_what_repeats_it(cli):
    hospitals()
    settings = {"dataset": "hospitals", "ignore_columns": ["Sex"], "algorithm": "fedadam"}
    result = simulate(out="my run", fraction_evaluate=1, holdout=0.4, **settings, **SMALL)
    page = Read("my run")
    assert f"accuracy {result.history[-1]['accuracy']:.1%}" in page.texts[1]
    assert {"north", "south", "west", "By class", "How the data was read"} <= {*page.texts}
    assert str(Path.cwd()) not in page.text
    command, _, toml, _ = page.texts[-4:]
    Path("copied.toml").write_text(toml)
    for out, words in (("a", shlex.split(command)[1:]), ("b", ["run", "copied.toml"])):
        assert cli(*words, "--out", out)[0] == 0
        assert same(torch.load(f"{out}/model.pt"), result.state_dict)


def test_each_clients_scores_are_scikit_learns():
    result = simulate(fraction_evaluate=1, partition="labels", labels_per_client=3, **SMALL)
    folder, model = RunFolder(result.folder), load_model(result.folder).eval()
    workload = Experiment(folder.settings()).workload
    rows = folder.rows("per-client.csv", "client")
    assert [row["client"] for row in rows] == [*"01234"]
    for client, row in enumerate(rows):
        held = workload.held_out(client)
        inputs, true = held.dataset.fetch(torch.tensor(held.indices))
        chances = model(inputs).detach().double().softmax(1)
        areas = [roc_auc_score(true == label, chances[:, label]) for label in true.unique()]
        expected = len(true), 3, accuracy_score(true, chances.argmax(1)), np.mean(areas)
        found = [row[name] for name in ("examples", "classes", "accuracy", "auroc")]
        assert found == pytest.approx(expected)


def test_users_text_stays_text(cli):
    x = np.random.default_rng(0).normal(size=160).round(3)
    quoted = '"' + HOSTILE.replace('"', '""') + '"'
    table("t.csv", x=x, site=[quoted, "[b]"] * 80, label=np.where(x > 0, quoted, "<script>"))
    algorithms = {"local": {}, HOSTILE: "fedavg"}
    data = {"dataset": "t.csv", "client_column": "site"}
    folder = compare(algorithms=algorithms, seeds=[0], **data, **SMALL).folder
    for path in (folder, folder / "local_seed=0"):
        page = Read(path)
        assert {HOSTILE, "<script>", "[b]"} <= {*page.texts}
        assert not page.tags & {"script", "a", "link"}
    page = Read(folder)
    assert tomllib.loads(page.texts[-2])["compare"]["algorithms"].keys() == algorithms.keys()
    assert all(HOSTILE in ElementTree.fromstring(svg).itertext() for svg in page.pictures)
    latex = (folder / "summary.tex").read_text()
    assert r"\& \$\textbackslash{}input\{y\}\%\_$\mu$" in latex
    assert "{[}b{]}" in latex
    assert r"\<img" in (folder / "summary.md").read_text()
    fonts = re.findall(rb"/Subtype\s*/(Type3|CIDFontType2)", (folder / "compare.pdf").read_bytes())
    assert set(fonts) == {b"CIDFontType2"}


def test_latex_has_booktabs_rules_true_minus_signs_and_no_ligatures():
    latex = Table("50%", ["Run", "Gain"], [["a--b lr=1e-05", "-1.0 (-2.0 to +0.5)"]]).latex()
    assert r"\caption{50\%}" in latex
    assert "\\midrule\na-{}-b lr=1e-05 & $-$1.0 ($-$2.0 to +0.5) \\\\\n\\bottomrule" in latex


@pytest.mark.parametrize("level", ["client", "example"])
def test_no_report_shows_what_privacy_keeps_back(level):
    site_tables()
    settings = {"dp_clip_norm": 1, "dp_noise_multiplier": 1, "dp_level": level, **SMALL}
    settings |= {"dataset": "all.csv", "client_column": "site"}
    found = compare(algorithms=["fedavg"], seeds=[0], **settings)
    for folder in (found.folder, found.folder / "fedavg_seed=0"):
        page = Read(folder)
        drawn = " ".join(svg.decode() for svg in page.pictures if svg[1:4] != b"PNG")
        assert "epsilon" in page.text.lower()
        assert not re.search(
            "north|south|Seconds|Read |Split|train(ing)? loss|>training<", page.text + drawn
        )


def test_a_site_has_its_own_report(init):
    init("--evaluate-every", 1, sites=hospitals())
    deploy()
    (folder,) = Path("kit/north/results").iterdir()
    page, (scores,) = Read(folder), RunFolder(folder).rows("scores.csv", "scored-on")
    assert f"accuracy {scores['accuracy']:.1%}" in page.texts[1]
    assert f"the {scores['examples']} examples that it held out" in page.texts[1]
    assert len(page.pictures) == 2
    assert "sees only the sum" in Read(next(Path("kit/server").glob("*-fedavg"))).text


@pytest.mark.parametrize("options", ["--dp-clip-norm 1 --dp-noise-multiplier 1", "--holdout 0.03"])
def test_a_sites_report_has_no_score_that_it_would_not_send(init, options):
    init(*options.split())
    deploy()
    page = Read(next(Path("kit/north/results").iterdir()))
    assert "only in scores.csv" in page.text
    assert ("%" in page.text, page.pictures) == (False, [])


def test_a_diverged_run_has_a_report():
    with pytest.raises(DivergedError):
        simulate(max_grad_norm=0, learning_rate=1e6, rounds=3, out="r", progress=False)
    assert Read("r").texts[1].startswith("The run diverged")


@pytest.mark.parametrize("name", ["a", "W" * 48, "_fedprox learning-rate=0.01 " * 4])
def test_24_equal_curves_are_told_apart_under_a_whole_legend(name):
    history = [{"round": r, "accuracy": r / 200} for r in range(1, 101)]
    panels = curves.of_groups({f"{name}{i}": [history] for i in range(24)}, ["test"])
    with figures.blank((1, 1)) as (drawn, _):
        curves.draw(drawn, panels)
        (legend,), (axes,) = drawn.legends, drawn.axes
        box = legend.get_window_extent()
        assert all(drawn.bbox.contains(*corner) for corner in box.corners())
        assert not box.overlaps(axes.get_tightbbox())
    assert len(legend.get_texts()) == 24
    assert len({to_hex(line.get_color()) for line in axes.lines}) == 24
    assert len({line.get_markevery() for line in axes.lines}) == 24


def test_a_result_is_short_and_on_round_gets_its_rows():
    rows = []
    result = quick(Blobs, on_round=rows.append)
    assert rows == result.history
    assert len(repr(result)) < 120 + len(str(result.folder))
    assert f'<td class="number">{rows[-1]["accuracy"]:.1%}' in result._repr_html_()
    assert result._repr_html_().count("<img") == 2


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("epochs", "Did you mean 'local-epochs'?"),
        ("server_lr", "Did you mean 'server-learning-rate'"),
        ("clients", "Did you mean 'num-clients'?"),
        ("zzz_qq", "The nearest are"),
    ],
)
def test_a_misspelt_setting_gets_the_nearest_few(name, hint):
    with pytest.raises(SettingsError, match=re.escape(hint)) as caught:
        simulate(**{name: 1})
    assert str(caught.value).count("'") <= 2 * (1 + 3)


def test_a_band_goes_on_when_one_of_its_runs_has_stopped():
    line = curves.Line("a", 0, [{2: 1.0, 4: 3.0}, {2: 3.0, 4: 5.0, 6: 9.0}])
    with figures.blank((1, 1)) as (drawn, _):
        curves.draw(drawn, {"loss": [line]})
    assert drawn.axes[0].lines[0].get_xydata().tolist() == [[2, 2], [4, 4], [6, 6]]
