"""Checks on a batch that what is taken for a model's head is fit for a method that needs it."""

import torch

from fedbloom.errors import SettingsError
from fedbloom.models import pretrained
from fedbloom.tasks.objective import forward
from fedbloom.tasks.workload import Workload


def check(workload: Workload, client: int, features: bool) -> None:
    """With `features`, its input must depend on what is trained."""
    model, objective = workload.model, workload.objective
    inputs = objective.inputs(*workload.first_batch(workload.all_data(client), 2))
    taken = pretrained.head(model, workload.head)[0]
    found = pretrained.output_layers(model, lambda m: (workload.forward or forward)(m, inputs))
    if found and taken not in found:
        raise SettingsError(
            f"{taken!r} is declared last, and so is taken for the head, but the output comes from "
            f"{found[0]!r}. Declare that last, or for personal name the module."
        )
    if features:
        model.eval()
        with torch.enable_grad():
            if not objective.tapped(inputs)[1].requires_grad:
                raise SettingsError(
                    f"{workload.settings.algorithm} acts on what goes into the head, {taken!r}, "
                    "but nothing before that trains. Choose a deeper model, without freeze."
                )
