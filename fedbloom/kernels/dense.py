"""Plain SGD on a stack of dense layers, without autograd.

With small batches, most of a usual step goes into bookkeeping, and into writing a gradient that
is read once. Here one matrix product a layer adds the gradient straight to the weights.
"""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from fedbloom.kernels.layers import plain_layers

_LARGEST_BATCH = 64  # beyond this there is little to gain, and `_norm` grows with its square


class Steps:
    """Minimises cross-entropy as autograd and the optimizer would."""

    def __init__(self, group: dict[str, Any], max_grad_norm: float) -> None:
        tensors = [parameter.detach() for parameter in group["params"]]
        self.weights, self.biases = tensors[::2], tensors[1::2]
        self.transposed = [weight.T for weight in self.weights]
        self.rate, self.max_grad_norm = group["lr"], max_grad_norm
        self.logs: list[Tensor] = []  # each step's log-probabilities
        self.labels: list[Tensor] = []

    @classmethod
    def fitting(
        cls, model: nn.Module, optimizer: torch.optim.Optimizer, max_grad_norm: float
    ) -> Self | None:
        """For Flatten, then Linear layers with ReLU between them, all trained by bare SGD."""
        if type(optimizer) is not torch.optim.SGD:
            return None
        layers, (group, *others) = plain_layers(model), optimizer.param_groups
        stack = [nn.Flatten, *[nn.Linear, nn.ReLU] * (len(layers) // 2 - 1), nn.Linear]
        hooks = [*optimizer._optimizer_step_pre_hooks, *optimizer._optimizer_step_post_hooks]
        fits = (
            [type(layer) for layer in layers] == stack
            and (len(hooks), others) == (1, [])  # the hook is ours
            and not (group["momentum"] or group["weight_decay"] or group["maximize"])
            and [*map(id, group["params"])]
            == [id(p) for layer in layers[1::2] for p in (layer.weight, layer.bias)]
        )
        return cls(group, max_grad_norm) if fits else None

    def takes(self, targets: Tensor) -> bool:
        """A small batch, with class numbers of which none is to be ignored."""
        labels = (targets.dtype, targets.ndim) == (torch.int64, 1)
        return labels and len(targets) <= _LARGEST_BATCH and min(targets.tolist()) >= 0

    @torch.inference_mode()
    def step(self, inputs: Tensor, targets: Tensor) -> None:
        xs = [inputs.flatten(1)]
        for transposed, bias in zip(self.transposed[:-1], self.biases, strict=False):
            xs.append(torch.addmm(bias, xs[-1], transposed).relu_())
        logs = torch.addmm(self.biases[-1], xs[-1], self.transposed[-1]).log_softmax(1)

        # deltas[i] is the gradient of the batch's summed loss by the output of layer i.
        deltas = [logs.exp().scatter_(1, targets[:, None], -1, reduce="add")]
        for weight, x in zip(self.weights[:0:-1], xs[:0:-1], strict=True):
            deltas.insert(0, torch.ops.aten.threshold_backward.default(deltas[0] @ weight, x, 0))
        rate, bound = self.rate / len(targets), self.max_grad_norm
        if bound and (norm := _norm(xs, deltas) / len(targets)) > bound:
            rate *= bound / norm if norm < math.inf else math.nan
        ones = xs[0].new_ones(len(targets))
        for weight, bias, x, delta in zip(self.weights, self.biases, xs, deltas, strict=True):
            weight.addmm_(delta := delta.T, x, alpha=-rate)
            bias.addmv_(delta, ones, alpha=-rate)
        self.logs.append(logs)
        self.labels.append(targets)

    def mean_loss(self) -> Tensor:
        return nn.functional.nll_loss(torch.cat(self.logs), torch.cat(self.labels))


def _norm(xs: list[Tensor], deltas: list[Tensor]) -> float:
    """Of the whole gradient, without forming it: |d'x|^2 + |d'1|^2 = sum((d d') * (x x' + 1))."""
    squares = (((d @ d.T) * (x @ x.T + 1)).sum().item() for x, d in zip(xs, deltas, strict=True))
    return math.sqrt(abs(sum(squares)))
