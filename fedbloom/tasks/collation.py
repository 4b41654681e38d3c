"""What a batch is made of by default: examples stacked, and split into inputs and targets."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils.data import default_collate

from fedbloom.errors import DataError, explained

Pair: TypeAlias = tuple[Any, Any]
Collate: TypeAlias = Callable[[list[Any]], Any]
_TARGET_KEYS = ("label", "labels", "target", "targets", "y")
_ADVICE = "Define collate(examples), which returns (inputs, targets)."


def stack(examples: list[Any]) -> Any:
    with explained(DataError, "The examples cannot be stacked into a batch", _ADVICE):
        return default_collate([*map(_with_tensors, examples)])


def _with_tensors(example: Any) -> Any:
    """A tokenizer gives lists of numbers, which PyTorch would collate position by position."""
    if isinstance(example, Mapping):
        return {k: torch.tensor(v) if _are_numbers(v) else v for k, v in example.items()}
    return tuple(map(_with_tensors, example)) if type(example) is tuple else example


def _are_numbers(value: Any) -> bool:
    return type(value) is list and all(isinstance(v, int | float) or _are_numbers(v) for v in value)


def as_pair(batch: Any) -> Pair:
    """(inputs, targets), also from a mapping that holds the targets, or a graph with its `y`."""
    if isinstance(batch, tuple | list):
        if len(batch) != 2:
            raise DataError(f"A batch has {len(batch)} parts, not (input, target). {_ADVICE}")
        return batch[0], batch[1]
    if not isinstance(batch, Mapping):
        if (targets := getattr(batch, "y", None)) is None:
            raise DataError(f"A {type(batch).__name__} is no pair (input, target). {_ADVICE}")
        return batch, targets
    keys = [key for key in batch if key in _TARGET_KEYS]
    if len(batch) == 2:
        keys = keys[-1:]
    if len(keys) != 1 or len(batch) == 1:
        raise DataError(
            f"Of the keys {list(batch)}, one must be the target ({', '.join(_TARGET_KEYS)}) and "
            f"the others the inputs. Or else: {_ADVICE}"
        )
    inputs = {key: value for key, value in batch.items() if key != keys[0]}
    return (inputs if len(inputs) > 1 else next(iter(inputs.values()))), batch[keys[0]]


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor) or callable(getattr(value, "to", None)):  # a graph, say
        return value.to(device)
    if isinstance(value, Mapping):
        return {key: to_device(item, device) for key, item in value.items()}
    if not isinstance(value, tuple | list):
        return value
    moved = [to_device(item, device) for item in value]
    return getattr(value, "_make", type(value))(moved)  # a named tuple has `_make`
