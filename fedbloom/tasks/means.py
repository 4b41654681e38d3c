"""Turns the means of batches into sums, from which the mean of the whole set follows.

A mean over examples only needs each batch's size. But PyTorch's losses divide by something else:
the sum of the class weights, the tokens that are not ignored, the nodes of a graph. So their calls
are watched, and each one's share of the result is summed with its own denominator.
"""

import math
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedbloom.core.wire import Vector

_BY_CLASS = (functional.cross_entropy, functional.nll_loss)
_BY_WEIGHT = (functional.mse_loss, functional.l1_loss)
_BY_VALUE = (
    functional.huber_loss,
    functional.smooth_l1_loss,
    functional.binary_cross_entropy,
    functional.binary_cross_entropy_with_logits,
)
_LOSSES = {*_BY_CLASS, *_BY_WEIGHT, *_BY_VALUE}
_MOST_TERMS = 16  # more than a model has heads: that is a loop over examples


class Term(NamedTuple):
    name: str  # the function's, and which of its calls this is
    value: float
    denominator: float


class Watch(TorchFunctionMode):
    """Notes each mean that one of PyTorch's losses takes. It can double the one at a position."""

    def __init__(self, doubled: int | None = None) -> None:
        super().__init__()
        self.terms: list[Term] = []
        self._doubled, self._calls = doubled, Counter[object]()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func not in _LOSSES:
            return func(*args, **(kwargs or {}))
        if func is functional.l1_loss:  # it forgets to pass its weight on to a mode
            frames = (frame for frame, _ in traceback.walk_stack(None))
            call = next(frame for frame in frames if frame.f_code is func.__code__)
            kwargs["weight"] = call.f_locals["weight"]
        args, kwargs = [*map(_widened, args)], {k: _widened(v) for k, v in kwargs.items()}
        value = func(*args, **kwargs)
        if value.ndim or kwargs["reduction"] != "mean" or kwargs.get("size_average") is False:
            return value
        if not (denominator := _denominator(func, *args, **kwargs)):
            value = torch.zeros_like(value)  # in place of 0 / 0
        self._calls[func] += 1
        self.terms.append(Term(f"{func.__name__}-{self._calls[func]}", value.item(), denominator))
        return 2 * value if len(self.terms) - 1 == self._doubled else value


def _widened(value: Any) -> Any:
    """A mean in 16 bits has three digits."""
    narrow = isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)
    return value.float() if narrow else value


def _denominator(func: Any, scores: Tensor, target: Tensor, **options: Any) -> float:
    weight: Tensor | None = options.get("weight")
    if func not in _BY_CLASS:
        weighted = func in _BY_WEIGHT and weight is not None
        return float(options["weight"].double().sum()) if weighted else target.numel()
    if target.is_floating_point():  # probabilities, whose weights do not enter the denominator
        return target.numel() // scores.shape[scores.ndim > 1]
    counted = target[target != options["ignore_index"]]
    return len(counted) if weight is None else float(weight[counted.long()].double().sum())


@dataclass
class BatchMean:
    examples: int
    value: float
    shares: dict[Term, float] | None  # how much of `value` is each term's; None if unknown

    @classmethod
    def of(
        cls, examples: int, result: Any, terms: list[Term], again: Callable[[], Any] | None = None
    ) -> "BatchMean":
        """`terms` were seen while `result` was computed, and `again` computes it once more."""
        on_cpu = result.cpu() if isinstance(result, Tensor) else result
        value = torch.as_tensor(on_cpu, dtype=torch.float64).mean().item()
        same = [term for term in terms if term.value == value]
        if again is None or (same and len(terms) == 1):
            return cls(examples, value, dict.fromkeys(same[:1], value))
        if len(terms) > _MOST_TERMS:
            return cls(examples, value, None)
        shares = {}
        for position, term in enumerate(terms):
            with Watch(doubled=position):
                shares[term] = float(again()) - value
        return cls(examples, value, shares)


def sums(name: str, batches: list[BatchMean]) -> dict[str, Any]:
    """A sum over examples, "mean.NAME", and how many they are, "of.NAME".

    Each term has its sum, denominator and examples. A task's own metric counts only where it is
    defined, as an AUC is not for examples of one class.
    """
    batches = [batch for batch in batches if name == "loss" or not math.isnan(batch.value)]
    found: dict[str, Any] = {}
    split, rest = _adds_terms_up(batches), 0.0
    examples = sum(batch.examples for batch in batches)
    for batch in batches:
        shares = batch.shares if split and batch.shares else {}
        rest += (batch.value - sum(shares.values())) * batch.examples
        for term, share in shares.items():
            total = found.setdefault(f"term.{term.name}.{name}", np.array([0.0, 0.0, examples]))
            total[:2] += share * term.denominator, term.denominator
    return found | {f"mean.{name}": rest} | ({} if name == "loss" else {f"of.{name}": examples})


def _adds_terms_up(batches: list[BatchMean]) -> bool:
    """Whether each term has one factor throughout. If not, it is taken for a mean over examples."""
    if any(batch.shares is None for batch in batches):
        return False
    seen = [(b, term, share) for b in batches for term, share in (b.shares or {}).items()]
    largest = {
        term.name: (term, share) for _, term, share in sorted(seen, key=lambda x: x[1].value)
    }
    factors = {name: share / (term.value or 1) for name, (term, share) in largest.items()}
    for batch, term, share in seen:
        if not math.isclose(
            share, factors[term.name] * term.value, abs_tol=1e-4 * abs(batch.value)
        ):
            return False
    # A loss that is called for each of n examples in turn gives several terms the factor 1 / n.
    size = max((batch.examples for batch in batches), default=1)
    return size == 1 or sum(math.isclose(f * size, 1, rel_tol=1e-3) for f in factors.values()) < 2


def whole(sums: dict[str, Vector], examples: int) -> dict[str, float]:
    """Each mean of the whole set, by its name."""
    totals = {k.removeprefix("mean."): float(v) for k, v in sums.items() if k.startswith("mean.")}
    for key in (key for key in sums if key.startswith("term.")):
        total, denominator, covered = sums[key].tolist()
        if denominator and (name := key.split(".", 2)[-1]) in totals:
            totals[name] += total * (covered / denominator)
    counts = {name: float(sums.get(f"of.{name}", examples)) for name in totals}
    return {
        name: total / counts[name] if counts[name] else math.nan for name, total in totals.items()
    }
