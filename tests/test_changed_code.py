"""A run does not go on, nor count as finished, once the code that it ran has changed."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SMALL = ["--rounds", 1, "--local-epochs", 1, "--num-clients", 2]
FILES = {
    "numbers_of_mine.py": "WIDTH = 5\n",
    "own/__init__.py": "LEVEL = 1\n",
    "own/layers.py": "from torch import nn\nfrom numbers_of_mine import WIDTH\n\n"
    "def net():\n"
    "    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.Dropout(WIDTH / 50))\n",
    "own/task.py": "from federations import Blobs\n\nclass Mine(Blobs):\n"
    "    def loss(self, output, target):\n        from .layers import WIDTH\n"
    "        return 2 * WIDTH * super().loss(output, target)\n\n"
    "if __name__ == '__main__':\n    print('a')\n",
    "far_rule.py": "from fedbloom.clients import LocalRule\n\nclass Rule(LocalRule):\n"
    "    name = 'far-rule'\n    factor = 2\n",
    "my_algorithm.py": "import far_rule\nfrom fedbloom.strategies import FedAvg\n\n"
    "class Mine(FedAvg):\n    rule = 'far-rule'\n    eta = 2\n",
}
TASK, MODEL = ["--task", "own.task:Mine"], ["--model", "own.layers:net"]


@pytest.fixture(autouse=True)
def project():
    Path("own").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("options", "change"),
    [
        (TASK, ("own/task.py", "2 *", "3 *")),
        (TASK, ("numbers_of_mine.py", "5", "6")),
        (TASK, ("own/__init__.py", "1", "2")),
        (MODEL, ("own/layers.py", "/ 50", "/ 25")),
        (MODEL, ("numbers_of_mine.py", "5", "6")),
        ([], ("my_algorithm.py", "= 2", "= 3")),
        ([], ("far_rule.py", "= 2", "= 3")),
    ],
)
def test_an_edit_is_refused_until_it_is_undone(cli, options, change):
    compare = ["compare", "--algorithms", "my_algorithm:Mine", "--seeds", 0, "--out", "c"]
    compare, folder = compare + SMALL + options, "c/my_algorithm_Mine_seed=0"
    what = change[0].removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    assert cli(*compare)[0] == 0
    edit(*change)
    for command in (compare, ["resume", folder, "--rounds", 2]):
        status, _, err = cli(*command)
        assert (status, len(err.splitlines())) == (1, 1)
        assert f"The code of {what} is not what" in err
        assert "choose another `out`, or delete that folder" in err
    shutil.rmtree(f"{folder}/checkpoint")
    assert f"The code of {what}" in cli(*compare)[2]
    Path(change[0]).write_text(FILES[change[0]])
    assert "Already finished" in cli(*compare)[1]


def test_comments_line_ends_and_a_main_block_are_not_the_code(cli):
    assert cli("run", *TASK, *SMALL, "--out", "r")[0] == 0
    edit("own/task.py", "print('a')", "print('b')  # a remark")
    edit("own/layers.py", "\n", "  # a remark\r\n")
    edit("my_algorithm.py", "= 2", "= 3")  # this run does not use it
    assert cli("resume", "r", "--rounds", 2)[0] == 0


def test_code_that_never_finished_a_round_may_be_mended(cli):
    edit("my_algorithm.py", "eta = 2", "def server_step(self, mean): return mean.update[1:]")
    assert (
        "step has shape" in cli("run", "--algorithm", "my_algorithm:Mine", *SMALL, "--out", "r")[2]
    )
    edit("my_algorithm.py", "[1:]", "")
    assert cli("resume", "r")[0] == 0


SCRIPT = """
from federations import Blobs
from fedbloom import simulate

OPTIONS = {}
OPTIONS.update(scale=2)
ROUNDS = 1

def scaled(loss):
    return OPTIONS["scale"] * loss

class Mine(Blobs):
    def loss(self, output, target):
        result = super().loss(output, target)
        return scaled(result)

result = simulate(task=Mine(), rounds=ROUNDS, local_epochs=1, out="r")
"""


def test_a_script_may_be_edited_to_resume_its_run_but_not_to_change_its_task():
    def python():
        return subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)

    Path("script.py").write_text(SCRIPT)
    assert "Finished 1 rounds" in python().stdout
    edit("script.py", "out=", "resume=")
    edit("script.py", "ROUNDS = 1", "ROUNDS = 2\noutput = 'a name that the class has too'")
    assert "Finished 2 rounds" in python().stdout
    edit("script.py", "scale=2", "scale=3")
    assert "The code of Mine is not what" in python().stderr
