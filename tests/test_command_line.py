import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import fedbloom
from fedbloom.config import anchored
from fedbloom.errors import SettingsError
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
        ("--engine flwr", "Did you mean 'flower'?"),
        ("--alpha 0", "alpha cannot be '0'. It should be greater than 0."),
        ("--learning-rate nan", "learning-rate cannot be 'nan'"),
        ("--max-grad-norm -1", "max-grad-norm cannot be '-1'"),
        ("--batch-size 2.5", "batch-size cannot be '2.5'"),
        ("--num-clients 5000", "only 1437 training examples"),
        ("--device cuda:99", "device cannot be 'cuda:99'"),
        ("--device gpu", "device cannot be 'gpu'"),
        ("--task nowhere:Task", "No module named 'nowhere'"),
        ("--algorithm-options tau=1", "unexpected keyword argument 'tau'"),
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
        ("import fedbloom.cli.main as m; m._parser().format_help()", "torch ray flwr numpy"),
        ("import fedbloom.strategies.classic", "torch ray"),
    ],
)
def test_light_imports_stay_light(code, unwanted):
    script = f"{code}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not set(unwanted.split()) & set(loaded)
