"""What the peers share: the workload, the model, and the usual DataLoader loop.

The folder in BENCHMARK holds the workload's settings, and the data, partition and initial model
that fedbloom uses, so that all solve the same problem.
"""

import json
import os
import time
from functools import cache
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

FOLDER = Path(os.environ["BENCHMARK"])
SETTINGS = json.loads((FOLDER / "settings.json").read_text())
ROUNDS, CLIENTS = SETTINGS["num-server-rounds"], SETTINGS["num-clients"]
COHORT = round(SETTINGS["fraction-train"] * CLIENTS)


def initial_model():
    return torch.load(FOLDER / "initial.pt", weights_only=False)  # which speed.py has just written


def tensors(train):
    return torch.load(FOLDER / ("train.pt" if train else "test.pt"))


@cache
def dataset(train):
    return datasets.FashionMNIST(SETTINGS["data-dir"], train, transforms.ToTensor())


@cache
def members():
    return json.loads((FOLDER / "members.json").read_text())


def train(model, client):
    loader = DataLoader(Subset(dataset(True), members()[client]), SETTINGS["batch-size"], True)
    optimizer = torch.optim.SGD(model.parameters(), SETTINGS["learning-rate"], SETTINGS["momentum"])
    for images, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return len(loader.dataset)


@torch.no_grad()
def accuracy(model):
    loader = DataLoader(dataset(False), 256)
    return sum((model(x).argmax(1) == y).sum().item() for x, y in loader) / len(loader.dataset)


class Clock:
    """Times the rounds. Where the workload has no evaluation, the last one is left out of them."""

    def __init__(self):
        self.seconds, self.last = [], time.perf_counter()

    def round_done(self, evaluate):
        score = evaluate() if SETTINGS["evaluate-every"] else None
        self.seconds.append(time.perf_counter() - self.last)
        self.last = time.perf_counter()
        if len(self.seconds) == ROUNDS:
            result = {"seconds": self.seconds, "accuracy": score or evaluate()}
            if os.environ.get("RANK", "0") == "0":
                (FOLDER / "result.json").write_text(json.dumps(result))
