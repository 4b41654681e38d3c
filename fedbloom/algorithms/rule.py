"""The base of all client halves, and how one is found by its name. It loads no torch."""

import pkgutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from fedbloom.algorithms import ALGORITHMS
from fedbloom.core import wire
from fedbloom.core.algorithm import Algorithm
from fedbloom.core.wire import Vector
from fedbloom.errors import ProtocolError, SettingsError

if TYPE_CHECKING:
    import torch
    from torch.optim import Optimizer

    from fedbloom.clients.kept import Kept
    from fedbloom.clients.state import StateStore
    from fedbloom.models.tensors import Shared

RULE_HOOKS = ("begin", "declare_correction", "loss_term", "before_step", "reply")
_DEFINED: dict[type["LocalRule"], int] = {}  # when each was; no entry is ever replaced


@dataclass
class Correction:
    """g <- g + pull (y - anchor) + shift. A list has a tensor for each parameter, or is empty."""

    pull: float = 0.0
    anchor: "Sequence[torch.Tensor]" = ()
    shift: "Sequence[torch.Tensor]" = ()
    gradient_sum: "Sequence[torch.Tensor]" = ()  # each uncorrected g is added to it

    def __bool__(self) -> bool:
        return bool(self.anchor or self.shift or self.gradient_sum)

    def is_like(self, parameters: "Sequence[torch.Tensor]") -> bool:
        """Whether each of its tensors is laid out just as its parameter."""
        lists = [each for each in (self.anchor, self.shift, self.gradient_sum) if each]
        pairs = (pair for each in lists for pair in zip(each, parameters, strict=True))
        return all(
            (a.shape, a.stride(), a.dtype) == (b.shape, b.stride(), b.dtype) for a, b in pairs
        )

    def apply(self, parameters: "list[torch.Tensor]", gradients: "list[torch.Tensor]") -> None:
        import torch

        if self.gradient_sum:
            torch._foreach_add_([*self.gradient_sum], gradients)
        if self.anchor:
            drift = torch._foreach_sub(parameters, [*self.anchor])
            torch._foreach_add_(gradients, drift, alpha=self.pull)
        if self.shift:
            torch._foreach_add_(gradients, [*self.shift])


class Step(NamedTuple):
    """A batch, and what a model made of it."""

    inputs: Any
    targets: Any
    output: Any
    features: "torch.Tensor"  # what went into the head, with a row for each example


