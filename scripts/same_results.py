"""Shows that a change leaves every model and metric the same, to the bit.

    PYTHONPATH=CHECKOUT python scripts/same_results.py store DIR   # from before the change
    python scripts/same_results.py check DIR                       # this tree

`check` repeats each run, and also resumes a copy that `store` stopped half way. Rounding depends
on the CPU and on PyTorch's version, so both must run on one machine, and CI runs neither.
"""

import itertools
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import fedbloom


def normalised(num_classes):
    features = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1)]
    return nn.Sequential(*features, nn.Linear(4 * 6 * 6, num_classes))


SHARED = {"num_clients": 7, "fraction_train": 0.6, "local_epochs": 1, "progress": False}
KINDS = {
    "batchnorm": {"model": normalised, "server_momentum": 0.5, "fraction_evaluate": 0.5},
    "lenet": {"model": "lenet", "stragglers": 0.4, "weighting": "uniform"},
    "dense": {"model": "mlp", "momentum": 0, "server_learning_rate": 1.5},
}
RUNS = {
    f"{algorithm}-{kind}{'-masked' * masked}": SHARED
    | KINDS[kind]
    | {"algorithm": algorithm, "secure_aggregation": masked}
    for algorithm, kind, masked in itertools.product(
        ["fedavg", "fedprox", "scaffold", "fednova"], KINDS, [False, True]
    )
}


def store(folder):
    for name, settings in RUNS.items():
        fedbloom.simulate(**settings, rounds=2, out=folder / f"{name}-half")
        whole = fedbloom.simulate(**settings, rounds=4, out=folder / name)
        torch.save((whole.state_dict, whole.history), folder / f"{name}.pt")


def differences(result, model, history):
    found = [n for n, t in model.items() if t.numpy().tobytes() != result[0][n].numpy().tobytes()]
    for theirs, ours in zip(history, result[1], strict=True):
        found += [name for name in theirs if name != "seconds" and theirs[name] != ours[name]]
    return sorted(set(found))


def check(folder, scratch):
    same = True
    for name, settings in RUNS.items():
        half = shutil.copytree(folder / f"{name}-half", scratch / f"{name}-half")
        for how, where in (("new", {"out": scratch / name}), ("resumed", {"resume": half})):
            result = fedbloom.simulate(**settings, rounds=4, **where)
            odd = differences(
                (result.state_dict, result.history), *torch.load(folder / f"{name}.pt")
            )
            print(f"{name}, {how}: {', '.join(odd) or 'the same'}", flush=True)
            same &= not odd
    return same


if __name__ == "__main__":
    print(Path(fedbloom.__file__).parent)
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1] == "store":
            store(Path(sys.argv[2]))
        elif not check(Path(sys.argv[2]), Path(scratch)):
            sys.exit("Some results differ.")
