"""Plain SGD on a stack of dense layers, without autograd.

With small batches, most of a usual step goes into bookkeeping, and into writing a gradient that
is read once. Here one matrix product a layer adds the gradient straight to the weights.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fedbloom.clients.client import TorchClient
from fedbloom.clients.hook import Fit, LocalTraining
from fedbloom.clients.rule import LocalRule
from fedbloom.tasks.batches import Batch

_LARGEST_BATCH = 64  # beyond this there is little to gain, and `_norm` grows with its square


class BuiltInClient(TorchClient):
    """For the built-in tasks, whose loss is cross-entropy and whose optimizer is SGD."""

    def _train(
        self,
        training: LocalTraining[Fit],
        optimizer: torch.optim.Optimizer,
        stream: Iterable[Batch],
    ) -> float:
        plain = type(training.rule) is LocalRule  # any other rule needs the gradients
        if not (plain and self.batch_size <= _LARGEST_BATCH and suits(self.model, optimizer)):
            return super()._train(training, optimizer, stream)
        loss, training.rule.steps = train(optimizer, stream, self.max_grad_norm)
        return loss


def suits(model: nn.Module, optimizer: torch.optim.Optimizer) -> bool:
    """For Flatten, then Linear layers with ReLU between them, all trained by bare SGD on a CPU."""
    kinds = [type(layer) for layer in model] if type(model) is nn.Sequential else []
    group = optimizer.param_groups[0]
    return (
        kinds == [nn.Flatten, *[nn.Linear, nn.ReLU] * (len(kinds) // 2 - 1), nn.Linear]
        and len(group["params"]) == len(kinds)  # a weight and a bias for each
        and group["params"][0].is_cpu
        and not (group["momentum"] or group["weight_decay"])
    )


@torch.inference_mode()
def train(
    optimizer: torch.optim.Optimizer, batches: Iterable[Batch], max_grad_norm: float
) -> tuple[float, int]:
    """Minimises cross-entropy as `loop.train` would. Returns the mean loss and the steps."""
    group = optimizer.param_groups[0]
    tensors = [parameter.detach() for parameter in group["params"]]
    weights, biases = tensors[::2], tensors[1::2]
    layers = [(weight.T, bias) for weight, bias in zip(weights, biases, strict=True)]
    log_probabilities, labels = [], []
    for inputs, targets in batches:
        xs = [inputs.flatten(1)]
        for transposed, bias in layers[:-1]:
            xs.append(torch.addmm(bias, xs[-1], transposed).relu_())
        log_probabilities.append(torch.addmm(biases[-1], xs[-1], layers[-1][0]).log_softmax(1))
        labels.append(targets)

        # deltas[i] is the gradient of the batch's summed loss by the output of layer i.
        deltas = [log_probabilities[-1].exp().scatter_(1, targets[:, None], -1, reduce="add")]
        for weight, x in zip(weights[:0:-1], xs[:0:-1], strict=True):
            deltas.insert(0, torch.ops.aten.threshold_backward.default(deltas[0] @ weight, x, 0))
        rate = group["lr"] / len(targets)
        if max_grad_norm and (norm := _norm(xs, deltas) / len(targets)) > max_grad_norm:
            rate *= max_grad_norm / norm if norm < math.inf else math.nan
        ones = xs[0].new_ones(len(targets))
        for weight, bias, x, delta in zip(weights, biases, xs, deltas, strict=True):
            weight.addmm_(delta := delta.T, x, alpha=-rate)
            bias.addmv_(delta, ones, alpha=-rate)
    if not labels:
        return math.nan, 0
    loss = nn.functional.nll_loss(torch.cat(log_probabilities), torch.cat(labels))
    return loss.item(), len(labels)


def _norm(xs: list[Tensor], deltas: list[Tensor]) -> float:
    """Of the whole gradient, without forming it: |d'x|^2 + |d'1|^2 = sum((d d') * (x x' + 1))."""
    squares = (((d @ d.T) * (x @ x.T + 1)).sum().item() for x, d in zip(xs, deltas, strict=True))
    return math.sqrt(abs(sum(squares)))