class LocalRule:
    """An algorithm's client half, for one round. Override the first five methods as needed.

    A subclass becomes known by its `name`, which the server half gives as its `rule`.
    """

    name: ClassVar[str] = ""
    stateless: ClassVar[bool] = False  # keeps nothing between rounds; it is not inherited
    only_counts: ClassVar[bool] = False  # its `before_step` needs no gradient; it is not inherited
    covers_personal: ClassVar[bool] = False  # its `parameters` include those; it is not inherited
    path_counts: ClassVar[tuple[str, ...]] = ()  # attributes that go back when a loop's model does
    needs_features: ClassVar[bool] = False  # its term has no effect unless those are trained

    model: "torch.nn.Module"
    frozen: Callable[[Mapping[str, Vector]], Callable[[Any], Step]]  # a snapshot, to call on inputs
    snapshot: Callable[[], dict[str, Vector]]  # a copy of the model's tensors, by name
    global_parameters: "Callable[[], list[torch.Tensor]]"  # x, with a tensor for each parameter
    _kept: "Kept"
    optimizer: "Optimizer"  # the one that is about to step
    stepping: dict[int, dict[str, Any]]  # its group, for each position in `parameters` it trains

    def __init_subclass__(cls) -> None:
        # A class that is being unpickled has no attributes yet.
        if "name" not in vars(cls) and any(map(callable, vars(cls).values())):
            raise TypeError(f"{cls.__name__} needs a `name` of its own, for the server to ask for.")
        cls.stateless = vars(cls).get("stateless", False)
        cls.only_counts = vars(cls).get("only_counts", False)
        cls.covers_personal = vars(cls).get("covers_personal", False)
        _DEFINED[cls] = time.perf_counter_ns()

    @classmethod
    def check(cls, optimizer: "Optimizer") -> None:
        """Raises if the rule cannot work with this optimizer."""
        import torch

        if isinstance(optimizer, torch.optim.LBFGS) or hasattr(optimizer, "grad_scale"):
            raise ProtocolError(
                f"{cls.name} needs one true gradient a step. LBFGS has none, and a fused "
                "optimizer under a GradScaler hides it: use another optimizer, or fused=False."
            )
        corrects = (
            cls.uses_gradients() or cls.declare_correction is not LocalRule.declare_correction
        )
        if corrects and isinstance(optimizer, torch.optim.SparseAdam):
            raise ProtocolError(
                f"{cls.name} adds a term to every value of a gradient, and SparseAdam takes only "
                "sparse ones. Use Adam."
            )

    @classmethod
    def uses_gradients(cls) -> bool:
        return cls.before_step is not LocalRule.before_step and not cls.only_counts

    @classmethod
    def adds_to_loss(cls) -> bool:
        return cls.loss_term is not LocalRule.loss_term

    def __init__(
        self, shared: "Shared", config: Mapping[str, Any], store: "StateStore | None"
    ) -> None:
        self.parameters = shared.parameters  # y, which equals x in `begin`
        self.flatten, self.unflatten = shared.flatten, shared.unflatten
        self._shared, self.config = shared, config
        self.steps = 0  # optimizer steps so far
        self.parameter_steps = [0] * len(self.parameters)  # those of them that trained each
        self.weight = 0.0  # w_i, known in `reply`
        self.lost_state = False
        self._store = store
        self._new_state: dict[str, Vector] = {}

    def begin(self) -> None:
        """Called once the global model is loaded."""

    def declare_correction(self) -> Correction:
        """What every step adds to the gradient. Called once, after `begin`."""
        return Correction()

    def loss_term(self, step: Step) -> "torch.Tensor | None":
        """What to add to this batch's loss. It is no part of the loss that is reported."""
        return None

    def before_step(self) -> None:
        """Called before each optimizer step, after clipping and correction, with autograd off."""

    def reply(self, update: Vector) -> dict[str, Vector]:
        """The vectors whose weighted means the server needs. `update` is D_i = x - y_i."""
        return {"update": update}

    @cached_property
    def kept(self) -> dict[str, Any]:
        """Arrays of any shape, or dicts of them, that last to the client's next round."""
        return self._kept.values

    def gradients(self) -> "list[torch.Tensor]":
        """The parameters' gradients, to change in place. One that took no part gets zeros.

        A parameter that this step does not train gets zeros that no optimizer will see.
        """
        import torch

        gradients = []
        for position, parameter in enumerate(self.parameters):
            if position not in self.stepping:
                gradients.append(torch.zeros_like(parameter))
                continue
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            elif parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
            gradients.append(parameter.grad)
        return gradients

    def received(self, name: str) -> Vector:
        """A vector among the server's instructions; zero if it sent none."""
        data = self.config.get(wire.VECTOR + name)
        return self._or_zeros(None if data is None else wire.decode(data))

    def recall(self, name: str) -> Vector:
        """A vector of this client's state, as the server last accepted it; zero at first."""
        return self._or_zeros(self._old_state.get(name))

    def remember(self, name: str, value: Vector) -> Vector:
        """Keep `value` for the next round, and return its change, for the server to sum.

        The change is new - old, scaled so that the server's sum of w_i * value stays true
        if this client's weight has changed.
        """
        self._new_state[name] = value
        return value - self.recall(name) * (float(self._old_state.get("weight", 0)) / self.weight)

    def save_state(self) -> None:
        if self._new_state and self._store and not self.lost_state:
            state = self._old_state | self._new_state | {"weight": np.array(self.weight)}
            self._store.save(self.config[wire.STATE_TO], state, keep=self.config[wire.STATE_FROM])

    @cached_property
    def _old_state(self) -> dict[str, Vector]:
        if self._store is None:
            raise ProtocolError(f"{self.name} keeps state between rounds: pass Flower's context.")
        version = self.config[wire.STATE_FROM]
        state = self._store.load(version) if version else {}
        self.lost_state = state is None
        return state or {}

    def _or_zeros(self, vector: Vector | None) -> Vector:
        if vector is None:
            return np.zeros(self._shared.size, self._shared.dtype)
        if vector.shape != (self._shared.size,):
            raise ProtocolError(
                f"This client trains {self._shared.size} values, but {self.name}'s state has "
                f"{vector.size}. All clients must train the same parameters in every round."
            )
        return vector


def rule_named(name: str, algorithm: type[Algorithm] | None = None) -> type[LocalRule]:
    """The imported rule of this name: one defined beside the algorithm, if there is such a one."""
    for reference in ALGORITHMS.values():
        pkgutil.resolve_name(reference)
    found = [rule for rule in _DEFINED if vars(rule).get("name") == name]
    lineage = algorithm.__mro__ if algorithm else ()
    last = next((i for i, kind in enumerate(lineage) if "rule" in vars(kind)), 0)
    found = [rule for rule in found if _scope(rule) in map(_scope, lineage[: last + 1])] or found
    found = [rule for rule in found if _is_current(rule)] or found
    error = SettingsError if algorithm else ProtocolError
    if not found:
        raise error(f"No LocalRule is named {name!r} here. Import the module that has it.")
    places = [f"{rule.__module__}:{rule.__qualname__}" for rule in found]
    # A function makes its classes anew with each call. The last rule is the last algorithm's.
    outdated = algorithm and algorithm._defined < _DEFINED[found[-1]]
    if len(found) > 1 and (len(set(places)) > 1 or outdated):
        raise error(f"{' and '.join(places)} have the same name, {name!r}. Rename one.")
    return found[-1]


def _scope(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__qualname__.rpartition(".")[0]


def _is_current(kind: type) -> bool:
    """Not replaced in its module, as by running a notebook's cell again."""
    module, outer = _scope(kind)
    return bool(outer) or getattr(sys.modules.get(module), kind.__name__, None) is kind
