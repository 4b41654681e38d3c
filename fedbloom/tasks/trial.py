"""One trial batch before round 1, so that a model that does not fit its data is explained."""

import threading
from functools import partial

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from fedbloom import seeds
from fedbloom.core.wire import Vector
from fedbloom.errors import SettingsError, explained, one_line
from fedbloom.tasks import batches, deadline, metrics
from fedbloom.tasks.workload import Workload

_TRIED_CLIENTS = 10


def trial(workload: Workload, clients: list[int] | None = None) -> float:
    """Returns the loss of the first client on which the model runs, and leaves the model as is."""
    if not any(p.requires_grad for p in workload.model.parameters()):
        raise SettingsError("The model has no trainable parameters.")
    candidates = clients or np.flatnonzero(workload.survey.sizes)[:_TRIED_CLIENTS].tolist()
    if not candidates:
        raise SettingsError("Every client has 0 training examples.")
    errors: list[Exception] = []
    for client in candidates:
        try:
            return deadline.within(workload.settings.round_timeout, partial(_try, workload, client))
        except Exception as error:
            if workload.settings.debug:
                raise
            errors.append(error)
        finally:
            workload.renew_model()
    if isinstance(errors[0], SettingsError):
        raise errors[0]
    raise SettingsError(f"The trial batch failed: {one_line(errors[0])}") from errors[0]


def _try(workload: Workload, client: int, _: threading.Event) -> float:
    model, task, data = workload.model, workload.task, workload.train_data(client)
    seeds.seed_globals(workload.settings.seed, "trial")
    batch = batches.fetcher(data)(torch.arange(2) % batches.count(data))
    inputs, targets = batches.to_device(batch, workload.device)
    shape = f" of shape {tuple(inputs.shape[1:])}" if torch.is_tensor(inputs) else ""
    frozen = {n: p.clone() for n, p in model.named_parameters() if not p.requires_grad}
    try:
        output = model.train()(task.augment(inputs))
    except (RuntimeError, AssertionError, ValueError) as error:
        advice = "Its input size, dtype and device must be the data's."
        if "device" in str(error):
            advice = f"Make its tensors on {workload.device}, or register them as buffers."
        raise SettingsError(
            f"The model fails on inputs{shape}: {one_line(error).rstrip('.')}. {advice}"
        ) from error
    if workload.cross_entropy and metrics.are_labels(targets):
        # Another Dataset may map the labels that it holds to other numbers.
        held = workload.survey.labels if type(data) is TensorDataset else None
        _check_classes(workload, output, held or [targets.numpy(force=True)])
    with explained(SettingsError, "The loss fails on the model's output"):
        loss = task.loss(output, targets)
        loss.backward()
    model.zero_grad()
    for name, before in frozen.items():
        if not torch.equal(before, model.get_parameter(name)):
            raise SettingsError(f"The model changes its frozen {name}: make that a buffer.")
    test = workload.test_data
    with explained(SettingsError, f"Evaluation fails{'' if test is None else ' on the test data'}"):
        workload.evaluate(Subset(data if test is None else test, [0, 0]))
    return float(loss.item())


def _check_classes(workload: Workload, output: object, labels: list[Vector]) -> None:
    named = len(workload.task.classes)
    seen = max((int(a.max(initial=0)) + 1 for a in labels), default=0)
    shape = tuple(output.shape[1:]) if isinstance(output, torch.Tensor) else None
    if shape is None or len(shape) != 1 or shape[0] < seen or named not in (0, shape[0]):
        given = f"a {type(output).__name__}" if shape is None else f"outputs of shape {shape}"
        raise SettingsError(
            f"The model gives {given}, but the data has {named or seen} classes: it must give "
            "one score for each."
        )
