"""How a model is called on a batch, and what its output costs: the defaults, or the user's."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor, nn

from fedbloom.errors import DataError, SettingsError
from fedbloom.kernels.serving import kernels_of
from fedbloom.models import pretrained, wrappers

if TYPE_CHECKING:
    from fedbloom.kernels.chain import Chain

Forward: TypeAlias = Callable[[nn.Module, Any], Any]
Loss: TypeAlias = Callable[[Any, Any], Tensor]


def forward(model: nn.Module, inputs: Any) -> Any:
    """model(inputs), or with the inputs spread where they fit the model's arguments."""
    if isinstance(inputs, Mapping):
        signature = _signature(wrappers.inner(model))
        named = not signature.parameters.keys().isdisjoint(inputs)
        if _takes(signature, **inputs) and (named or not _takes(signature, inputs)):
            return model(**inputs)
    elif type(inputs) in (tuple, list):
        signature = _signature(wrappers.inner(model))
        if not _takes(signature, inputs):
            return model(*inputs)
    return model(inputs)


def _signature(model: nn.Module) -> inspect.Signature:
    if function := getattr(model.forward, "__func__", None):
        return _signature_of_method(function)
    return inspect.signature(model.forward)


@lru_cache(64)
def _signature_of_method(function: Callable[..., Any]) -> inspect.Signature:
    _, *parameters = inspect.signature(function).parameters.values()
    return inspect.Signature(parameters)


def _takes(signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _member(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def logits(output: Any) -> Any:
    """The scores in an output that has `logits`; any other is its own scores."""
    found = None if isinstance(output, Tensor) else _member(output, "logits")
    return output if found is None else found


def cross_entropy(output: Any, target: Any) -> Tensor:
    """Or the output's own `loss`, from a model that was given the labels."""
    if not isinstance(output, Tensor) and isinstance(own := _member(output, "loss"), Tensor):
        return own
    scores = logits(output)
    if not isinstance(target, Tensor) or (target.is_floating_point() and not are_shares(target)):
        raise DataError(
            "The default loss, cross-entropy, needs targets that are class numbers in integers, or "
            "each class's probability. Turn the labels into those, or give a `loss` of your own."
        )
    if scores is not output and scores.ndim == 3 and scores.shape[:2] == target.shape:
        scores = scores.mT  # the logits of tokens have their classes last
    return nn.functional.cross_entropy(scores, target)


def are_shares(target: Tensor) -> bool:
    """PyTorch takes any floats for probabilities, and over one class the loss is always 0."""
    if target.ndim < 2 or target.shape[1] < 2:
        return False
    sums = target.sum(1)
    return bool((((sums - 1).abs() < 0.02) | (sums == 0)).all())


def are_labels(targets: Any) -> bool:
    """Whether a batch's targets are class numbers."""
    flat = isinstance(targets, Tensor) and targets.ndim == 1
    return flat and not (targets.is_floating_point() or targets.dtype == torch.bool)


class Objective:
    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        own_forward: Forward | None,
        kernels: bool = False,
        head: Sequence[str] = (),
    ) -> None:
        self.head = head  # as for `pretrained.head`
        self._kernels = kernels_of(model) if kernels else None
        self.model, self._forward, self._loss = model, own_forward, loss
        self.cross_entropy = loss in (cross_entropy, nn.functional.cross_entropy)
        self.stock = self.cross_entropy and own_forward is None  # nothing of it is the user's
        self.device, self._dtype = next((p.device, p.dtype) for p in model.parameters())

    def inputs(self, inputs: Any, targets: Any = None) -> Any:
        """What `output` is to be given for this batch."""
        if self._dtype == torch.bfloat16 and getattr(inputs, "dtype", None) == torch.float32:
            return inputs.bfloat16()
        # Only the model knows whether labels of tokens are to be shifted, or fed to a decoder.
        if self.stock and self._from_hugging_face and not (targets is None or are_labels(targets)):
            if isinstance(inputs, Tensor):
                inputs = {wrappers.inner(self.model).main_input_name: inputs}
            return {**inputs, "labels": targets}
        return inputs

    def output(self, inputs: Any) -> Any:
        call = partial(self._forward or forward, self.model, inputs)
        if self._kernels is None:
            return call()
        return self._kernels.output(self.model, inputs, call, own=self._forward is not None)

    def chain(self, inputs: Any, tapped: bool = False) -> "Chain | None":
        kernels = None if self._forward or (tapped and len(self._heads) > 1) else self._kernels
        tap = self._heads[0].get_parameter("weight") if kernels and tapped else None
        return kernels.chain(self.model, inputs, tap) if kernels else None

    def tapped(self, inputs: Any) -> tuple[Any, Tensor]:
        """The output, and what went into the head."""
        if not torch.is_grad_enabled() and (chain := self.chain(inputs, tapped=True)):
            output, kept = chain.forward(inputs)
            features = torch.tensor(chain.tapped(kept)[0]).view(len(inputs), -1)
            return chain.ended(torch.tensor(output).view(chain.shape)), features
        seen: list[Tensor] = []
        with ExitStack() as hooks:
            for layer in self._heads:
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, a: seen.append(a[0])))
            output = (self._forward or forward)(self.model, inputs)
        if not seen:
            raise SettingsError(
                f"The model never calls {pretrained.head(self.model, self.head)[0]!r}, which is "
                "taken for its head. Declare the head as its last Linear layer or convolution."
            )
        return output, torch.cat([each.flatten(1) for each in seen], 1)

    def of(self, model: nn.Module) -> "Objective":
        """The same for a copy of its model."""
        return Objective(model, self._loss, self._forward, self._kernels is not None, self.head)

    @cached_property
    def _heads(self) -> list[nn.Module]:
        return [*map(self.model.get_submodule, pretrained.head(self.model, self.head))]

    def loss(self, output: Any, targets: Any) -> Tensor:
        if self.cross_entropy:
            return cross_entropy(output, targets)
        from_pytorch = str(getattr(self._loss, "__module__", "")).startswith("torch.nn")
        return self._loss(logits(output) if from_pytorch else output, targets)

    @cached_property
    def _from_hugging_face(self) -> bool:
        model = wrappers.inner(self.model)
        return hasattr(model, "main_input_name") and "labels" in _signature(model).parameters
