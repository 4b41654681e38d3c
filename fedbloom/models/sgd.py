"""PyTorch's SGD, less the second of imports that making the first one costs."""

import inspect

import torch


class SGD(torch.optim.SGD):
    # Its decorator loads the compiler, which a run whose steps the kernels take never needs.
    add_param_group = inspect.unwrap(torch.optim.SGD.add_param_group)
