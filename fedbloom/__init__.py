"""FedAvg, FedProx, SCAFFOLD and FedNova for Flower."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedbloom.comparison.report import Comparison
    from fedbloom.comparison.runner import compare
    from fedbloom.prediction import load_model, predict
    from fedbloom.simulation import Result, simulate
    from fedbloom.tasks.task import Task

__all__ = ["Comparison", "Result", "Task", "compare", "load_model", "predict", "simulate"]
__version__ = "0.2.0"

# Loaded on first use, so that `import fedbloom` does not import torch.
_HOMES = {
    "Comparison": "comparison.report",
    "compare": "comparison.runner",
    "Result": "simulation",
    "Task": "tasks.task",
    "simulate": "simulation",
    "load_model": "prediction",
    "predict": "prediction",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedbloom' has no attribute {name!r}")
    return getattr(import_module(f"fedbloom.{_HOMES[name]}"), name)
