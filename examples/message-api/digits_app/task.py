"""Handwritten digits. Each node has its own share of the ten classes."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

pixels, digits = load_digits(return_X_y=True)
IMAGES, LABELS = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
IS_TEST = torch.arange(len(LABELS)) % 5 == 0


def make_model():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def make_loader(node_config):
    mine = ~IS_TEST & (LABELS % node_config["num-partitions"] == node_config["partition-id"])
    return DataLoader(TensorDataset(IMAGES[mine], LABELS[mine]), batch_size=32, shuffle=True)


def train(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    model.train()
    total = 0.0
    for images, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        total += loss.item() * len(labels)
    return total / len(loader.dataset)


@torch.no_grad()
def accuracy(model):
    return (model(IMAGES[IS_TEST]).argmax(1) == LABELS[IS_TEST]).float().mean().item()
