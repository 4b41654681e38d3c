"""The code of the runs in fixtures/ that release 0.1 stored."""

import torch
from federations import Blobs
from torch import nn


class Parallel(Blobs):
    def model(self):
        return nn.DataParallel(nn.Linear(4, 3))


class HeadFirst(nn.Module):
    def __init__(self, input_shape=(2,), num_classes=3):
        super().__init__()
        self.head = nn.Linear(4, num_classes)
        self.body = nn.Linear(torch.Size(input_shape).numel(), 4)
        self.aside = nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.body(x.flatten(1)).tanh()
        scores = self.head(hidden)
        self.embedding = self.aside(hidden).detach()
        return scores + 0 * self.aside.bias.sum()
