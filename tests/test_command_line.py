import ast
import importlib
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import fedbloom
from fedbloom.config import anchored
from fedbloom.errors import SettingsError
from fedbloom.runs.progress import headline
from fedbloom.settings import Settings

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--algorithm scafold", "Did you mean 'scaffold'?"),
        ("--dataset mnst", "Did you mean 'mnist'?"),
        ("--model lennet", "Did you mean 'lenet'?"),
        ("--partition dirichet", "Did you mean 'dirichlet'?"),
        ("--local-epoch 2", "Did you mean '--local-epochs'?"),
        ("--lr 0.1", "Did you mean '--learning-rate'?"),
        ("--algorithm examples/mine.py:Mine", "is a path. Write module:attr"),
        ("--task mine.py:Mine", "is a path. Write module:attr"),
        ("--engine flwr", "Did you mean 'flower'?"),
        ("--alpha 0", "alpha cannot be '0'. It should be greater than 0."),
        ("--learning-rate nan", "learning-rate cannot be 'nan'"),
        ("--max-grad-norm -1", "max-grad-norm cannot be '-1'"),
        ("--batch-size 2.5", "batch-size cannot be '2.5'"),
        ("--num-clients 5000", "only 1437 training examples"),
        ("--device cuda:99", "device cannot be 'cuda:99'"),
        ("--device gpu", "device cannot be 'gpu'"),
        ("--task nowhere:Task", "No module named 'nowhere'"),
        ("--algorithm-options eta=1", "unexpected keyword argument 'eta'"),
        ("--algorithm-options tau=1", "tau needs an adaptive server-optimizer"),
        ("--patience 2 --evaluate-every 0", "patience needs"),
        ("--patience 2 --task federations:Bowls --num-clients 2", "patience needs"),
        ("absent.toml", "Cannot read absent.toml"),
    ],
)
def test_a_bad_setting_gets_one_line_and_no_run(cli, options, message):
    status, out, err = cli("run", *options.split())
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
    assert not Path("runs").exists()


def test_a_misspelt_setting_in_a_file_gets_the_nearest(cli):
    Path("c.toml").write_text("num_client = 3\r\n", encoding="utf-8-sig")
    assert "Did you mean 'num-clients'?" in cli("run", "c.toml")[2]


def test_run_points_a_comparisons_file_to_compare(cli):
    Path("c.toml").write_text("[compare]\nseeds = [0]\n")
    assert "is for `fedbloom compare`" in cli("run", "c.toml")[2]


def test_a_run_names_the_settings_that_it_ignores(cli):
    command = ["run", "--rounds", 1, "--local-epochs", 1, "--proximal-mu", 1, "--alpha", 1]
    assert "Without effect on this run: proximal-mu, alpha." in cli(*command, "--partition=iid")[1]
    assert "Without effect" not in cli(*command, "--algorithm", "fedprox")[1]


def test_scores_from_the_clients_are_not_shown_as_the_test_sets():
    row = {"train-loss": 1, "client-loss": 2, "client-accuracy": 0.5}
    assert headline(row) == "loss 1  client loss 2  client accuracy 50.0%"
    assert headline(row | {"test-loss": 3, "accuracy": 1}) == "loss 1  test loss 3  accuracy 100.0%"


def test_flwr_run_refuses_relative_paths():
    with pytest.raises(SettingsError, match="data-dir is the relative path 'data'"):
        anchored({"data-dir": "data"}, None)
    assert anchored({"data-dir": "~/data"}, None) == {"data-dir": str(Path.home() / "data")}


def test_the_run_config_and_the_reference_follow_the_settings():
    for path, text in runpy.run_path(ROOT / "scripts/sync_settings.py")["derived"]().items():
        assert path.read_text(encoding="utf-8") == text, "run scripts/sync_settings.py"
    tool = (project := tomllib.loads((ROOT / "pyproject.toml").read_text()))["tool"]
    assert Settings.parse(tool["flwr"]["app"]["config"]) == Settings()
    versions = project["project"]["version"], tool["uv"]["dependency-metadata"][0]["version"]
    assert set(versions) == {fedbloom.__version__}


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import fedbloom.cli.commands as m; m.parser().format_help()", "torch ray flwr numpy"),
        ("import fedbloom.strategies.classic", "torch ray"),
    ],
)
def test_light_imports_stay_light(code, unwanted):
    script = f"{code}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not set(unwanted.split()) & set(loaded)


def test_flowers_private_names_stand_in_one_module():
    """Public is what one of Flower's packages exports, and `ClientProxy`, which its docs show."""
    for path in (ROOT / "fedbloom").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("flwr"):
                public = {
                    *getattr(importlib.import_module(node.module), "__all__", ()),
                    "ClientProxy",
                }
                private = {alias.name for alias in node.names} - public
                assert path.name == "flower_private.py" or not private, path
