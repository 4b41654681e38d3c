"""DP-SGD (Abadi et al., CCS 2016) at one client, with the patient as its unit.

Each step takes a Poisson sample of the patients, clips each one's gradient, and adds Gaussian
noise to their sum. The optimizer and the algorithm's rule see only the result.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fedbloom.clients import TorchClient, loop
from fedbloom.clients.shortcut import Shortcut
from fedbloom.core.wire import Config, Vector
from fedbloom.data import partitions
from fedbloom.models import wrappers
from fedbloom.privacy import noise
from fedbloom.privacy.accounting import Steps
from fedbloom.tasks import batches
from fedbloom.tasks.collation import to_device
from fedbloom.tasks.objective import Objective
from fedbloom.tasks.targets import squared_error

_VALUES = 2**25  # of examples' gradients that are held at a time
_OPACUS_FITS: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


@dataclass(eq=False, kw_only=True)
class PrivateClient(TorchClient):
    patients: Vector  # each example's, numbered from 0
    steps: Steps
    bound: float  # of a patient's gradient

    def _train(
        self, objective: Objective, optimizers: list[Optimizer], config: Config, shortcut: Shortcut
    ) -> float:
        """It tells no loss."""
        parameters = wrappers.parameters_of(wrappers.real_optimizers(optimizers))
        rows = partitions.members(self.patients, int(self.patients.max()) + 1)
        gradients = _Gradients(self, Objective(self.model, self.loss, self.forward), parameters)
        rate, multiplier, times = self.steps
        self.model.train()
        with gradients.hooked():
            for _step in range(times):
                sample = [rows[i] for i in noise.poisson_sample(rate, np.arange(len(rows)))]
                total = gradients.clipped_sum(sample).double()
                drawn = torch.from_numpy(noise.gaussian(len(total))).to(total.device)
                mean = (total + multiplier * self.bound * drawn) / (rate * len(rows))
                for p, piece in zip(
                    parameters, mean.split([p.numel() for p in parameters]), strict=True
                ):
                    p.grad = torch.empty_like(p).copy_(piece.view(p.shape))
                if self.max_grad_norm:
                    loop.clip(
                        [p.grad for p in parameters if p.grad is not None], self.max_grad_norm
                    )
                for optimizer in optimizers:
                    optimizer.step()
        return 0.0


class _Gradients:
    """Each patient's gradient, which is that of the mean loss of the patient's examples.

    Opacus gives a whole batch's at once. That is right only if neither the model nor the loss
    mixes examples. Where that is not sure, each patient is a batch.
    """

    def __init__(self, client: PrivateClient, objective: Objective, trained: list[Any]) -> None:
        self._client, self._objective, self._parameters = client, objective, trained
        self._fetch = batches.fetcher(client.train_data, client.collate)  # type: ignore[arg-type]
        self._size, self._hooked = sum(p.numel() for p in trained), False

    @contextmanager
    def hooked(self) -> Iterator[None]:
        model, plain = self._client.model, self._objective.cross_entropy
        if model not in _OPACUS_FITS:
            _OPACUS_FITS[model] = (plain or self._client.loss is squared_error) and self._agrees()
        with self._opacus() if _OPACUS_FITS[model] else nullcontext():
            yield

    def clipped_sum(self, sample: list[Vector]) -> Tensor:
        total = torch.zeros(self._size, device=self._objective.device, dtype=torch.float64)
        longest = max(map(len, sample), default=1)
        together = max(1, _VALUES // (self._size * longest)) if self._hooked else 1
        for start in range(0, len(sample), together):
            each = self._each(sample[start : start + together])
            norms = torch.stack([torch.linalg.vector_norm(part, dim=1) for part in each]).norm(
                dim=0
            )
            factors = (self._client.bound / (norms * (1 + 1e-6))).clamp(max=1)
            if not (finite := norms.isfinite()).all():  # an error would show that one was there
                each, factors = [part[finite] for part in each], factors[finite]
            total += torch.cat([factors @ part for part in each])
        return total

    def _each(self, patients: list[Vector]) -> list[Tensor]:
        """For each parameter, a row for each patient."""
        inputs, targets = self._fetch(torch.from_numpy(np.concatenate(patients)))
        if self._client.augment:
            inputs = self._client.augment(inputs)
        inputs, targets = to_device((inputs, targets), self._objective.device)
        for parameter in self._parameters:
            parameter.grad = parameter.grad_sample = None
        self._objective.loss(
            self._objective.output(self._objective.inputs(inputs, targets)), targets
        ).backward()
        if not self._hooked:
            found = (torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters)
            return [_wide(gradient.to_dense()).reshape(1, -1) for gradient in found]
        each = [_wide(p.grad_sample).reshape(len(p.grad_sample), -1) for p in self._parameters]
        if len(each[0]) == len(patients):
            return each
        sizes = torch.tensor([*map(len, patients)], device=each[0].device)
        return [torch.segment_reduce(part, "mean", lengths=sizes) for part in each]

    @contextmanager
    def _opacus(self) -> Iterator[None]:
        from opacus import GradSampleModule

        with warnings.catch_warnings(action="ignore"):  # of hooks on a layer whose input is data
            wrapped = GradSampleModule(self._client.model)
            self._hooked = True
            try:
                yield
            finally:
                self._hooked = False
                wrapped.to_standard_module()

    def _agrees(self) -> bool:
        """Whether Opacus gives, for a few examples together, the gradients that they have alone."""
        few = [np.array([i % len(self._client.patients)]) for i in range(3)]
        _, targets = self._fetch(torch.zeros(1, dtype=torch.int64))
        if not isinstance(targets, Tensor) or targets.numel() > 1:  # the mean may skip some
            return False
        augment, self._client.augment = self._client.augment, None
        dropouts = [m for m in self._client.model.modules() if "Dropout" in type(m).__name__]
        try:
            for dropout in dropouts:
                dropout.eval()
            alone = [
                torch.cat(parts) for parts in zip(*(self._each([one]) for one in few), strict=True)
            ]
            with self._opacus():
                together = self._each(few)
            return all(map(partial(torch.allclose, rtol=1e-3, atol=1e-5), alone, together))
        except Exception:  # noqa: BLE001 - a layer that Opacus does not know fails in many ways
            return False
        finally:
            self._client.augment = augment
            self._client.model.train()


def _wide(gradient: Tensor) -> Tensor:
    return gradient.to(torch.promote_types(gradient.dtype, torch.float32))


def schedule(patients: int, batch_size: int, epochs: int) -> tuple[float, int]:
    """A round's sampling rate and steps."""
    return min(1.0, batch_size / patients), epochs * math.ceil(patients / batch_size)
