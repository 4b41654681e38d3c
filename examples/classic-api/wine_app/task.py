"""Three kinds of wine. Each node has the bottles of its own range of alcohol content."""

import torch
from sklearn.datasets import load_wine
from sklearn.preprocessing import scale
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

wine = load_wine()
BOTTLES = TensorDataset(torch.tensor(scale(wine.data)).float(), torch.tensor(wine.target))


def make_model():
    return nn.Sequential(nn.Linear(13, 16), nn.Tanh(), nn.Linear(16, 3))


def get_weights(model):
    return [tensor.numpy() for tensor in model.state_dict().values()]


def set_weights(model, arrays):
    tensors = map(torch.tensor, arrays)
    model.load_state_dict(dict(zip(model.state_dict(), tensors, strict=True)))


def make_loader(node_config):
    by_alcohol = sorted((i for i in range(len(BOTTLES)) if i % 4), key=lambda i: wine.data[i, 0])
    shares = torch.tensor(by_alcohol).tensor_split(node_config["num-partitions"])
    return DataLoader(TensorDataset(*BOTTLES[shares[node_config["partition-id"]]]), 16, True)


def train(model, optimizer, loader):
    for _ in range(3):
        for features, kinds in loader:
            nn.functional.cross_entropy(model(features), kinds).backward()
            optimizer.step()
            optimizer.zero_grad()


def test(model):
    features, kinds = BOTTLES[::4]
    scores = model(features).detach()
    right = scores.argmax(1) == kinds
    return nn.functional.cross_entropy(scores, kinds).item(), right.float().mean().item()
