"""One trial batch before round 1, so that a model that does not fit its data is explained."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

from fedbloom import seeds
from fedbloom.core.wire import Vector
from fedbloom.errors import SettingsError, explained, one_line
from fedbloom.models import tensors, wrappers
from fedbloom.tasks import deadline
from fedbloom.tasks.objective import are_labels, logits
from fedbloom.tasks.traces import Traces
from fedbloom.tasks.workload import Workload

_TRIED_CLIENTS = 10


def trial(workload: Workload, clients: list[int] | None = None) -> float:
    """Returns the loss of the first client on which the model runs, and leaves the model as is."""
    candidates = clients or np.flatnonzero(workload.survey.sizes)[:_TRIED_CLIENTS].tolist()
    if not candidates:
        raise SettingsError("Every client has 0 training examples.")
    errors: list[Exception] = []
    for client in candidates:
        try:
            seconds = workload.settings.round_timeout
            with _undone(workload.model):
                loss = deadline.within(seconds, partial(_try, workload, client))
            with _undone(workload.model):
                if repr(deadline.within(seconds, partial(_again, workload, client))) != repr(loss):
                    workload.kept_state.append("Something that the trial batch's loss depends on")
            return loss
        except Exception as error:
            if workload.settings.debug:
                raise
            errors.append(error)
            workload.renew_model()
    if isinstance(errors[0], SettingsError):
        raise errors[0]
    raise SettingsError(f"The trial batch failed: {one_line(errors[0])}") from errors[0]


@contextmanager
def _undone(model: nn.Module) -> Iterator[None]:
    """Puts attributes and tensors back, since a new model may take long to load."""
    holders = [holder for m in model.modules() for holder in (vars(m), m._buffers)]
    holders = [holder for holder in holders if isinstance(holder, dict)]  # not TorchScript's
    contents = [dict(holder) for holder in holders]
    state = tensors.state_of(model)
    before = {name: tensor.detach().clone() for name, tensor in state.items()}
    yield
    for name, tensor in state.items():
        frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        if frozen and not torch.equal(tensor, before[name]):
            raise SettingsError(f"The model changes its frozen {name}: make that a buffer.")
        tensor.detach().copy_(before[name])
    model.zero_grad()
    for holder, content in zip(holders, contents, strict=True):
        holder.clear()
        holder.update(content)


def _try(workload: Workload, client: int, _: threading.Event) -> float:
    objective, data = workload.objective, workload.train_data(client)
    traces = Traces([workload.task, data, *workload.model.modules()])
    seeds.seed_globals(workload.settings.seed, "trial")
    inputs, targets = workload.first_batch(data, 2, augmented=True)
    workload.model.train()
    try:
        output = objective.output(objective.inputs(inputs, targets))
    except (RuntimeError, AssertionError, ValueError, TypeError, AttributeError) as error:
        raise SettingsError(_misfit(workload, inputs, error)) from error
    if workload.cross_entropy and are_labels(targets):
        # Another Dataset, or the task's own batches, may map the labels to other numbers.
        as_held = type(data) is TensorDataset and not workload.collate
        held = workload.survey.labels if as_held else None
        _check_classes(workload, logits(output), held or [targets.numpy(force=True)])
    advice = "" if logits(output) is output else "Its scores are `output.logits`."
    with explained(SettingsError, "The loss fails on the model's output", advice):
        loss = objective.loss(output, targets)
        loss.backward()
    _check_parameters(workload, loss)
    if workload.own_optimizers:
        with explained(SettingsError, "The task's optimizer cannot take a step"):
            for optimizer in wrappers.listed(workload.optimizer()):
                optimizer.step()
                optimizer.zero_grad()
    test = workload.test_data
    what = f"Evaluation fails{'' if test is None else ' on the test data'}"
    with explained(SettingsError, what, "It runs in eval mode, and under torch.no_grad()."):
        workload.evaluate(Subset(data if test is None else test, [0, 0]))
    workload.kept_state = traces.changed()
    return float(loss.item())


def _again(workload: Workload, client: int, _: threading.Event) -> float:
    """The same batch under the same seed. Its loss differs if the user's code keeps state."""
    objective, data = workload.objective, workload.train_data(client)
    seeds.seed_globals(workload.settings.seed, "trial")
    inputs, targets = workload.first_batch(data, 2, augmented=True)
    workload.reset_scratch()
    workload.model.train()
    output = objective.output(objective.inputs(inputs, targets))
    return float(objective.loss(output, targets).item())


def _check_parameters(workload: Workload, loss: torch.Tensor) -> None:
    """Walks the loss's graph, for a parameter that would learn but is not the model's."""
    known = set(map(id, workload.model.parameters()))
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [source for source, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) and id(leaf) not in known:
            raise SettingsError(
                f"The loss depends on a parameter of shape {tuple(leaf.shape)} that is not in "
                "model.parameters(), so it would never be trained. Make it a part of the model, "
                "with nn.ModuleList for a list of layers. If it is to stay as it is, as a "
                "teacher's, call requires_grad_(False) on it."
            )


def _misfit(workload: Workload, inputs: Any, error: Exception) -> str:
    advice = "Its input size, dtype and device must be the data's."
    if torch.is_tensor(inputs):
        form = f"of shape {tuple(inputs.shape[1:])}"
    else:
        keys = f" of {', '.join(map(str, inputs))}" if isinstance(inputs, Mapping) else ""
        form = f"that are a {type(inputs).__name__}{keys}"
        advice = "Say how to call it in the task's forward(model, inputs)."
    if "device" in str(error):
        advice = f"Make its tensors on {workload.device}, or register them as buffers."
    return f"The model fails on inputs {form}: {one_line(error).rstrip('.')}. {advice}"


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
