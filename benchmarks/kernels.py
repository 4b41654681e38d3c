"""A step's speed with the kernels over that without, on one thread. See docs/benchmarks.md."""

import time
from functools import partial
from itertools import pairwise

import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedbloom.clients import TorchClient

BATCHES = (1, 4, 10, 20, 32, 50, 128, 256)


def dense(*widths, activation=nn.ReLU):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return widths[:1], layers[:-1]


def convolutions(shape, widths, size, padding=0, between=(nn.ReLU,)):
    conv, pool = (getattr(nn, f"{kind}{len(shape) - 1}d") for kind in ("Conv", "MaxPool"))
    layers = []
    for pair in pairwise([shape[0], *widths]):
        layers += [conv(*pair, size, padding=padding), *(make() for make in between), pool(2)]
    return shape, [*layers, nn.Flatten(), nn.LazyLinear(64), nn.ReLU(), nn.Linear(64, 10)]


MODELS = {
    "Dense, 13-16-10": dense(13, 16, 10),
    "Dense, 100-64-64-10, GELU": dense(100, 64, 64, 10, activation=nn.GELU),
    "Dense, 784-200-200-10": dense(784, 200, 200, 10),
    "Dense, 1024-1024-1024-10": dense(1024, 1024, 1024, 10),
    "5x5, 6-16, on 3x32x32": convolutions((3, 32, 32), (6, 16), 5),
    "5x5, 6-16, tanh": convolutions((1, 28, 28), (6, 16), 5, between=(nn.Tanh,)),
    "5x5, 6-16, BatchNorm": convolutions(
        (1, 28, 28), (6, 16), 5, between=(nn.LazyBatchNorm2d, nn.ReLU)
    ),
    "3x3, 16-32, BatchNorm": convolutions(
        (1, 28, 28), (16, 32), 3, 1, (nn.LazyBatchNorm2d, nn.ReLU)
    ),
    "3x3, 32-64-128, on 3x32x32": convolutions((3, 32, 32), (32, 64, 128), 3, 1),
    "7x7, 12-20, on 3x50x70": convolutions((3, 50, 70), (12, 20), 7, 3),
    "One dimension, 32-64, on 9x128": convolutions((9, 128), (32, 64), 5),
}


def seconds(client):
    """The best of some rounds."""
    fit, times = partial(client.fit, client.get_parameters({}), {}), []
    while sum(times[1:]) < 0.2 or len(times) < 3:
        started = time.perf_counter()
        fit()
        times.append(time.perf_counter() - started)
    return min(times)


def ratio(shape, layers, batch):
    model = nn.Sequential(*layers)
    model(torch.rand(2, *shape))
    data = TensorDataset(torch.rand(6 * batch, *shape), torch.randint(10, (6 * batch,)))
    client = partial(TorchClient, model, data, batch_size=batch, momentum=0.9, max_grad_norm=5)
    return seconds(client(kernels=False)) / seconds(client())


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Batch |", " | ".join(map(str, BATCHES)), "|\n" + "|---" * (1 + len(BATCHES)) + "|")
    for name, problem in MODELS.items():
        print(
            f"| {name} |", " | ".join(f"{ratio(*problem, n):.1f}" for n in BATCHES), "|", flush=True
        )
