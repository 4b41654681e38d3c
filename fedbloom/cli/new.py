"""`fedbloom new`: a Flower app with a task to edit."""

import re
from pathlib import Path

from fedbloom.engines import bundle
from fedbloom.errors import SettingsError
from fedbloom.settings import DEFAULTS

_TASK = '''"""What your federation learns. Edit this file; the settings are in pyproject.toml."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from fedbloom import Task


class MyTask(Task):
    max_grad_norm = 5.0  # keeps SCAFFOLD stable; suits cross-entropy

    def __init__(self):
        pixels, labels = load_digits(return_X_y=True)
        self.inputs = torch.tensor(pixels / 16, dtype=torch.float32)
        self.labels = torch.tensor(labels)

    def model(self):
        return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def train_data(self, client_id):
        mine = slice(300 + client_id, None, self.settings.num_clients)
        return TensorDataset(self.inputs[mine], self.labels[mine])

    def test_data(self):
        return TensorDataset(self.inputs[:300], self.labels[:300])
'''

_README = """# {name}

A Flower app. `task.py` holds its model and data, and `pyproject.toml` its settings. Run it from
this folder, in the environment where fedbloom is installed:

```
flwr run . --stream --run-config 'algorithm="scaffold" num-clients=10'
```

Or without Flower's engine, where a debugger works. This takes its settings from the command alone:

```
fedbloom run --task task:MyTask --algorithm scaffold --num-clients 10
```

`flwr run` copies only the `.py` files, so give the paths of your data as absolute ones.
"""


def create(folder: Path) -> None:
    name = folder.resolve().name
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]{0,31}", name):
        raise SettingsError(
            f"Flower cannot name an app {name!r}: start with a letter, and use at most 32 "
            "letters, digits and hyphens."
        )
    if folder.exists() and any(folder.iterdir()):
        raise SettingsError(f"{folder} is not empty. Choose a new folder.")
    bundle.write_app(folder, DEFAULTS | {"task": "task:MyTask"}, name)
    (folder / "task.py").write_text(_TASK)
    (folder / "README.md").write_text(_README.format(name=name))
